"""Delivers spans when SIGTERM is about to end the process, and then lets it.

It acts only where the program has left the signal its default action, which is all that the program sees. Python
runs a handler only between bytecodes, where a main thread that is blocked in NCCL never gets. So the kernel is
told to remove the handler as it delivers the signal, and a thread looks for that. A second SIGTERM is then fatal,
but not in a rank of torchrun, which gets one from Slurm and one from its launcher.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import os
import pickle
import platform
import signal
import sys
import threading
from types import FrameType

from otel_gpu._compat import stdlib
from otel_gpu._config import settings, state
from otel_gpu._core import active, components, lifecycle
from otel_gpu._instrumentation.base import CONFIGURE, RUN, Instrumentation
from otel_gpu._instrumentation.runtime.children import is_child
from otel_gpu._training import launch
from otel_gpu._util import descriptors, threads
from otel_gpu._util.background import Flush, Loop, call_within
from otel_gpu._util.interrupts import reraise_interrupt
from otel_gpu._util.patching import Function, Patches

_GPU_TIMEOUT = 0.5
#: Seconds between looks, while a span is open and while none is.
_POLL, _IDLE_POLL = 0.1, 0.5
_SA_RESETHAND = 0x80000000
#: `signal.signal` calls this module's function, however it was imported.
_signal = sys.modules["_signal"]
_set_handler = _signal.signal


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`. A handler of None is the default action."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )

    def has_fired(self) -> bool:
        """The flag stays after the delivery, and goes when any code sets a handler."""
        return self.handler is None and bool(self.flags & _SA_RESETHAND)


_libc = functools.cache(lambda: ctypes.PyDLL(None))


def _swap_action(new: _Action | None = None) -> _Action:
    """Gives the action that was in force. It works on any thread, and knows of handlers that C code has set."""
    _libc().sigaction(signal.SIGTERM, new and ctypes.byref(new), ctypes.byref(old := _Action()))
    return old


def obstacle() -> str | None:
    """Why nothing can be delivered on SIGTERM in this process, if so."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64", "ppc64le"):
        return "it needs Linux"
    if not threads.ARE_REAL:
        return "a library other than gevent has replaced Python's threads"
    if os.getpid() == 1:
        return "a container's first process does not die of the signal"
    return "the signal is ignored" if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN else None


def _die() -> None:
    _swap_action(_Action())
    _signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    _signal.raise_signal(signal.SIGTERM)


_delivering: dict[int, object] = {}  # by pid


def _deliver_and_die() -> None:
    def deliver() -> None:
        if stdlib.pool_connections() is None:  # a pool ends its idle workers in this way
            components.tell_each(lambda component: component.terminating())
        lifecycle.finish(timeout * 0.95, gpu_timeout=_GPU_TIMEOUT)

    timeout = state.settings.exit_timeout
    try:
        # Slurm and torchrun each send one. `getpid` does nothing, and unlike SIG_IGN no child inherits it.
        _swap_action(_Action(ctypes.cast(_libc().getpid, ctypes.c_void_p)))
        if _delivering.setdefault(os.getpid(), mine := object()) is not mine:
            threads.sleep(timeout + 1)  # another thread is at it
        elif components.started:
            call_within(timeout, "sigterm", deliver)  # this thread may hold a lock that it needs
    finally:
        _die()


class _Handler(int):
    """It equals SIG_DFL, so `signal.getsignal` and `signal.signal` give the program that."""

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not lifecycle.put_off(_deliver_and_die, frame):
            _deliver_and_die()


_HANDLER = _Handler(signal.SIG_DFL)


class _Witness:
    """Stands before the handler and puts it back after each signal, with no Python. It writes a stack to a file."""

    def __init__(self) -> None:
        self._file = os.fdopen(descriptors.moved_up(os.memfd_create("otel_gpu.sigterm")), "wb")
        _block_during_forks()
        faulthandler.register(signal.SIGTERM, self._file, all_threads=False, chain=True)
        self.handler = _swap_action().handler

    def has_seen_it(self) -> bool:
        try:
            status = os.fstat(self._file.fileno())
        except OSError:  # the program has closed all descriptors
            return False
        return status.st_size > 0 and status.st_nlink == 0

    def remove(self) -> None:
        faulthandler.unregister(signal.SIGTERM)
        with contextlib.suppress(OSError):
            self._file.close()


_masks = threading.local()


