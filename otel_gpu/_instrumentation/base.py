"""What an instrumentation is, and the two tools that all of them use."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from otel_gpu._compat.dynamo import compiling, keep_dynamo_out
from otel_gpu._config.variables import Variable
from otel_gpu._core import active
from otel_gpu._core.components import Component
from otel_gpu._util import imports
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Args, Function, Kwargs, Patches

#: The entry points.
CONFIGURE, INSTRUMENT, RUN, CAPTURE = "configure()", "instrument()", "otel-gpu run", "capture()"
EVERY_ENTRY = (CONFIGURE, INSTRUMENT, RUN, CAPTURE)
#: Those that the program has used.
requested: set[str] = set()

#: Takes the original function, its arguments and its keyword arguments.
Around = Callable[[Function, Args, Kwargs], Any]


class Instrumentation(Component):
    """While it is installed it is told of the life cycle as any component, and if it is an `Output`, of spans."""

    name: str
    #: What it changes in the process, for `doctor`.
    summary: str
    entries: tuple[str, ...]
    #: A setting that switches it off, besides OTEL_GPU_DISABLE.
    setting: Variable[bool] | None = None
    #: While it is installed.
    patches: Patches | None = None

    def is_wanted(self) -> bool:
        return not requested.isdisjoint(self.entries)

    def install(self, patches: Patches) -> None:
        """Makes every change through `patches`, and starts threads only in `start`."""

    def uninstall(self) -> None:
        """Ends what `patches` does not know of. It comes before they are undone."""

    def observe(self, observer: active.Observer) -> None:
        """Offers it each span that opens from now on. A second call changes nothing."""
        if self.patches is not None and observer not in active.observers:
            self.patches.append(active.observers, observer)


class OfTorch(Instrumentation):
    """One that waits for the program to import torch."""

    entries: tuple[str, ...] = (INSTRUMENT, RUN)

    def install(self, patches: Patches) -> None:
        when_imported(patches, "torch", functools.partial(self.patch, patches))

    def patch(self, patches: Patches, torch: ModuleType) -> None:
        raise NotImplementedError


def when_imported(patches: Patches, name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` with the module once the program has wholly imported it, unless `patches` have ended."""

    def act() -> None:
        try:
            if patches.active:
                action(sys.modules[name])
        except Exception:
            own_failure()

    patches.on_undo(functools.partial(imports.cancel, name, act))
    imports.when_imported(name, act)


def intercept(patches: Patches, owner: object, name: str, around: Around, *, compiles: bool = False) -> None:
    """Has calls of `owner.name` go to `around`, but for those that Dynamo traces.

    Unless it `compiles`, a call between the graphs of compiled code runs as it is, with all that it calls.
    """

    def make(original: Function) -> Function:
        def traced(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if compiling() else around(original, args, kwargs)

        keep_dynamo_out(traced, and_callees=False)
        return traced

    keep_dynamo_out(patches.wrap(owner, name, make), and_callees=not compiles)
