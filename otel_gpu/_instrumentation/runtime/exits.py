"""Why the program is ending. Python shows exit hooks an uncaught exception, but not an exit's status."""

from __future__ import annotations

import dis
import signal
import sys
import threading
import traceback
import weakref
from types import FrameType
from typing import NamedTuple

from otel_gpu._compat import stdlib
from otel_gpu._core import failures
from otel_gpu._util import frames, threads
from otel_gpu._util.log import own_failure
from otel_gpu._util.patching import Function, Patches

_Frames = list[frames.Place]


class Cause(NamedTuple):
    by: str  # a value of `names.ENDED_BY`
    status: int | None = None
    failure: failures.Failure | None = None
    stack: str = ""

    @property
    def is_fault(self) -> bool:
        return self.by == "exception" or (self.by == "exit" and bool(self.status))


def uncaught() -> BaseException | None:
    """The exception that has ended the program. pytest and interactive sessions set `last_value` too, and go on."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    from_the_top = trace.tb_frame.f_back is None if trace else isinstance(error, SyntaxError)
    return error if from_the_top and not hasattr(sys, "ps1") else None


def _answers_sigterm(stack: _Frames) -> bool:
    """Whether one of them is the program's handler."""
    code = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
    return any(each.code is code for each in stack)


def _of_error(error: BaseException) -> Cause:
    stack = frames.places(traceback.walk_tb(error.__traceback__))
    if isinstance(error, SystemExit):
        return _of_exit(error.code, error.__context__, stack)
    by = (
        "SIGTERM"
        if _answers_sigterm(stack)
        else "SIGINT"
        if isinstance(error, KeyboardInterrupt)
        else "exception"
    )
    return Cause(by, None, failures.describe(error))


def _of_exit(code: object, handled: BaseException | None, stack: list[frames.Place]) -> Cause:
    """A program that exits with a status while it handles an error has died of that error."""
    status = code & 0xFF if isinstance(code, int) else int(code is not None)
    if isinstance(handled, KeyboardInterrupt) or (status and isinstance(handled, Exception)):
        return _of_error(handled)._replace(status=status)
    message = failures.describe(SystemExit(code)) if isinstance(code, str) else None
    return Cause("SIGTERM" if _answers_sigterm(stack) else "exit", status, message, frames.as_text(stack))


def error_behind_wait(thread: int | None) -> Exception | None:
    """The error that it handles while it waits for the other ranks, as in `finally: barrier()`."""
    error = frames.error_handled_by(thread)
    stack = frames.of_thread(thread)
    waits = any(each.module == "torch.distributed.distributed_c10d" for each in stack)
    waits &= not any(
        each.code.co_name in ("_call_impl", "backward") for each in stack
    )  # it has gone on training
    return error if waits and isinstance(error, Exception) and failures.is_failure(error) else None


def of_sigterm(stack: str) -> Cause:
    error = error_behind_wait(threading.main_thread().ident)
    return Cause("SIGTERM", stack=stack) if error is None else _of_error(error)


class _Call:
    """Lives in the frame of a call of `sys.exit`, and so for as long as its exception's traceback."""

    def __init__(self, cause: Cause, uncaught: list[Cause]) -> None:
        self.cause, self._uncaught = cause, uncaught

    def __del__(self, frame: Function = sys._getframe) -> None:
        if frame().f_back is None:  # the interpreter has dropped the exception, and no `except` clause
            self._uncaught.append(self.cause)


class Exits:
    def __init__(self, patches: Patches) -> None:
        # Of the main thread's latest call: itself while its exception lives, and its cause if nothing caught that.
        self._latest: weakref.ref[_Call] | None = None
        self._uncaught: list[Cause] = []
        #: The program's outermost frame.
        self._bottom: FrameType | None = None
        if frame := frames.outermost(threading.main_thread().ident):
            self._bottom = frame if frame.f_globals.get("__name__") in ("__main__", "runpy") else None
        patches.wrap(sys, "exit", self._wrap)

    def _wrap(self, original: Function) -> Function:
        def exit(*args: object, **kwargs: object) -> object:
            try:
                if threads.get_ident() == threading.main_thread().ident:
                    callers = frames.places(traceback.walk_stack(sys._getframe(1).f_back))[::-1]
                    self._uncaught = []
                    call = _Call(
                        _of_exit(args[0] if args else None, sys.exc_info()[1], callers), self._uncaught
                    )
                    self._latest = weakref.ref(call)
            except Exception:
                own_failure()
            return original(*args, **kwargs)

        return exit

    def cause(self) -> Cause:
        if (in_flight := sys.exc_info()[1]) is not None:  # in `finally`, or in a child of multiprocessing
            return _of_error(in_flight)
        if (error := uncaught()) is not None:
            return _of_error(error)
        if self._uncaught:
            return self._uncaught[0]
        if (main := threading.main_thread()).is_alive():
            # A child of multiprocessing runs that module's exit hooks once its target has returned.
            has_returned = any(each.module == "multiprocessing.util" for each in frames.of_thread(main.ident))
            return Cause("exit", 0) if has_returned or stdlib.pool_connections() else Cause("shutdown")
        if (frame := self._bottom) and "RETURN" in dis.opname[frame.f_code.co_code[frame.f_lasti]]:
            return Cause("exit", 0)
        if call := self._latest and self._latest():  # a cycle of references has kept the traceback
            return call.cause
        return Cause("SystemExit" if frame else "exit")
