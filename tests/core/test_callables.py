import asyncio
import copy
import functools
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Link, SpanKind, StatusCode

import otel_gpu
from otel_gpu import span
from otel_gpu.testing import capture
from tests.support.captured import by_name, tree


def add(a: int, b: int = 2) -> int:
    """Adds."""
    return a + b


async def add_later(a, b=2):
    await asyncio.sleep(0)
    return a + b


def count(a, b=2):
    yield a + b


async def count_later(a, b=2):
    yield a + b


def result_of(value):
    async def collect():
        return await value if inspect.isawaitable(value) else [each async for each in value][0]  # noqa: RUF015

    if inspect.isgenerator(value):
        return list(value)[0]  # noqa: RUF015
    return value if isinstance(value, int) else asyncio.run(collect())


KINDS = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


@pytest.mark.parametrize("function", [add, add_later, count, count_later])
@pytest.mark.parametrize("decorate", [span, span()], ids=["bare", "called"])
@pytest.mark.parametrize("partial", [False, True])
def test_a_callable_keeps_its_kind_signature_and_result(function, decorate, partial):
    original = functools.partial(function, b=2) if partial else function
    traced = decorate(original)
    assert [kind(traced) for kind in KINDS] == [kind(original) for kind in KINDS]
    assert inspect.signature(traced) == inspect.signature(original)
    with capture() as spans:
        assert result_of(traced(1)) == 3
    assert tree(spans) == [(function.__name__, None)]
    assert spans[0].attributes["code.function.name"] == f"{__name__}.{function.__name__}"


class Model:
    size = 3

    @span
    def method(self):
        return self.size

    @span
    @classmethod
    def of_class(cls):
        return cls.size

    @span
    @staticmethod
    def static():
        return 3

    @span
    @functools.cache  # noqa: B019
    def cached(self):
        return self.size

    async def __call__(self, x):
        return x


def test_methods_bind_as_they_did():
    with capture() as spans:
        assert [Model().method(), Model.of_class(), Model().static(), Model().cached()] == [3] * 4
    assert [s.name for s in spans] == ["Model.method", "Model.of_class", "Model.static", "Model.cached"]


def test_a_callable_object_keeps_its_kind_and_attributes():
    traced = span(Model())
    assert inspect.iscoroutinefunction(traced)
    assert list(inspect.signature(traced).parameters) == ["x"]
    assert traced.size == 3
    with capture() as spans:
        assert asyncio.run(pickle.loads(pickle.dumps(traced))(5)) == 5
    assert tree(spans) == [("Model", None)]


def test_a_traced_bound_method_follows_its_object_into_a_copy():
    model = Model()
    model.method = span("outer")(model.method)
    twin = copy.deepcopy(model)
    twin.size = 7
    with capture() as spans:
        assert twin.method() == 7
    assert tree(spans) == [("outer", None), ("Model.method", "outer")]


def test_a_block_passes_on_its_arguments():
    other = trace.SpanContext(1, 2, False, trace.TraceFlags(1))
    parent = trace.set_span_in_context(trace.NonRecordingSpan(other))
    options = {"kind": SpanKind.SERVER, "links": [Link(other)], "context": parent, "device": "cpu"}
    with capture() as spans, span("decode", attributes={"batch": 8}, **options) as current:
        assert trace.get_current_span() is current
        current.set_attribute("tokens", 64)
        current.add_event("first token")
    (made,) = spans
    assert dict(made.attributes) == {"batch": 8, "tokens": 64}
    assert (made.kind, made.parent, made.links[0].context) == (SpanKind.SERVER, other, other)
    assert [event.name for event in made.events] == ["first token"]
    assert not current.is_recording()


def test_a_block_without_a_name_takes_its_functions():
    with capture() as spans, span():
        pass
    assert spans[0].name == "test_a_block_without_a_name_takes_its_functions"


def test_recursion_nests_with_a_decorator_and_with_one_shared_block():
    block = span("block")

    @span("call")
    def down(n):
        with block:
            return n and down(n - 1)

    with capture() as spans:
        down(2)
    assert [s.name for s in spans] == ["call", "block"] * 3
    assert [s.parent.span_id for s in spans[1:]] == [s.context.span_id for s in spans[:-1]]
    assert [s.end_time for s in spans] == sorted((s.end_time for s in spans), reverse=True)


