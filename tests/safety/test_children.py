from collections import Counter

import pytest

from tests.support.backends import poll
from tests.support.programs import named, one


def pids(spans, name):
    return Counter(span["resource"]["process.pid"] for span in named(spans, name))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_each_child_exports_its_own_spans_once(programs, method):
    result = programs.run(
        f"""
        import multiprocessing

        @otel_gpu.span
        def work(_=None):
            return os.getpid()

        if __name__ == "__main__":
            otel_gpu.configure(service_name="family")
            context = multiprocessing.get_context("{method}")
            otel_gpu.span("pending in the parent")(os.getpid)()
            with otel_gpu.span("open in the parent"):
                (child := context.Process(target=work)).start()
                child.join()
                with context.Pool(2) as pool:  # leaving it sends the workers SIGTERM
                    print([child.pid, *pool.map(work, range(6))])
        """
    )
    assert pids(result.spans, "work") == Counter(result.value)
    assert len(result.spans) == 9
    assert {span["resource"]["service.name"] for span in result.spans} == {"family"}
    processes = {(s["resource"]["process.pid"], s["resource"]["service.instance.id"]) for s in result.spans}
    assert len(processes) == len({pid for pid, _ in processes}) == len({id_ for _, id_ in processes})
    assert result.err == ""


@pytest.mark.gpu
def test_dataloader_workers_export_their_spans_and_leave_cuda_alone(programs):
    result = programs.run(
        """
        def cuda_calls():
            names = "cudaEventRecord cudaEventRecordWithFlags cudaEventQuery cudaEventDestroy cudaEventCreateWithFlags"
            return 0 if cudasim.has_real_gpu() else cudasim.calls(*names.split())

        class Items(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                with otel_gpu.span("item"):
                    pass
                otel_gpu.flush()
                return os.getpid(), cuda_calls() - at_fork

        def note():
            global at_fork
            at_fork = cuda_calls()

        os.register_at_fork(after_in_child=note)
        otel_gpu.configure()
        gpu.start()
        with otel_gpu.span("pending"):
            gpu.work(500)
        with otel_gpu.span("epoch"):
            loader = torch.utils.data.DataLoader(Items(), None, num_workers=2, multiprocessing_context="fork")
            print(json.dumps(list(loader)))
        """
    )
    assert pids(result.spans, "item") == Counter(pid for pid, _ in result.value)
    assert {calls for _, calls in result.value} == {0}
    assert {span["attributes"]["gpu.unmeasured"] for span in named(result.spans, "item")} == {"forked"}
    assert {span["parent_id"] for span in named(result.spans, "item")} == {
        one(result.spans, "epoch")["span_id"]
    }
    assert "gpu.elapsed_ms" in one(result.spans, "pending")["attributes"]


def test_a_child_delivers_while_its_parents_export_hangs(programs, receiver, protocol):
    receiver.answer = "hang"
    process = programs.start(
        """
        import multiprocessing
        otel_gpu.configure()
        otel_gpu.span("parent")(os.getpid)()
        input()
        child = multiprocessing.get_context("fork").Process(target=otel_gpu.span("child")(os.getpid))
        child.start()
        child.join()
        print(child.exitcode)
        input()
        """,
        **receiver.settings(protocol),
        OTEL_BSP_SCHEDULE_DELAY=0,
    )
    assert poll(lambda: receiver.requests, bool, 60)
    receiver.answer = 200
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "0\n"
    assert receiver.names == ["child"]
    receiver.released.set()
    print(file=process.stdin, flush=True)
    programs.finish(process)


def test_our_threads_import_nothing_whose_lock_a_fork_could_inherit(programs, receiver, protocol):
    result = programs.run(
        """
        import threading
        imported, main = [], threading.get_ident()

        def note(event, args):
            if event == "import" and threading.get_ident() != main:
                imported.append(args[0])

        sys.addaudithook(note)
        otel_gpu.configure()
        otel_gpu.span("work")(os.getpid)()
        otel_gpu.shutdown()
        print(json.dumps(imported))
        """,
        **receiver.settings(protocol),
        OTEL_METRICS_EXPORTER="otlp",
    )
    assert (result.value, receiver.names) == ([], ["work"])


def test_forks_in_the_middle_of_tracing_and_export_neither_hang_nor_lose_spans(programs, receiver, protocol):
    result = programs.run(
        """
        import multiprocessing, threading
        otel_gpu.configure()
        stop = threading.Event()

        def chatter():
            while not stop.wait(0.001):
                otel_gpu.span("chatter")(os.getpid)()

        (thread := threading.Thread(target=chatter)).start()
        statuses = []
        for number in range(15):
            child = multiprocessing.get_context("fork").Process(target=otel_gpu.span(f"child {number}")(os.getpid))
            child.start()
            child.join()
            statuses.append(child.exitcode)
        stop.set()
        print(statuses)
        """,
        **receiver.settings(protocol),
        OTEL_BSP_SCHEDULE_DELAY=0,
    )
    assert (result.value, result.err) == ([0] * 15, "")
    assert [name for name in receiver.names if name != "chatter"] == [
        f"child {number}" for number in range(15)
    ]
    assert len({span.span_id for span in receiver.spans}) == len(receiver.spans)


@pytest.mark.parametrize(
    "ending", ["return", "sys.exit(0)", "return threading.Timer(0.5, work('late')).start()"]
)
def test_a_child_that_a_thread_has_forked_ends_with_its_last_thread_and_delivers(programs, ending):
    result = programs.run(
        f"""
        import threading
        otel_gpu.configure()
        work = lambda name: otel_gpu.span(name)(os.getpid)

        def fork():
            if (pid := os.fork()) == 0:
                work("child")()
                {ending}
            print(os.waitpid(pid, 0)[1])

        (thread := threading.Thread(target=fork)).start()
        thread.join()
        """,
        PYTHONWARNINGS="ignore:This process",
    )
    assert (result.value, result.err) == (0, "")
    assert [span["name"] for span in result.spans] == ["child", "late"][: 1 + ("late" in ending)]


def test_a_child_that_leaves_an_inherited_block_does_not_export_it(programs):
    result = programs.run(
        """
        otel_gpu.configure()
        with otel_gpu.span("inherited") as current:
            pid = os.fork()
            current.set_attribute("child", pid)
        with otel_gpu.span("after"):
            pass
        if pid:
            os.wait()
        """,
        PYTHONWARNINGS="ignore:This process",  # Python 3.12 warns of any fork in a process with threads
    )
    assert one(result.spans, "inherited")["attributes"]["child"] in pids(result.spans, "after")
    assert len(pids(result.spans, "after")) == 2
    assert result.err == ""


def test_a_forked_child_exports_through_the_applications_provider(programs, receiver):
    result = programs.run(
        """
        import multiprocessing
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        otel_gpu.span("parent")(os.getpid)()
        (child := multiprocessing.get_context("fork").Process(target=otel_gpu.span("child")(os.getpid))).start()
        child.join()
        """,
        **receiver.settings("http/protobuf"),
    )
    assert (sorted(receiver.names), result.err) == (["child", "parent"], "")
