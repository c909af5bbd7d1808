"""The metrics that the alerts rest on, read from an application's meter provider."""

import pytest
from pytest import approx

METERS = """
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    reader = InMemoryMetricReader()
    metrics.set_meter_provider(MeterProvider([reader]))
    otel_gpu.configure()
    WAIT = {"distributed.operation": "all_reduce"}

    def read(name, label=None):
        otel_gpu.flush(60)
        scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
        found = [m for scope in scopes for m in scope.metrics if m.name == "otel_gpu." + name]
        return {p.attributes.get(label): p.value for m in found for p in m.data.data_points}
"""


def test_steps_and_inactivity_are_those_of_a_process_that_trains(programs):
    result = programs.run(
        METERS
        + """
    said = {}
    otel_gpu.span("request")(os.getpid)()
    said["serving"] = read("training.inactive")
    with otel_gpu.step():
        time.sleep(0.3)
        said["first step"] = read("training.inactive", "training.run_id")
    with otel_gpu.step(name="eval"):
        pass
    began = time.monotonic()
    try:
        with otel_gpu.step():
            raise ValueError
    except ValueError:
        pass
    said["just after"] = read("training.inactive").popitem()[1], time.monotonic() - began
    said["steps"], said["time"] = read("training.steps", "span.name"), read("training.time")
    if os.fork() == 0:
        otel_gpu.span("sample")(os.getpid)()
        os._exit(len(read("training.inactive")))
    said["forked"] = os.wait()[1]
    print(json.dumps(said))
        """
    )
    said = result.value
    assert said["serving"] == {}
    (run_id,) = {span["attributes"]["training.run_id"] for span in result.spans if span["name"] == "step"}
    assert said["first step"][run_id] >= 0.3
    assert 0 <= said["just after"][0] <= said["just after"][1]
    assert said["steps"] == {"step": 1, "eval": 1}
    assert said["time"] == {}  # no collective was traced, so the waiting is unknown
    assert said["forked"] == 0


@pytest.mark.simulator
def test_waiting_is_the_gpu_time_that_held_the_step_up_and_the_peak_is_exact(programs):
    result = programs.run(
        METERS
        + """
    gpu.start()
    side = torch.cuda.Stream()
    with otel_gpu.span("warm-up"), torch.cuda.stream(side):
        gpu.allocate(700)
    otel_gpu.flush(60)
    gpu.work(1500)  # the host runs ahead
    for number in range(3):
        with otel_gpu.step():
            gpu.work(100)
            with otel_gpu.span("started", attributes=WAIT | {"distributed.async": True}):
                gpu.work(50)
            with otel_gpu.span("overlapped", attributes=WAIT, stream=side), torch.cuda.stream(side):
                gpu.work(70)
            with otel_gpu.span("gradient_wait", attributes=WAIT):
                gpu.work(10)
                with otel_gpu.span("inside", attributes=WAIT):
                    gpu.work(20)
            with otel_gpu.span("blocking", attributes=WAIT):
                gpu.work(40)
                gpu.allocate(300)
    limit = torch.cuda.get_device_properties(0).total_memory
    print(json.dumps([read("training.time", "state"), read("memory.peak", "gpu.device"), read("memory.limit"), limit]))
        """,
        OTEL_TRACES_SAMPLER="always_off",
    )
    time, peak, limits, limit = result.value
    # The first step has no predecessor to count from.
    assert time == {"waiting": approx(2 * 0.07, abs=0.005), "working": approx(2 * 0.15, abs=0.005)}
    assert peak == {"cuda:0": 700 * 2**20}
    assert list(limits.values()) == [limit]


@pytest.mark.gpu
def test_a_graphs_pool_is_shown_and_a_step_that_timed_out_is_no_progress(programs):
    result = programs.run(
        METERS
        + """
    gpu.start()
    with otel_gpu.step():
        pass
    otel_gpu.flush(60)
    before = read("memory.pooled")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gpu.allocate(64)
    with otel_gpu.step():
        gpu.work(8000)
    print(json.dumps([before, *(list(read(name).values()) for name in ("memory.pooled", "training.steps"))]))
    os._exit(0)
        """,
        OTEL_GPU_DEVICE_TIMEOUT=2,
    )
    before, (pooled,), steps = result.value
    assert (before, pooled // 2**25, steps) == ({}, 2, [1])
