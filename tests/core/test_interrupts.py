"""A signal handler, or another thread, raises in the middle of the library's code."""

import asyncio
import contextvars
import ctypes
import functools
import signal
import threading

import pytest
from opentelemetry import trace

import otel_gpu
from otel_gpu._util.interrupts import is_interrupt
from otel_gpu.testing import capture


@pytest.fixture
def handling():
    before = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def time_is_up(*_):
    raise RuntimeError("time is up")


class Signalling:
    """`signalling[SIGUSR1]` is C code and no call, as `a @ b` is, so Python acts on the signal only later."""

    __getitem__ = staticmethod(ctypes.PyDLL(None)["raise"])


@pytest.mark.parametrize("scope", [lambda: otel_gpu.span("block"), otel_gpu.step], ids=["span", "step"])
def test_a_signal_that_arrives_in_a_blocks_last_operator_leaves_later_traces_whole(handling, scope):
    """Python then raises as `__exit__` begins, which therefore does nothing."""
    handling(time_is_up)
    signalling, number = Signalling(), int(signal.SIGUSR1)
    with capture() as spans:
        with pytest.raises(RuntimeError, match="time is up"), scope():
            signalling[number]
        otel_gpu.span("later")(dir)()
        assert trace.get_current_span() is trace.INVALID_SPAN
    assert [span.parent for span in spans] == [None, None]


def test_the_same_in_an_async_block(handling):
    handling(time_is_up)
    signalling, number = Signalling(), int(signal.SIGUSR1)

    async def main():
        with pytest.raises(RuntimeError, match="time is up"):
            async with otel_gpu.span("block"):
                signalling[number]
        otel_gpu.span("later")(dir)()
        assert trace.get_current_span() is trace.INVALID_SPAN

    with capture() as spans:
        asyncio.run(main())
    assert [span.parent for span in spans] == [None, None]


def one_shot(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise ValueError("once")


def drops_its_arguments(number, frame):
    del number, frame
    raise KeyError("gone")


class Handler:
    def __call__(self, *arguments):
        del arguments
        raise OSError("object")


@pytest.mark.parametrize(
    "handler", [time_is_up, one_shot, drops_its_arguments, Handler(), functools.partial(drops_its_arguments)]
)
def test_any_kind_of_handlers_exception_passes_the_guard(handling, handler):
    class Slow(int):
        def __int__(self):  # which the library calls, under its guard, to clean the value
            signal.raise_signal(signal.SIGUSR1)

    handling(handler)
    with (
        capture(),
        pytest.raises((RuntimeError, ValueError, KeyError, OSError)),
        otel_gpu.span("work") as span,
    ):
        span.set_attribute("value", Slow())


def test_an_exception_that_another_thread_injects_is_the_programs_and_a_bug_is_not():
    class TimeLimit(Exception):
        pass

    def caught(action):
        try:
            action()
        except Exception as error:
            return error

    inject = ctypes.pythonapi.PyThreadState_SetAsyncExc
    assert is_interrupt(
        caught(lambda: inject(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeLimit)))
    )
    for bug in (lambda: [][0], lambda: next(iter(())), lambda: None.missing):
        assert not is_interrupt(caught(bug))


def test_a_block_that_is_entered_by_hand_stays_open_though_its_object_is_dropped():
    def by_hand():
        block = otel_gpu.span("block").__enter__()
        otel_gpu.flush()
        otel_gpu.span("inside")(dir)()
        block.end()

    with capture() as spans:
        contextvars.copy_context().run(by_hand)
    assert spans[1].parent.span_id == spans[0].context.span_id
