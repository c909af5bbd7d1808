"""What only a fresh process can show: how CUDA starts, and how it fails."""

import re

import pytest
from pytest import approx

from tests.support.gpu import MIB
from tests.support.programs import one

STATISTICS = """
    otel_gpu.configure()
    readings = []

    def read():
        readings.append([torch.cuda.memory_stats(), torch.cuda.max_memory_reserved(), torch.cuda.memory_summary()])

    gpu.start()
    for mib in (300, 0.25, 30):
        with otel_gpu.span("outer"):
            blocks = [gpu.allocate(mib) for _ in range(3)]
            del blocks[1]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                gpu.allocate(mib)
            del blocks, graph
            torch.cuda.empty_cache()
            with otel_gpu.span("inner"):
                read()
        read()
        if mib < 1:
            torch.cuda.reset_peak_memory_stats()
            read()
    print(json.dumps(readings))
"""


def gpu_attributes(span):
    return {key: value for key, value in span["attributes"].items() if key.startswith("gpu.")}


@pytest.mark.gpu
def test_every_statistic_reads_as_it_would_untraced(programs, either_path):
    untraced = programs.start(STATISTICS, OTEL_GPU_LEVEL="off")
    traced = programs.run(STATISTICS)
    assert traced.value == programs.finish(untraced).value
    assert sum("gpu.memory.peak_bytes" in span["attributes"] for span in traced.spans) == 6


@pytest.mark.gpu
def test_a_span_in_which_torch_is_imported_and_cuda_starts_has_its_peak_and_time(programs, either_path):
    script = programs.write(
        """
        import time, otel_gpu
        otel_gpu.configure()
        with otel_gpu.span("before"):
            pass
        with otel_gpu.span("load"):
            import torch
            from tests.support import gpu
            gpu.allocate(200)
            torch.cuda.reset_peak_memory_stats()
            weights = gpu.allocate(50)
            with otel_gpu.span("warm up"):
                gpu.work(0.01)
                torch.cuda.synchronize()
            gpu.work(300)
        torch.cuda.synchronize()
        print(time.time_ns())
        """,
        prelude=False,
    )
    result = programs.finish(programs.launch(script))
    assert gpu_attributes(one(result.spans, "before")) == {"gpu.unmeasured": "no_device"}
    load = one(result.spans, "load")
    memory = [load["attributes"][f"gpu.memory.{name}_bytes"] / MIB for name in ("start", "peak", "end")]
    assert memory == [0, 200, 50]
    assert "gpu.overlapped" not in load["attributes"]
    host_ms = (load["end"] - load["start"]) / 1e6
    assert host_ms + 150 < load["attributes"]["gpu.elapsed_ms"] <= (result.value - load["start"]) / 1e6


@pytest.mark.simulator
def test_no_context_is_made_on_a_device_that_the_program_does_not_use(programs):
    result = programs.run(
        """
        import threading
        otel_gpu.configure()
        with otel_gpu.span("undecided"), otel_gpu.span("named", device="cuda:2"):
            pass
        otel_gpu.flush()
        assert not torch.cuda.is_initialized() and cudasim.contexts() == []

        tensor = torch.ones(1, device="cuda:3")

        def work(name):
            with otel_gpu.span(name), otel_gpu.span("unused", device=1), otel_gpu.span("absent", device=7):
                tensor.add_(1)
                with torch.cuda.device(3):
                    gpu.work(100)
                for _ in range(450):
                    with otel_gpu.span("many"):
                        pass

        work("main")
        (thread := threading.Thread(target=work, args=["thread"])).start()
        thread.join()
        assert otel_gpu.flush(60)
        assert cudasim.contexts() == [3]
        """,
        CUDASIM_DEVICES=4,
        OTEL_METRICS_EXPORTER="console",
    )
    assert "otel_gpu.memory.allocated" in result.out
    assert [one(result.spans, name)["attributes"]["gpu.device"] for name in ("main", "thread")] == [
        "cuda:3"
    ] * 2
    unused = [s for s in result.spans if s["name"] in ("undecided", "named", "unused", "absent")]
    assert list(map(gpu_attributes, unused)) == [{"gpu.unmeasured": "no_device"}] * 6


