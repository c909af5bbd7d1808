"""`otel-gpu run`: becomes `python SCRIPT` or a command, in an environment that has it and its children traced."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys

from otel_gpu._cli import CommandError
from otel_gpu._entry import automatic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "otel-gpu run (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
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


def _command(word: str) -> str | None:
    """The file to execute, unless the word names something that Python runs."""
    if word == "-" or os.path.exists(os.path.join(word, "__main__.py")):
        return None
    if not os.path.isfile(word):
        if (found := shutil.which(word)) is None:
            os.stat(word)
        return found
    if word.endswith(".py") or not os.access(word, os.X_OK):
        return None
    with open(word, "rb") as file:
        line = file.readline(256)
    is_other = line.startswith(b"\x7fELF") or (line.startswith(b"#!") and b"python" not in line)
    return os.path.abspath(word) if is_other else None


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise CommandError("name a script, a command, or a module after -m")
    before = ["-m"] if args.is_module else ["--"] if words[0].startswith("-") else []
    try:
        file = None if args.is_module else _command(words[0])
        command = [sys.executable, *_interpreter_options(), *before, *words]
        if file is not None:
            command = [file, *words[1:]]
        if os.name == "posix":  # elsewhere `exec` would return to the shell at once
            # Python ignores these two, and a shell would inherit that.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.execve(command[0], command, automatic.environment())
    except OSError as error:
        searched = "" if os.sep in words[0] or os.path.exists(words[0]) else ", and it is no command on PATH"
        raise CommandError(f"can't open {words[0]}: {error.strerror}{searched}") from None
    signal.signal(signal.SIGINT, lambda *_: None)  # the program gets it too
    return subprocess.call(command, env=automatic.environment())
