"""The `otel-gpu` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`. Only the one that
was asked for is imported, so reading traces never pays for torch.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from otel_gpu._version import __version__

_COMMANDS = {
    "demo": "trace a small model and print the result",
    "doctor": "check the settings, CUDA and the endpoint",
    "verify": "check the figures against independent readings, on this machine's GPU",
    "show": "print one trace as a waterfall",
    "report": "summarize many traces, or compare two runs",
    "watch": "follow a run, and name its faults as they appear",
    "ui": "serve the report as a page that is kept current",
    "profile": "profile a running program",
    "native": "build the optional C++ helper, or check it",
    "run": "trace a script without changing it",
}


class CommandError(Exception):
    """A failure that the user can fix. It is printed without a traceback, and the exit status is 2."""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="otel-gpu", description="Trace PyTorch programs, and read the traces."
    )
    parser.add_argument("--version", action="version", version=f"otel-gpu {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if words[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
    args = parser.parse_args(words)
    try:
        status: int = command.run(args)
        sys.stdout.flush()
    except CommandError as error:
        print(f"otel-gpu {args.command}: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
