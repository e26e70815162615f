"""A pretend GPU of PRETEND_GPU_GIB for vLLM 0.35.0 on the CPU backend.

The sizes below and the error's text are invented, and nothing is really allocated or offloaded.
Only the innermost call is replaced, so the processes, the logging and every outer frame of the
traceback are vLLM's own.
"""

import os
from collections.abc import Callable
from typing import NoReturn

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.v1.worker.cpu_worker import CPUWorker

WEIGHTS_GIB = 4.0
PROFILE_GIB_PER_SEQUENCE = 1 / 64
WARM_UP_GIB = 1.0


def out_of_memory(capacity: float, held: float, wanted: float) -> Callable[..., NoReturn]:
    def allocate(*_args: object, **_kwargs: object) -> NoReturn:
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {wanted:.2f} GiB. GPU 0 has a total capacity of "
            f"{capacity:.2f} GiB of which {capacity - held:.2f} GiB is free. Of the allocated memory "
            f"{held:.2f} GiB is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
        )

    return allocate


class PretendWorker(CPUWorker):
    def init_device(self) -> None:
        super().init_device()
        config = self.vllm_config
        capacity = float(os.environ["PRETEND_GPU_GIB"])
        weights = max(WEIGHTS_GIB - config.offload_config.uva.cpu_offload_gb, 0)
        profile = config.scheduler_config.max_num_seqs * PROFILE_GIB_PER_SEQUENCE
        warm_up = 0 if config.model_config.enforce_eager else WARM_UP_GIB

        # A pass runs only when it is to fail: real profiling takes 50 s here, and real warm-up
        # needs a kernel that the plugin lacks.
        self.runs_profile = False
        if weights > capacity:
            # The card fills up layer by layer, so the last request says nothing of the shortfall.
            UnquantizedLinearMethod.create_weights = out_of_memory(capacity, capacity - 0.05, 0.1)
        elif weights + profile > capacity:
            self.runs_profile = True
            self.model_runner.execute_model = out_of_memory(capacity, weights, profile)
        elif weights + profile + warm_up > capacity:
            config.kernel_config.enable_jit_warmup = True
            self.execute_model = out_of_memory(capacity, weights + profile, warm_up)

    def _should_warm_up_model(self) -> bool:
        """Despite its name, this decides whether the profiling pass runs."""
        return self.runs_profile
