"""Tasks that are cancelled, and tasks that outlive the request that started them."""

import asyncio
import contextlib

import pytest
from opentelemetry.sdk.trace import TracerProvider

import otel_gpu
from otel_gpu.testing import capture
from tests.support.programs import one


@otel_gpu.span("job", device="cpu")
async def job(seconds=0):
    await asyncio.sleep(seconds)


def test_a_cancelled_call_is_marked_and_is_no_error():
    async def main():
        await asyncio.gather(job(), asyncio.wait_for(job(60), 0.05), return_exceptions=True)

    with capture() as spans:
        asyncio.run(main())
    assert [(s.attributes.get("otel_gpu.cancelled"), s.status.is_ok) for s in spans] == [
        (None, True),
        (True, True),
    ]


@pytest.mark.parametrize("closes", [contextlib.nullcontext, contextlib.aclosing])
@pytest.mark.parametrize("cancelled", [True, None])
def test_a_stream_is_cancelled_with_its_reader_and_not_by_a_break(cancelled, closes):
    @otel_gpu.span("stream", device="cpu")
    async def stream():
        while True:
            yield

    async def read():
        async with closes(stream()) as items:
            async for _ in items:
                if cancelled:
                    asyncio.current_task().cancel()
                await asyncio.sleep(0)
                break

    async def main():
        await asyncio.wait([asyncio.create_task(read())])

    with capture() as spans:
        asyncio.run(main())
    assert [(s.attributes.get("otel_gpu.cancelled"), s.status.is_ok) for s in spans] == [(cancelled, True)]


def test_a_cancelled_nursery_and_a_killed_greenlet_are_marked(programs):
    code = """
    import gevent, trio

    async def main():
        with trio.CancelScope() as scope, otel_gpu.span("nursery", device="cpu"):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                scope.cancel()

    otel_gpu.configure()
    trio.run(main)
    greenlet = gevent.spawn(otel_gpu.span("greenlet", device="cpu")(gevent.sleep), 60)
    gevent.sleep(0)
    greenlet.kill()
    """
    spans = programs.run(code).spans
    assert all(one(spans, name)["attributes"]["otel_gpu.cancelled"] for name in ("nursery", "greenlet"))


@pytest.fixture(params=["ours", "a framework's"])
def request_span(request):
    if request.param == "ours":
        return lambda: otel_gpu.span("request", device="cpu")
    return lambda: TracerProvider().get_tracer("framework").start_as_current_span("request")


async def answer_one(answer):
    answer.set_result(await job())


async def in_turn(jobs):
    while True:
        await answer_one(await jobs.get())


async def a_task_each(jobs):
    tasks = []
    while True:
        tasks.append(asyncio.create_task(answer_one(await jobs.get())))


@pytest.mark.parametrize("serve", [in_turn, a_task_each, otel_gpu.span("batcher", device="cpu")(in_turn)])
def test_a_task_that_takes_jobs_leaves_the_request_that_started_it(request_span, serve):
    async def main():
        jobs, server, ids = asyncio.Queue(), None, []
        for _ in range(4):
            with request_span() as span:
                ids.append(span.get_span_context())
                server = server or asyncio.create_task(serve(jobs))
                jobs.put_nowait(answer := asyncio.Future())
                await answer
            await asyncio.sleep(0 if serve is in_turn else 0.01)
        return ids[0]

    with capture() as spans:
        first = asyncio.run(main())
    jobs = [span for span in spans if span.name == "job"]
    assert [span.parent and span.parent.trace_id for span in jobs] == [first.trace_id, None, None, None]
    assert [span.links[0].context.span_id for span in jobs[1:]] == [first.span_id] * 3


def test_work_that_a_request_leaves_behind_stays_in_its_trace(request_span):
    async def main():
        with request_span() as span:
            tasks = [asyncio.create_task(job()) for _ in range(3)]
        await asyncio.gather(*tasks)
        return span.get_span_context().span_id

    with capture() as spans:
        request = asyncio.run(main())
    assert [span.parent.span_id for span in spans if span.name == "job"] == [request] * 3