@functools.cache
def _block_during_forks() -> None:
    """Until a child has removed the witness, its SIGTERM would be written to its parent's file."""

    def block() -> None:
        _masks.before = _signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def restore() -> None:
        _signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)

    os.register_at_fork(before=block, after_in_parent=restore, after_in_child=restore)


class Sigterm(Instrumentation):
    """A handler can't run while C code holds the GIL, and a child's parent sends no SIGKILL after its SIGTERM. So
    a child has one only where it is a rank, a server's worker that is ending, or a pool's worker between tasks."""

    name = "sigterm"
    summary = "handles SIGTERM while it has its default action, and follows signal.signal"
    entries = (CONFIGURE, RUN)
    setting = settings.SIGTERM
    _witness: _Witness | None = None

    def install(self, patches: Patches) -> None:
        self._poller = Loop("sigterm", self._poll)
        self._inherited_handler: object = None
        self._follows_pool = False
        self._usable = obstacle() is None
        if self._usable:
            patches.wrap(_signal, "signal", lambda original: functools.partial(self._set_handler, original))
            if not is_child():
                self._arm()

    def start(self) -> None:
        if not (self._usable and self.patches is not None):
            return
        if not is_child():
            self._poller.start()
        else:
            self.observe(self._observe_child)

    def uninstall(self) -> None:
        self._poller.stop()
        if self._usable:
            self._disarm()

    def shutdown(self) -> list[Flush]:
        return self._poller.stop()

    def after_fork(self) -> None:
        self._poller, self._follows_pool = Loop("sigterm", self._poll), False
        self._inherited_handler = _signal.getsignal(signal.SIGTERM)
        if self._observe_child in active.observers:
            active.observers.remove(self._observe_child)
        if self._usable:
            self._disarm()

    def _arm(self) -> bool:
        if _swap_action().handler is None and not _swap_action().has_fired():
            try:
                _set_handler(signal.SIGTERM, _HANDLER)
            except ValueError:  # this is not the main thread
                reraise_interrupt()
                return False
            (action := _swap_action()).flags |= _SA_RESETHAND
            if action.handler is not None:
                _swap_action(action)
                if "TORCHELASTIC_RUN_ID" in os.environ and not is_child():
                    self._witness = _Witness()
        return True

    def _remove_witness(self) -> None:
        witness, self._witness = self._witness, None
        if witness is not None:
            action = _swap_action()
            witness.remove()
            if action.handler != witness.handler:  # C code has set its own since
                _swap_action(action)

    def _disarm(self) -> None:
        """Python keeps the handler in its table, where it reads as SIG_DFL."""
        self._remove_witness()
        if _swap_action().flags & _SA_RESETHAND and _signal.getsignal(signal.SIGTERM) is _HANDLER:  # noqa: SIM102
            if _swap_action(_Action()).has_fired():
                _deliver_and_die()

    def _poll(self) -> float:
        seen = _swap_action().has_fired() or (
            (witness := self._witness) is not None and witness.has_seen_it()
        )
        if seen and _signal.getsignal(signal.SIGTERM) is _HANDLER:
            _deliver_and_die()
        return _POLL if active.open_spans() else _IDLE_POLL

    def _set_handler(self, original: Function, number: int, handler: object) -> object:
        """A server that has stopped, such as uvicorn, restores the default action and sends itself the signal."""
        if number == signal.SIGTERM and threading.current_thread() is threading.main_thread():
            self._remove_witness()
        before = original(number, handler)
        if number == signal.SIGTERM and handler == signal.SIG_DFL:
            had_its_own = (
                callable(before) and before is not self._inherited_handler and before is not _HANDLER
            )
            if had_its_own or self._poller.running or not is_child():
                self._arm()
        return before

    def _observe_child(self, span: active.ActiveSpan) -> None:
        if not self._follows_pool and self.patches is not None:
            self._follows_pool = True
            if (connections := stdlib.pool_connections()) is not None:
                self.patches.wrap(connections[0], "recv_bytes", self._disarming)
                self.patches.wrap(connections[1], "send_bytes", self._arming)
        if not self._poller.running and launch.own_group() is not None and self._arm():
            self._poller.start()

    def _arming(self, send: Function) -> Function:
        def send_result(*args: object) -> object:
            self._arm()
            return send(*args)

        return send_result

    def _disarming(self, receive: Function) -> Function:
        def receive_task(*args: object) -> object:
            if (task := receive(*args)) != pickle.dumps(None):  # which tells the worker to exit
                self._disarm()
            return task

        return receive_task
