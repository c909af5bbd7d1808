"""Starts tracing once the process has imported something to trace.

Until then it imports nothing, not even otel_gpu: pip and resource trackers pay nothing, and a script can
patch itself for gevent or set variables first.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
from importlib.machinery import SourceFileLoader

#: The pid of the program that `otel-gpu run` started, a colon, and the service's name once it is known.
VARIABLE = "_OTEL_GPU_RUN"

# These import torch but run no model. Traced, they would take a rank's Prometheus port and name the service.
_UNTRACED_COMMANDS = ("torchrun", "accelerate", "deepspeed", "otel-gpu")
_UNTRACED_MODULES = (
    "torch.distributed.run.",
    "torch.distributed.launch.",
    "torch._inductor.",
    "accelerate.commands.",
    "deepspeed.launcher.",
    "otel_gpu.",
)
_COMPILE_WORKERS = os.path.join("torch", "_inductor", "")


def install() -> None:
    program = _program()
    if VARIABLE not in os.environ or _is_helper(program):
        return
    first_pid, _, service = os.environ[VARIABLE].partition(":")
    service = service or program
    os.environ[VARIABLE] = f"{first_pid}:{service}"
    imports = sys.modules["_otel_gpu_imports"] = type(sys)("_otel_gpu_imports")
    package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    SourceFileLoader(imports.__name__, os.path.join(package, "_util", "imports.py")).exec_module(imports)
    triggers = ["torch", "otel_gpu"]
    # Another program that uses OpenTelemetry, and neither of those, is left alone.
    if first_pid == str(os.getpid()) or "--multiprocessing-fork" in sys.argv:
        triggers.append("opentelemetry.trace")

    def start() -> None:
        # Starting imports these two packages, which must not be halfway through an import of their own.
        for name in list(sys.modules):
            if name.partition(".")[0] in ("opentelemetry", "otel_gpu") and imports.is_being_imported(name):
                imports.when_imported(name, start)
                return
        while triggers:
            imports.cancel(triggers.pop(), start)
        _start(service)

    def record_early_crash() -> None:
        """The program has died before it imported anything to trace. The report must not show an earlier run."""
        # Not after Ctrl-C: an import would make Python forget to die of the signal.
        crashed = isinstance(getattr(sys, "last_value", None), Exception)
        if triggers and first_pid == str(os.getpid()) and crashed:
            try:
                _thread.start_new_thread(int, ())
            except RuntimeError:  # some releases of Python start no thread at exit
                return
            start()
            if (package := sys.modules.get("otel_gpu")) is not None:
                package.shutdown()

    if first_pid == str(os.getpid()):
        atexit.register(record_early_crash)
    for name in triggers.copy():
        if triggers:
            imports.when_imported(name, start)


def _program() -> str:
    """The name of the module or script that this process runs. Empty for `-c` and standard input."""
    if sys.argv[0] == "-m":
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    if sys.argv[0] in ("", "-", "-c"):
        return ""
    return os.path.splitext(os.path.basename(os.path.realpath(sys.argv[0])))[0]


def _is_helper(program: str) -> bool:
    if sys.argv[0] == "-m":
        return f"{program}.".startswith(_UNTRACED_MODULES)
    return os.path.basename(sys.argv[0]) in _UNTRACED_COMMANDS or _COMPILE_WORKERS in sys.argv[0]


def _start(service: str) -> None:
    try:
        automatic = __import__("otel_gpu._entry.automatic", fromlist=["start"])
    except ImportError:  # this Python has no otel_gpu, or an older one
        return
    automatic.start(service or None)
