"""Starts tracing once the process has imported something to trace.

Until then it imports nothing, not even otel_gpu: pip and resource trackers pay nothing, and a script can
patch itself for gevent or set variables first.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
#: The pid of the program that `otel-gpu run` started, a colon, and the service's name once it is known.
VARIABLE = "_OTEL_GPU_RUN"

# These import torch but run no model. Traced, they would take a rank's Prometheus port and name the service.
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_UNTRACED_COMMANDS = (*_LAUNCHERS, "otel-gpu")
_UNTRACED_MODULES = (
    "torch.distributed.run.",
    "torch.distributed.launch.",
    "torch._inductor.",
    "accelerate.commands.",
    "deepspeed.launcher.",
    "otel_gpu.",
)
_COMPILE_WORKERS = os.path.join("torch", "_inductor", "")


def with_folder(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy in which this folder is on PYTHONPATH."""
    path = os.fspath(environment.get("PYTHONPATH", ""))
    if FOLDER not in path.split(os.pathsep):
        path = FOLDER + os.pathsep + path if path else FOLDER
    return {**environment, "PYTHONPATH": path}


def install() -> None:
    if VARIABLE not in os.environ:
        return
    first_pid, _, service = os.environ[VARIABLE].partition(":")
    _AfterImport(("subprocess",), _keep_folder_for_children).install()
    program = _program()
    if _is_helper(program):
        return
    service = service or program
    os.environ[VARIABLE] = f"{first_pid}:{service}"
    packages: tuple[str, ...] = ("torch", "otel_gpu")
    # Another program that uses OpenTelemetry, and neither of those, keeps the provider that it sets up.
    if first_pid == str(os.getpid()) or "--multiprocessing-fork" in sys.argv:
        packages += ("opentelemetry",)
    _AfterImport(packages, lambda: _start(service)).install()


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
        from otel_gpu._integrations import automatic
    except ImportError:  # this Python has no otel_gpu, or an older one
        return
    automatic.start(service or None)


def _runs_python(command: object) -> bool:
    program = command[0] if isinstance(command, list | tuple) and command else command
    if not isinstance(program, str | os.PathLike):
        return False
    name = os.path.basename(os.fsdecode(program))
    return name.removesuffix(".exe").rstrip("0123456789.") in ("python", *_LAUNCHERS)


def _settings_for(environment: Mapping[str, str]) -> dict[str, str]:
    """What an environment that was built from nothing lacks. Empty if that would hand over a credential."""
    if VARIABLE not in os.environ:
        return {}
    has_its_own = any(name.startswith("OTEL_") for name in environment)
    ours = {name: value for name, value in os.environ.items() if name.startswith("OTEL_") and not has_its_own}
    for name, value in ours.items():  # as `_config` tells secrets, which this module must not import
        if name.endswith(("_HEADERS", "_TOKEN")) or (name.endswith("_ENDPOINT") and {*value} & {"@", "?"}):
            return {}
    return ours | {VARIABLE: os.environ[VARIABLE]}


def _environment_for(command: object, environment: Mapping[str, str]) -> dict[str, str] | None:
    """The one in which that child is traced, or None to leave it as it is."""
    if not isinstance(path := environment.get("PYTHONPATH", ""), str):
        return None
    if VARIABLE in environment:
        return None if FOLDER in path else with_folder(environment)
    if not _runs_python(command) or not all(isinstance(name, str) for name in environment):
        return None
    settings = _settings_for(environment)
    return with_folder({**environment, **settings}) if settings else None


def _keep_folder_for_children() -> None:
    """A program may give its child a PYTHONPATH of its own, or a whole environment."""
    import functools
    import subprocess

    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        environment = os.environ if kwargs.get("env") is None else kwargs["env"]
        command = kwargs.get("executable") or (args[0] if args else kwargs.get("args"))
        # The eleventh argument would be `env` too.
        if len(args) < 11 and (changed := _environment_for(command, environment)):
            kwargs["env"] = changed
        original(self, *args, **kwargs)

    subprocess.Popen.__init__ = __init__  # type: ignore[method-assign]


class _AfterImport:
    """An import hook that acts once, when the first import from any of `packages` has wholly ended."""

    def __init__(self, packages: tuple[str, ...], action: Callable[[], None]) -> None:
        self._packages, self._action = packages, action
        self.busy = False

    def install(self) -> None:
        if any(name in sys.modules for name in self._packages):
            self._action()
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self.busy or name.partition(".")[0] not in self._packages:
            return None
        import importlib.util

        self.busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.busy = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self)  # type: ignore[assignment]
        return spec

    def act(self) -> None:
        if self in sys.meta_path:
            # A new list: another thread's import may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._action()


class _Loader:
    def __init__(self, spec: ModuleSpec, hook: _AfterImport) -> None:
        self._spec, self._hook = spec, hook
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        nested, self._hook.busy = self._hook.busy, True
        try:
            self._loader.exec_module(module)
        finally:
            self._hook.busy = nested
        if not nested:
            self._hook.act()
