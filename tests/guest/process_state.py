"""What a library could change in a process, as a dictionary that can be compared."""

import ctypes
import gc
import os
import signal
import sys
import threading
import types

from opentelemetry import trace

from otel_gpu._util import threads

_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, classmethod, staticmethod, type)


def _code_in(owner, prefix):
    for name, value in list(vars(owner).items()):
        if type(value) is types.FunctionType:
            yield f"{prefix}.{name}", (value, value.__code__)
        elif issubclass(type(value), _CODE) or type(value).__name__ == "instancemethod":
            yield f"{prefix}.{name}", (value,)


def state():
    """Every function of every other module and class, and all that runs or is called back."""
    found = {}
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and not name.startswith(("otel_gpu", "__main__")):
            found.update(_code_in(module, name))
            for kind in list(vars(module).values()):
                if issubclass(type(kind), type) and vars(kind).get("__module__") == name:
                    found.update(_code_in(kind, f"{name}.{kind.__name__}"))
    provider = trace.get_tracer_provider()
    multiprocessing = sys.modules.get("multiprocessing")
    return found | {
        "<threads>": (*threading.enumerate(), *threads.running.values()),
        "<gc callbacks>": tuple(gc.callbacks),
        "<import hooks>": (sys.meta_path, *sys.meta_path),
        "<signals>": [str(ctypes.pythonapi.PyOS_getsig(number)) for number in signal.valid_signals()],
        "<environment>": sorted(os.environ.items()),
        "<provider>": (
            provider,
            *getattr(vars(provider).get("_active_span_processor"), "_span_processors", ()),
        ),
        "<inheritance>": [] if multiprocessing is None else list(multiprocessing.current_process()._config),
    }


def changes(before, after):
    """The names whose value differs, or that a class has gained. A module gains names as submodules are imported."""

    def same(one, other):
        if isinstance(one, list) or other is None:
            return one == other
        return len(one) == len(other) and all(a is b for a, b in zip(one, other, strict=True))

    owners = {name.rpartition(".")[0] for name in before}
    gained = [
        name
        for name in after.keys() - before.keys()
        if name.rpartition(".")[0] in owners and not isinstance(after[name][0], types.ModuleType)
    ]
    return sorted(gained + [name for name, value in before.items() if not same(value, after.get(name))])
