"""The list of all instrumentations. It installs those that are asked for, and takes them back."""

from __future__ import annotations

from collections.abc import Iterable

from otel_gpu._config import settings, state
from otel_gpu._core import components, outputs, tracers
from otel_gpu._instrumentation.base import RUN, Instrumentation, requested
from otel_gpu._instrumentation.hardware.host import host
from otel_gpu._instrumentation.hardware.watch import hardware
from otel_gpu._instrumentation.libraries.diffusers import Diffusers
from otel_gpu._instrumentation.libraries.sentence_transformers import SentenceTransformers
from otel_gpu._instrumentation.libraries.sglang import Sglang
from otel_gpu._instrumentation.libraries.transformers import Transformers
from otel_gpu._instrumentation.libraries.vllm import Vllm
from otel_gpu._instrumentation.runtime.children import Children, OsExit
from otel_gpu._instrumentation.runtime.collections import Collections
from otel_gpu._instrumentation.runtime.hangs import Hangs
from otel_gpu._instrumentation.runtime.life import life
from otel_gpu._instrumentation.runtime.provider import StandInProvider
from otel_gpu._instrumentation.runtime.sigterm import Sigterm
from otel_gpu._instrumentation.runtime.stacks import Stacks
from otel_gpu._instrumentation.runtime.threads import Threads
from otel_gpu._instrumentation.torch.autosteps import FoundSteps
from otel_gpu._instrumentation.torch.backward import Backward
from otel_gpu._instrumentation.torch.checkpoints import Checkpoints
from otel_gpu._instrumentation.torch.collectives import Collectives
from otel_gpu._instrumentation.torch.compiles import Compiles
from otel_gpu._instrumentation.torch.graphs import Graphs
from otel_gpu._instrumentation.torch.loading import Loaders
from otel_gpu._instrumentation.torch.modules import Modules
from otel_gpu._instrumentation.torch.optimizers import optimizers
from otel_gpu._instrumentation.torch.scalers import Scalers
from otel_gpu._instrumentation.torch.streams import Streams
from otel_gpu._instrumentation.torch.weights import Weights
from otel_gpu._util.background import Flush
from otel_gpu._util.log import own_failure, warn_once
from otel_gpu._util.patching import Patches

#: Of those that follow a program's use of torch, these are of use in an engine's own process too.
_KEPT_IN_ENGINE = ("compiles", "checkpoints")
_superseded: set[str] = set()


def _give_way() -> None:
    """This process runs nothing but an engine, whose steps cover its modules, graphs and collectives."""
    life.serves = True
    _superseded.update(each.name for each in TABLE if ".torch." in type(each).__module__)
    _superseded.difference_update(_KEPT_IN_ENGINE)
    update()


TABLE: tuple[Instrumentation, ...] = (
    FoundSteps(),
    Modules(),
    Backward(),
    optimizers,
    Loaders(),
    Scalers(),
    Graphs(),
    Streams(),
    Weights(),
    Collectives(),
    Compiles(),
    Checkpoints(),
    Transformers(),
    Diffusers(),
    SentenceTransformers(),
    Vllm(_give_way),
    Sglang(_give_way),
    Collections(),
    Threads(),
    Hangs(),
    life,
    Stacks(),
    host,
    hardware,
    Sigterm(),
    Children(),
    OsExit(),
    StandInProvider(),
)


def disabled() -> dict[str, str]:
    """The names of those that are switched off, each with the setting that does it."""
    named, known = settings.DISABLE.read() or (), [each.name for each in TABLE]
    for name in named:
        if name not in known:
            warn_once(
                name,
                "%r in %s is ignored: it must be one of %s.",
                name,
                settings.DISABLE.name,
                ", ".join(known),
            )
    by_setting = {each.name: each.setting.name for each in TABLE if each.setting and not each.setting.read()}
    return by_setting | dict.fromkeys(named, settings.DISABLE.name)


def turn_on(entry: str) -> None:
    requested.add(entry)
    update()


def turn_off(entry: str) -> None:
    requested.discard(entry)
    update()


def update() -> None:
    """Installs what is wanted, unless the level is off, and removes what is not."""
    with components.lock:
        if tracers.uninvited != (requested == {RUN}):
            tracers.uninvited = not tracers.uninvited
            tracers.rebind()
        off = disabled() if requested else {}
        for each in TABLE:
            try:
                if each.name in off or each.name in _superseded or not each.is_wanted():
                    _remove(each)
                elif each.patches is None and state.threshold:
                    _install(each)
            except Exception:
                own_failure()


def _install(instrumentation: Instrumentation) -> None:
    patches = instrumentation.patches = Patches()
    try:
        instrumentation.install(patches)
        patches.append(components.registered, instrumentation)
        if isinstance(instrumentation, outputs.Output):
            patches.append(outputs.registered, instrumentation)
        if components.started:
            instrumentation.start()
    except BaseException:
        _remove(instrumentation)
        raise


def _remove(instrumentation: Instrumentation) -> None:
    if (patches := instrumentation.patches) is not None:
        try:
            instrumentation.uninstall()
        finally:
            patches.undo()
            instrumentation.patches = None


class Table(components.Component):
    def shutdown(self) -> Iterable[Flush]:
        requested.clear()
        update()
        return ()