@pytest.mark.simulator
def test_a_failed_device_shows_the_user_only_their_own_error(programs):
    result = programs.run(
        """
        otel_gpu.configure()
        gpu.start("cuda:1")
        gpu.start("cuda:0")
        try:
            with otel_gpu.span("failing"):
                with otel_gpu.span("pending"):
                    gpu.work(60_000)
                cudasim.fail(0)
                with otel_gpu.span("after"):
                    pass
                torch.cuda.synchronize()
        except RuntimeError as error:
            assert error.__context__ is None
            print(json.dumps(str(error)))
        with torch.cuda.device(1), otel_gpu.span("healthy"):
            gpu.work(10)
        """
    )
    assert "illegal memory access" in result.value
    assert result.err == ""
    for name in ("failing", "pending", "after"):
        assert one(result.spans, name)["attributes"]["gpu.unmeasured"] == "device_error"
    assert one(result.spans, "failing")["status"] == "ERROR"
    assert one(result.spans, "healthy")["attributes"]["gpu.elapsed_ms"] >= 10


@pytest.mark.simulator
def test_an_unsampled_span_does_no_cuda_work_unless_the_log_line_needs_it(programs):
    result = programs.run(
        """
        from otel_gpu._cuda.devices import devices
        from otel_gpu._config import state
        otel_gpu.configure()
        gpu.start()
        records = []
        for wanted in ("false", "true"):
            os.environ["OTEL_GPU_LOG_SPANS"] = wanted
            state.read_settings()
            with otel_gpu.span("unsampled"):
                gpu.allocate(64)
            records.append([cudasim.calls("cudaEventRecord", "cudaEventRecordWithFlags"), len(devices)])
        print(records)
        """,
        OTEL_TRACES_SAMPLER="always_off",
        OTEL_GPU_TIMELINE="off",
        RANK=2,
    )
    assert result.value == [[0, 0], [2, 1]]
    assert result.spans == []
    line = r"unsampled rank=2 host=[\d.]+ms gpu=[\d.]+ms peak=64\.0MiB trace_id=[0-9a-f]{32}\n"
    assert re.fullmatch(line, result.err)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["ours", "the application's"])
def test_spans_that_wait_on_the_gpu_are_delivered_at_exit(programs, provider):
    theirs = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from otel_gpu._export.files import FileSender
        from otel_gpu._export.senders import Batch
        class FileExporter(FileSender):
            def export(self, spans):
                self.send(Batch([(span, span.resource) for span in spans]), 10)
        with otel_gpu.span("before any provider"):
            pass
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(FileExporter(os.environ["OTEL_GPU_TRACE_DIR"])))
        trace.set_tracer_provider(provider)
    """
    result = programs.run(
        ("\n        otel_gpu.configure()" if provider == "ours" else theirs)
        + """
        gpu.start()
        gpu.work(200)
        with otel_gpu.span("last"):
            gpu.work(500)
        """
    )
    assert one(result.spans, "last")["attributes"]["gpu.elapsed_ms"] == approx(500, rel=0.05)


@pytest.mark.simulator
def test_flush_and_exit_give_up_on_work_that_never_ends(programs):
    result = programs.run(
        """
        otel_gpu.configure()
        gpu.start()
        with otel_gpu.span("hung"):
            gpu.work(3_600_000)
        assert not otel_gpu.flush(0.2)
        """,
        OTEL_GPU_EXIT_TIMEOUT=2,
    )
    assert one(result.spans, "hung")["attributes"]["gpu.unmeasured"] == "timeout"


@pytest.mark.gpu
def test_without_torchs_private_names_memory_is_passive(programs):
    result = programs.run(
        """
        del torch._C._cuda_resetPeakMemoryStats
        otel_gpu.configure()
        gpu.start()
        for name, mib in (("high", 100), ("low", 20)):
            with otel_gpu.span(name):
                gpu.allocate(mib)
        """
    )
    peaks = [one(result.spans, name)["attributes"].get("gpu.memory.peak_bytes") for name in ("high", "low")]
    assert peaks == [100 * MIB, None]


def test_without_a_gpu_spans_flow_and_say_why_they_have_no_time(programs):
    result = programs.run(
        """
        import torch
        otel_gpu.configure()
        with otel_gpu.span("cpu"), otel_gpu.span("asked for", device="cuda"):
            torch.ones(3).sum()
        """
    )
    assert list(map(gpu_attributes, result.spans)) == [{"gpu.unmeasured": "no_device"}] * 2
    assert result.err == ""
