"""The `vllm` that the ladder starts: it has the store make the real launch, and then plays that launch back.

A launch is therefore stored whole even where the ladder would have ended it early.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from .store import PLAYBACK_PORT, Json, Store, parse_flags

# A real start leaves the ladder time to read each line, and some seconds between the last figure and the open port.
LINE_PAUSE_S = 0.005
LISTEN_PAUSE_S = 2
# Holds the environment that the ladder was given, which shows what the ladder has added to it.
GIVEN_VARIABLES = "BENCHMARK_GIVEN_VARIABLES"


def install(store: Store) -> dict[str, str]:
    """Writes the program, and returns the ladder's environment. The program's first line shows the release."""
    program = store.folder / "bin/vllm"
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!{sys.executable}\nfrom {__name__} import main\nmain({str(store.folder)!r})\n")
    program.chmod(0o755)
    given = os.environ | {"PYTHONUNBUFFERED": "1"}
    return given | {GIVEN_VARIABLES: json.dumps(given), "PATH": f"{program.parent}:{given['PATH']}"}


def main(folder: str) -> None:
    store = Store(Path(folder))
    given = json.loads(os.environ.pop(GIVEN_VARIABLES))
    os.environ["PATH"] = given["PATH"]
    added = {name: value for name, value in os.environ.items() if given.get(name) != value}
    launch = store.launch(parse_flags(sys.argv[3:]), added)
    for line in store.log(launch).read_bytes().splitlines(keepends=True):
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
        time.sleep(LINE_PAUSE_S)
        if launch["outcome"] == "served" and b"Application startup complete" in line:
            time.sleep(LISTEN_PAUSE_S)
            _serve(store, launch)
    sys.exit(launch.get("exit_code", 1))


def _serve(store: Store, launch: Json) -> None:
    replies: dict[str, Json] = {
        "/health": {},
        "/v1/models": {"data": [{"id": str(store.model), "max_model_len": launch["context"]}]},
        "/v1/completions": {"choices": [{"text": launch["answer"]}]},
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200 if self.path in replies else 404)
            self.end_headers()
            self.wfile.write(json.dumps(replies.get(self.path, {})).encode())

        do_POST = do_GET

    HTTPServer(("127.0.0.1", PLAYBACK_PORT), Handler).serve_forever()