def test_threads_that_share_a_block_each_end_their_own_span():
    block, all_in = span("shared"), threading.Barrier(4)

    def work(number):
        with span(f"thread {number}"):
            with block as current:
                all_in.wait()
                current.set_attribute("number", number)
            assert not current.is_recording()

    with capture() as spans, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    names = {s.context.span_id: s.name for s in spans}
    shared = {s.attributes["number"]: names[s.parent.span_id] for s in spans if s.name == "shared"}
    assert shared == {number: f"thread {number}" for number in range(4)}


def test_overlapping_tasks_that_share_a_block_each_end_their_own_span():
    block = span("shared")

    async def work(turns):
        async with block as current:
            for _ in range(turns):
                await asyncio.sleep(0)
            with span(f"child {turns}"):
                current.set_attribute("turns", turns)

    async def main():
        await asyncio.gather(work(1), work(5), work(3))

    with capture() as spans:
        asyncio.run(main())
    turns = {s.context.span_id: s.attributes.get("turns") for s in spans}
    assert [(s.name, turns[s.parent.span_id]) for s in spans if s.parent] == [
        (f"child {n}", n) for n in (1, 3, 5)
    ]


def test_an_exception_reaches_the_caller_and_marks_the_span():
    error = KeyError("gone")

    @span("failing")
    def fail():
        raise error

    with capture() as spans, pytest.raises(KeyError) as caught:
        fail()
    assert caught.value is error
    assert error.__context__ is None
    (made,) = spans
    assert (made.status.status_code, made.status.description) == (StatusCode.ERROR, "KeyError: 'gone'")
    assert made.attributes["error.type"] == "KeyError"
    assert "raise error" in made.events[0].attributes["exception.stacktrace"]


def test_an_exception_that_cannot_be_printed_still_passes():
    class OddError(Exception):
        def __str__(self):
            raise RuntimeError

    with capture() as spans, pytest.raises(OddError), span("odd"):
        raise OddError
    assert spans[0].status.description == "OddError: <unprintable>"


def test_levels_switch_at_run_time():
    detail, usual = span("detail", level="debug")(add), span("usual")(add)
    seen = {}
    for level in ("info", "debug", "off"):
        otel_gpu.set_level(level)
        with capture() as spans, span("block", level="debug") as block:
            block.set_attribute("harmless", 1)
            assert detail(1) == usual(1) == 3
        seen[level] = [s.name for s in spans]
    assert seen == {"info": ["usual"], "debug": ["block", "detail", "usual"], "off": []}


def test_blocks_of_one_name_keep_their_own_options():
    each = [{}, {"kind": SpanKind.SERVER}, {"attributes": None}, {"attributes": {"n": 1}}, {"device": None}]
    with capture() as spans:
        for options in each:
            with span("block", **options):
                pass
    assert [(s.kind.name, s.attributes.get("n")) for s in spans] == [
        ("INTERNAL", None),
        ("SERVER", None),
        ("INTERNAL", None),
        ("INTERNAL", 1),
        ("INTERNAL", None),
    ]
    with pytest.raises(TypeError, match="colour"):
        span("block", colour=None)


def test_a_level_change_inside_a_shared_block_ends_the_right_span():
    block = span("block")
    with capture() as spans, block as outer:
        otel_gpu.set_level("off")
        with block:
            pass
        assert outer.is_recording()
    assert tree(spans) == [("block", None)]


def test_spans_nest_under_and_over_other_libraries():
    theirs = TracerProvider().get_tracer("theirs")
    with capture() as spans, theirs.start_as_current_span("request") as request, span("ours"):  # noqa: SIM117
        with theirs.start_as_current_span("query") as query, span("inner"):
            pass
    ours = by_name(spans)
    assert ours["ours"].parent == request.get_span_context()
    assert query.parent == ours["ours"].context
    assert ours["inner"].parent == query.get_span_context()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": 3}, "a name or a callable, not int"),
        ({"name": ""}, "must not be empty"),
        ({"name": Model}, "decorate its methods"),
        ({"level": "loud"}, "'info' or 'debug'"),
        ({"device": "gpu"}, "'cuda:N'"),
        ({"stream": 0}, "torch.cuda.Stream"),
        ({"kind": "server"}, "SpanKind"),
        ({"attributes": [1]}, "mapping"),
        ({"links": [1]}, "Link"),
        ({"context": 1}, "Context"),
        ({"warn_after": 0}, "above 0"),
    ],
)
def test_a_bad_argument_raises_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        span(**arguments)


def test_a_bad_level_or_timeout_raises_at_once():
    with pytest.raises(ValueError, match="'off', 'info' or 'debug'"):
        otel_gpu.set_level("loud")
    with pytest.raises(ValueError, match="0 seconds or more"):
        otel_gpu.flush(-1)
