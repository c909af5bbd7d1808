"""Two agents, the sampling gateway and Jaeger: which spans are kept."""

import contextlib
import random
import signal

import pytest

from otel_gpu._model import names
from tests.backends.sender import request, send, span
from tests.support.backends import CONFIG, Collector

NOTABLE = {
    "error": {"name": "forward", "error": True},
    "stall": {"name": "otel_gpu.stall"},
    "stopped": {"name": "otel_gpu.stopped"},
    "unfinished": {"name": "forward", "attributes": {names.UNFINISHED: True}},
    "timed out": {"name": "gradient_wait", "attributes": {names.GPU_UNMEASURED: "timeout"}},
    "slow": {"name": "forward", "attributes": {"gpu.elapsed_ms": 500.5}},
    "nonfinite": {"name": "step", "attributes": {"training.nonfinite": True}},
    "recompile": {"name": names.COMPILE_SPAN, "attributes": {names.COMPILE_REASON: "size mismatch"}},
    "hardware error": {"name": names.HARDWARE_ERROR_SPAN},
    "heartbeat": {"name": names.PROCESS_HEARTBEAT_SPAN, "attributes": {names.ROLE: names.PROCESS_ROLE}},
    "all at once": {
        "name": "otel_gpu.stall",
        "error": True,
        "attributes": {"gpu.elapsed_ms": 9000.0, "training.nonfinite": True},
    },
}
ORDINARY = {
    "no attributes": {"name": "forward"},
    "at the threshold": {"name": "forward", "attributes": {"gpu.elapsed_ms": 500.0}},
    "time as text": {"name": "forward", "attributes": {"gpu.elapsed_ms": "NaN"}},
    "first compile": {"name": names.COMPILE_SPAN, "attributes": {names.COMPILE_FUNCTION: "forward"}},
    "not measured": {"name": "forward", "attributes": {names.GPU_UNMEASURED: "no_device"}},
    "finite": {"name": "step", "attributes": {"training.nonfinite": False}},
}


def gateway_to(jaeger, folder, **settings):
    settings = {"GATEWAY_DECISION_WAIT": "2s", "GATEWAY_SLOW_MS": "500"} | settings
    return Collector(folder, jaeger.otlp_address, CONFIG / "gateway.yaml", **settings)


def wait_for_verdicts(collector, jaeger):
    """Returns once what was sent through this Collector is judged, by following a trace that is kept."""
    root = span("marker")
    service = f"marker-{root.span_id.hex()}"
    send(collector, request(service, [root, span("marker", parent=root, error=True)]))
    jaeger.spans(service, 2)


def ids(spans):
    return sorted(one.span_id.hex() for one in spans)


@pytest.fixture(scope="module")
def outcomes(stack, tmp_path_factory):
    """For each kind of span, on time and late: the two-host trace as sent, and the ids in Jaeger."""
    folder = tmp_path_factory.mktemp("gateway")
    traces = {}
    for timing in ("on time", "late"):
        for kind, arguments in (NOTABLE | ORDINARY).items():
            root = span("step")
            traces[kind, timing] = root, span("step", parent=root), span(parent=root, **arguments)
    root = span("step")
    traces["after an error", "late"] = root, span("step", parent=root, error=True), span("save", parent=root)

    def last_spans(timing):
        return [last for (_, when), (_, _, last) in traces.items() if when == timing]

    with contextlib.ExitStack() as running:
        gateway = running.enter_context(gateway_to(stack.jaeger, folder, GATEWAY_KEEP_PERCENT="0"))
        first, second = (running.enter_context(Collector(folder / n, gateway.otlp_address)) for n in "ab")
        send(first, request("gateway", [root for root, _, _ in traces.values()]))
        send(second, request("gateway", [child for _, child, _ in traces.values()] + last_spans("on time")))
        wait_for_verdicts(second, stack.jaeger)
        send(second, request("gateway", last_spans("late")))
        wait_for_verdicts(second, stack.jaeger)
    return {
        key: (sent, sorted(one["span_id"] for one in stack.jaeger.trace(sent[0].trace_id.hex(), raw=True)))
        for key, sent in traces.items()
    }


@pytest.mark.parametrize("kind", NOTABLE)
def test_a_notable_span_keeps_its_whole_trace_once(outcomes, kind):
    sent, kept = outcomes[kind, "on time"]
    assert kept == ids(sent)


@pytest.mark.parametrize("kind", NOTABLE)
def test_a_notable_span_is_kept_after_its_trace_was_dropped(outcomes, kind):
    sent, kept = outcomes[kind, "late"]
    assert kept == ids(sent[-1:])


@pytest.mark.parametrize("timing", ["on time", "late"])
@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_trace_is_dropped(outcomes, kind, timing):
    _, kept = outcomes[kind, timing]
    assert kept == []


def test_a_late_ordinary_span_joins_its_kept_trace(outcomes):
    sent, kept = outcomes["after an error", "late"]
    assert kept == ids(sent)


def test_a_share_of_ordinary_traces_is_kept_whole_and_their_late_errors_once(stack, tmp_path):
    seeded = random.Random(0)
    roots = [span("step", trace_id=seeded.randbytes(16).hex()) for _ in range(1000)]
    children = [span("forward", parent=root) for root in roots]
    errors = [span("save", parent=root, error=True) for root in roots]
    with gateway_to(stack.jaeger, tmp_path, GATEWAY_KEEP_PERCENT="25", GATEWAY_DECISION_WAIT="1s") as gateway:
        send(gateway, request("share", roots + children))
        wait_for_verdicts(gateway, stack.jaeger)
        send(gateway, request("share", errors))
        wait_for_verdicts(gateway, stack.jaeger)
    found = stack.spans("share", len(errors), raw=True)
    kept = {one["trace_id"] for one in found if one["name"] != "save"}
    assert 200 < len(kept) < 300
    whole = [one for one in roots + children if one.trace_id.hex() in kept]
    assert sorted(one["span_id"] for one in found) == ids(whole + errors)


@pytest.mark.parametrize(
    ("signum", "survivors"), [(signal.SIGTERM, ["step", "failed"]), (signal.SIGKILL, ["failed"])]
)
def test_what_outlives_a_gateway_that_ends_before_its_verdict(stack, tmp_path, signum, survivors):
    service = f"gateway-{signum.name}"
    root = span("step")
    with gateway_to(stack.jaeger, tmp_path, GATEWAY_DECISION_WAIT="10m") as gateway:
        send(gateway, request(service, [root, span("failed", parent=root, error=True)]))
        stack.spans(service, 1, raw=True)
        gateway.stop(signum)
        gateway.start()
        assert [one["name"] for one in stack.spans(service, len(survivors), raw=True)] == survivors
