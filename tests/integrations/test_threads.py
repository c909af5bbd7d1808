"""Which threads join the trace of the span that starts them."""

import functools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import otel_gpu
from otel_gpu.testing import capture
from tests.support.captured import by_name, tree

pytestmark = pytest.mark.usefixtures("no_collections")


@otel_gpu.span("work")
def work():
    pass


class Service:
    @otel_gpu.span("work")
    def __call__(self):
        pass


class Worker(threading.Thread):
    @otel_gpu.span("work")
    def run(self):
        pass


def finish(thread):
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "make",
    [
        lambda: threading.Thread(target=work),
        lambda: threading.Thread(target=work, daemon=True),
        lambda: threading.Thread(target=functools.partial(torch.no_grad()(work))),
        lambda: threading.Thread(target=Service()),
        lambda: threading.Thread(target=Service().__call__),
        lambda: threading.Thread(target=otel_gpu.span("work")(functools.partial(int))),
        lambda: threading.Thread(target=otel_gpu.worker(lambda: None)),
        Worker,
    ],
)
def test_a_thread_with_a_traced_target_joins_the_span_that_starts_it(make):
    thread = make()
    with capture() as spans, otel_gpu.span("request"):
        finish(thread)
    assert [parent for _, parent in tree(spans)] == [None, "request"]
    assert "run" not in vars(thread)


def test_it_joins_another_librarys_span():
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("framework")
    with capture() as spans, tracer.start_as_current_span("request") as request:
        finish(threading.Thread(target=work))
    assert spans[0].parent.span_id == request.get_span_context().span_id


@pytest.mark.parametrize("daemon", [False, True])
def test_its_work_may_outlast_the_request(daemon, monkeypatch):
    monkeypatch.setattr("otel_gpu._core.requests._WAIT_SECONDS", 10)  # a loaded machine pauses any thread
    over = threading.Event()

    @otel_gpu.span("upload")
    def upload():
        over.wait()
        for _ in range(1 if daemon else 3):
            work()

    with capture() as spans:
        with otel_gpu.span("request"):
            (thread := threading.Thread(target=upload, daemon=daemon)).start()
        over.set()
        thread.join()
    assert set(tree(spans)) == {("request", None), ("upload", "request"), ("work", "upload")}


def test_a_pools_thread_is_tied_to_no_request():
    with capture() as spans, ThreadPoolExecutor(1, initializer=work) as pool:
        for name in ("first", "second"):
            with otel_gpu.span(name):
                pool.submit(work).result()
    assert [parent for name, parent in tree(spans) if name == "work"] == [None] * 3


def test_worker_takes_one_job_of_a_pool_into_its_request():
    with capture() as spans, ThreadPoolExecutor(1) as pool:
        for name in ("first", "second"):
            with otel_gpu.span(name):
                list(pool.map(kept := otel_gpu.worker(abs), [1, 2]))
        pool.submit(kept, 3).result()
        assert not pool.submit(trace.get_current_span).result().get_span_context().is_valid
    assert [parent for name, parent in tree(spans) if name == "abs"] == [
        *["first"] * 2,
        *["second"] * 2,
        None,
    ]


@pytest.mark.parametrize("job", [abs, otel_gpu.span(abs)])
def test_a_workers_jobs_stay_under_a_request_that_has_ended(job):
    ended = threading.Event()
    with capture() as spans, ThreadPoolExecutor(1) as pool:
        pool.submit(ended.wait, 60)
        with otel_gpu.span("request"):
            for number in range(3):
                pool.submit(otel_gpu.worker(job), number)
        ended.set()
    assert tree(spans) == [("request", None), *[("abs", "request")] * 3]


@pytest.mark.parametrize(("decorated", "daemon"), [(False, True), (True, True), (True, False)])
def test_a_job_loop_does_not_stay_in_the_request_that_started_it(decorated, daemon):
    jobs = queue.Queue()

    def serve():
        while jobs.get():
            with otel_gpu.span("job"):
                work()
            jobs.task_done()

    def run_job():
        time.sleep(0 if daemon else 0.01)
        jobs.put(True)
        jobs.join()

    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("framework")
    with capture() as spans:
        with tracer.start_as_current_span("request") as request:
            with otel_gpu.span("handler"):
                thread = threading.Thread(target=otel_gpu.span(serve) if decorated else serve, daemon=daemon)
                thread.start()
            run_job()
            run_job()
        run_job()
        run_job()
        jobs.put(False)
        thread.join()
    traces = [span.context.trace_id for span in spans if span.name == "job"]
    assert [each == request.get_span_context().trace_id for each in traces] == [decorated] * 2 + [False] * 2
    assert traces[2] != traces[3]
    assert [span.context.trace_id for span in spans if span.name == "work"] == traces


def test_a_thread_that_starts_outside_any_span_is_left_alone():
    with capture() as spans:
        with otel_gpu.span("earlier"):
            thread = threading.Thread(target=work)
        finish(thread)
    assert by_name(spans)["work"].parent is None
