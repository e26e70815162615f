"""Asks vLLM's own parser about a command, with no GPU, model or network. Run it with the Python that has vLLM.

The input is a JSON array of the words after `vllm serve`. The output is `{"refusal": TEXT_OR_NULL}`.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable
from typing import NoReturn

UNKNOWN_WORDS = "unrecognized arguments: "


def build() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser, Callable[[argparse.Namespace], None]]:
    """The parser of `vllm`, that of `vllm serve`, and the check that vLLM runs on their result."""
    import vllm.platforms

    if not getattr(vllm.platforms.current_platform, "device_type", ""):
        # With no device, building the parser would fail.
        from vllm.platforms.cpu import CpuPlatform

        vllm.platforms.current_platform = CpuPlatform()
    try:
        from vllm.utils.argparse_utils import FlexibleArgumentParser
    except ImportError:
        from vllm.utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    subcommands = parser.add_subparsers(dest="subparser")
    if os.path.exists(os.path.join(vllm.__path__[0], "entrypoints/cli/serve.py")):
        from vllm.entrypoints.cli.serve import ServeSubcommand

        command = ServeSubcommand()
        return parser, command.subparser_init(subcommands), command.validate

    # Up to 0.7.2 `vllm/scripts.py` did this.
    from vllm.entrypoints.openai import cli_args

    serve = subcommands.add_parser("serve")
    serve.add_argument("model_tag")
    serve.add_argument("--config")
    return parser, cli_args.make_arg_parser(serve), getattr(cli_args, "validate_parsed_serve_args", lambda _: None)


def refuse(message: str) -> NoReturn:
    if message.startswith(UNKNOWN_WORDS):
        # The value of a misspelt flag may be a secret.
        flags = [word.partition("=")[0] for word in message.split() if word.startswith("--")]
        message = UNKNOWN_WORDS + (" ".join(flags) or "words that belong to no flag")
    raise ValueError(message)


def main() -> None:
    # `python -c` would import a `vllm` folder that lies in the working directory.
    sys.path[:] = [folder for folder in sys.path if folder]
    # vLLM logs to stdout, so the real one is kept for the answer.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.argv = ["vllm", "serve", *json.load(sys.stdin)]
    parser, serve, validate = build()
    for each in parser, serve:
        each.error = refuse  # type: ignore[method-assign]
    refusal = None
    try:
        validate(parser.parse_args())
    except (ValueError, TypeError, AssertionError, OSError) as error:
        refusal = str(error) or type(error).__name__
    json.dump({"refusal": refusal}, answer)
    answer.close()
    # Unloading torch takes seconds.
    os._exit(0)


if __name__ == "__main__":
    main()
