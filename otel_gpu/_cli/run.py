"""`otel-gpu run`: becomes `python SCRIPT`, in an environment that has it and its children traced."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys

from otel_gpu._cli import CommandError
from otel_gpu._entry import automatic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "otel-gpu run (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program and its arguments"
    )


def _interpreter_options() -> list[str]:
    """This Python's, less those under which it would not load `sitecustomize` from PYTHONPATH."""
    options: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if sys.flags.isolated:
        options += ["-s", "-P"] if sys.version_info >= (3, 11) else ["-s"]
    if getattr(sys.__stdout__, "write_through", False):
        options.append("-u")
    return [option for option in options if option not in ("-I", "-E", "-S")]


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise CommandError("name a script, or a module after -m")
    if not args.is_module and words[0] != "-":
        try:
            os.stat(words[0])
        except OSError as error:
            raise CommandError(f"can't open {words[0]}: {error.strerror}") from None
    before = ["-m"] if args.is_module else ["--"] if words[0].startswith("-") else []
    command = [sys.executable, *_interpreter_options(), *before, *words]
    if os.name == "posix":  # elsewhere `exec` would return to the shell at once
        os.execve(sys.executable, command, automatic.environment())
    signal.signal(signal.SIGINT, lambda *_: None)  # the program gets it too
    return subprocess.call(command, env=automatic.environment())
