"""`otel-gpu native`: builds the C++ helper, and says whether it is in use."""

from __future__ import annotations

import argparse
import warnings

from otel_gpu import _native
from otel_gpu._cli import CommandError
from otel_gpu._config import settings
from otel_gpu._cuda.native import status
from otel_gpu._native import compiler
from otel_gpu._native.cache import NativeError
from otel_gpu._util.text import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    actions.add_parser(
        "build", help="compile it for the installed torch; needs g++, but no GPU or CUDA toolkit"
    )
    actions.add_parser("status", help="say whether programs use it here, and why")


def run(args: argparse.Namespace) -> int:
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # torch's, and nothing here needs it
    import torch

    if args.action == "status":
        line = status()[1]
        print(plain(f"{line[0].upper()}{line[1:]}."))
        return 0
    try:
        file, compiled = compiler.build(torch)
        try:
            _native.load_file(file)
        except NativeError:  # a damaged file
            file, compiled = compiler.build(torch, again=True)
            _native.load_file(file)
    except NativeError as error:
        raise CommandError("\n".join(map(plain, str(error).splitlines()))) from None
    print(plain(f"{'Built' if compiled else 'Already built:'} {file}"))
    if not settings.NATIVE.read():
        print(f"{settings.NATIVE.name} keeps programs from using it.")
    return 0
