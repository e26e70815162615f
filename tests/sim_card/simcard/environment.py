"""The variables that put a program on a card, and that keep vLLM off the network."""

import hashlib
import os
import sys
import sysconfig
from pathlib import Path

from .build import build
from .card import Card

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "simcard"

DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # As in vLLM's image. Without the first, vLLM asks NVIDIA's server for kernels; the second leaves no server to ask.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "file:///nowhere/",
    "OMP_NUM_THREADS": "1",
    # Spares the engine a second import of vLLM. It still spawns if the API server has touched the card.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    # A platform plugin, such as the CPU one, would take the card's place.
    "VLLM_PLUGINS": "",
}


def environment(card: Card, ledger: Path | None = None) -> dict[str, str]:
    """The environment in which a program sees this card."""
    libraries = build(Path(sysconfig.get_path("purelib")), CACHE)
    ledger = ledger or CACHE / f"card-{hashlib.sha256(card.header()).hexdigest()[:12]}"
    card.open_ledger(ledger)

    def before(name: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    return {
        **DEFAULTS,
        # Kernels compiled here must not reach the caches that a real card reads.
        "VLLM_CACHE_ROOT": str(CACHE / "vllm"),
        "TRITON_CACHE_DIR": str(CACHE / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
        "FLASHINFER_WORKSPACE_BASE": str(CACHE / "flashinfer"),
        # Without compiled bytecode, every start takes twice as long.
        **{name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"},
        "SIMCARD_LEDGER": str(ledger.resolve()),
        "SIMCARD_LIBRARIES": str(libraries),
        "TRITON_LIBCUDA_PATH": str(libraries),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", libraries),
        "PYTHONPATH": before("PYTHONPATH", Path(__file__).parent / "site"),
        "PATH": before("PATH", Path(sys.executable).parent),
    }
