"""Tasks that are cancelled, and tasks that outlive the request that started them."""

import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider

import otel_gpu
from otel_gpu.testing import capture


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


@pytest.fixture(params=["ours", "a framework's"])
def request_span(request):
    if request.param == "ours":
        return lambda: otel_gpu.span("request", device="cpu")
    return lambda: TracerProvider().get_tracer("framework").start_as_current_span("request")


def test_a_task_that_takes_jobs_leaves_the_request_that_started_it(request_span):
    async def serve(jobs):
        while True:
            answer = await jobs.get()
            answer.set_result(await job())

    async def main():
        jobs, server, ids = asyncio.Queue(), None, []
        for _ in range(4):
            with request_span() as span:
                ids.append(span.get_span_context())
                server = server or asyncio.create_task(serve(jobs))
                jobs.put_nowait(answer := asyncio.Future())
                await answer
        return ids[0]

    with capture() as spans:
        first = asyncio.run(main())
    jobs = [span for span in spans if span.name == "job"]
    assert [span.parent and span.parent.span_id for span in jobs] == [first.span_id, None, None, None]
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
