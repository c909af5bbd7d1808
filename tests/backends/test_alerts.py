"""collector/alerts.yaml under `promtool test`: which alerts ever fire in 40 minutes of each story."""

import itertools
import subprocess

import pytest
import yaml

from tests.support.backends import CONFIG
from tests.support.needs import program

MINUTES = 40
EXPIRY = 5  # the minutes for which the Collector serves an ended process's last values
GIB = 2**30
LABELS = "alertname, training_run_id, distributed_rank, reason, error_type"


def process(rank, *, run="a", ends=MINUTES, **series):
    """One process's series, each a function of the minute, or a constant. None means that it is absent."""
    known = {
        "heartbeat": "otel_gpu_heartbeat_seconds{",
        "running": "otel_gpu_process_running{",
        "inactive": f'otel_gpu_training_inactive_seconds{{training_run_id="{run}",',
        "waited": f'otel_gpu_training_time_seconds_total{{training_run_id="{run}",state="waiting",',
        "worked": f'otel_gpu_training_time_seconds_total{{training_run_id="{run}",state="working",',
        "usage": 'hw_gpu_memory_usage_bytes{gpu_device="cuda:0",hw_id="GPU-1",',
    }
    for name in ("peak", "reserved", "pooled", "limit"):
        known[name] = f'otel_gpu_memory_{name}_bytes{{gpu_device="cuda:0",'
    for reason in ("power_cap", "hw_thermal"):
        known[reason] = f'otel_gpu_throttled{{gpu_device="cuda:0",hw_id="GPU-1",reason="{reason}",'
    for error in ("corrected_ecc", "uncorrected_ecc", "xid_79", "xid_31"):
        known[error] = f'hw_errors_total{{gpu_device="cuda:0",hw_type="gpu",error_type="{error}",'
    for reason in ("backlog", "queue_full"):
        known[reason] = f'otel_gpu_spans_dropped_total{{reason="{reason}",'

    made = []
    for name, value in ({"heartbeat": lambda minute: 60 * minute} | series).items():
        points = [value(min(m, ends)) if callable(value) else value for m in range(ends + EXPIRY + 1)]
        made.append(
            {
                "series": f'{known[name]}job="train",instance="{run}{rank}",distributed_rank="{rank}"}}',
                "values": " ".join("_" if point is None else str(point) for point in points) + " stale",
            }
        )
    return made


def waits(share):
    """The series of a rank that waits for this share of each minute."""
    shares = (share(minute) if callable(share) else share for minute in range(MINUTES))
    waited = [0, *itertools.accumulate(60 * one for one in shares)]
    return {
        "waited": waited.__getitem__,
        "worked": lambda minute: 60 * minute - waited[minute],
        "inactive": 1,
    }


def job(*shares, **options):
    return [one for rank, share in enumerate(shares) for one in process(rank, **waits(share), **options)]


def stuck_from(start):
    return lambda minute: 1 + 60 * max(0, minute - start)


def once_at(start, before=0):
    return lambda minute: 1 if minute >= start else before


def memory(peak, reserved, usage=None, pooled=None):
    gib = {"peak": peak, "reserved": reserved, "usage": usage, "pooled": pooled, "limit": 80}
    return {name: size * GIB for name, size in gib.items() if size is not None}


def replica(name, ms=40, calls=600, failed=0, span="request"):
    """A process of a service. Each argument is a figure of one minute, or a function of the minute."""
    ms, calls, failed = (one if callable(one) else lambda minute, one=one: one for one in (ms, calls, failed))
    amounts = {
        "count{": calls,
        'count{error_type="ValueError",': failed,
        "sum{": lambda m: calls(m) * ms(m) / 1e3,
    }
    for limit in ("0.025", "0.05", "0.1", "0.25", "0.5", "5", "+Inf"):
        amounts[f'bucket{{le="{limit}",'] = lambda m, limit=limit: calls(m) * (ms(m) <= 1e3 * float(limit))
    return [
        {
            "series": f'otel_gpu_span_duration_seconds_{kind}job="api",instance="{name}",span_name="{span}"}}',
            "values": " ".join(map(str, itertools.accumulate(map(amount, range(MINUTES)), initial=0))),
        }
        for kind, amount in amounts.items()
    ]


def behind(rank):
    return f'alertname="RankFallsBehind", training_run_id="a", distributed_rank="{rank}"'


STALLED = 'alertname="JobStalled", training_run_id="a"'
VANISHED = 'alertname="ProcessVanished", distributed_rank="1"'
NEAR_LIMIT = 'alertname="GpuMemoryNearLimit", distributed_rank="0"'
THROTTLED = 'alertname="GpuThrottled", distributed_rank="0", reason="hw_thermal"'
ERROR = 'alertname="GpuHardwareError", distributed_rank="0", error_type="{}"'.format
LOST = 'alertname="SpansLost", reason="{}"'.format

STORIES = {
    "a healthy job": (job(0.05, 0.08, 0.04, 0.06), []),
    "a job that ends": (job(0.05, 0.08, ends=10), []),
    "a process that lives on": (process(0, running=1), []),
    "a process that records its end": (process(0, running=lambda minute: int(minute < 10), ends=10), []),
    "a process that is killed": (process(0, running=1) + process(1, running=1, ends=10), [VANISHED]),
    "a process that is killed in its first minute": (process(1, running=1, ends=0), [VANISHED]),
    "a job that ends after a long save": (process(0, inactive=stuck_from(5), ends=9), []),
    "a job whose last export precedes NCCL's timeout by minutes": (
        process(0, inactive=stuck_from(5), ends=12),
        [STALLED],
    ),
    "a stuck job": (process(0, inactive=stuck_from(5)) + process(1, inactive=stuck_from(5)), [STALLED]),
    "a job whose other rank died": (
        process(0, inactive=stuck_from(5)) + process(1, inactive=1, ends=5),
        [STALLED],
    ),
    "a stuck job beside a healthy one": (process(0, inactive=stuck_from(5)) + job(0, 0, run="b"), [STALLED]),
    "one rank evaluates": (process(0, inactive=1) + process(1, inactive=stuck_from(5)), []),
    "a late rank": (job(0.3, 0.3, 0.02, 0.3), [behind(2)]),
    "a late rank of two": (job(0.3, 0), [behind(1)]),
    "two late ranks of four": (job(0.02, 0.02, 0.4, 0.4), [behind(0), behind(1)]),
    "a slow network": (job(0.6, 0.62, 0.58, 0.6), []),
    "a rank with little to do": (job(0.05, 0.05, 0.05, 0.7), []),
    "one long checkpoint": (job(0.02, *[lambda minute: 1 if 10 <= minute < 13 else 0.02] * 2), []),
    "two launches that wait differently": (job(0.02, 0.02) + job(0.5, 0.5, run="b"), []),
    "a late rank in a short job": (job(0.3, 0.3, 0.02, ends=7), []),
    "a rank that sheds its waits": (
        job(0.3, 0.3) + process(2, **waits(0.02), backlog=lambda minute: 1000 * minute),
        [LOST("backlog")],
    ),
    "a full cache": (process(0, **memory(peak=50, reserved=78, usage=79)), []),
    "a CUDA graph's pool": (process(0, **memory(peak=40, pooled=37, reserved=78, usage=79)), [NEAR_LIMIT]),
    "a small pool and a full cache": (process(0, **memory(peak=40, pooled=5, reserved=78, usage=79)), []),
    "a pool that tensors fill": (process(0, **memory(peak=50, pooled=40, reserved=52, usage=53)), []),
    "a program's own fault": (process(0, xid_31=once_at(20, None)), []),
    "a high peak": (process(0, **memory(peak=76, reserved=78, usage=79)), [NEAR_LIMIT]),
    "a high peak with no NVML": (process(0, **memory(peak=77, reserved=78)), [NEAR_LIMIT]),
    "a neighbour on the card": (process(0, **memory(peak=38, reserved=39, usage=79)), [NEAR_LIMIT]),
    "a high peak in a job that ends": (process(0, **memory(peak=77, reserved=78), ends=2), []),
    "a busy card at its power cap": (process(0, power_cap=1, hw_thermal=0), []),
    "a hot card": (process(0, power_cap=1, hw_thermal=once_at(5)), [THROTTLED]),
    "a hot moment": (process(0, hw_thermal=lambda minute: int(minute == 5)), []),
    "a hot moment as the job ends": (process(0, hw_thermal=once_at(10), ends=10), []),
    "corrected errors": (process(0, corrected_ecc=lambda minute: minute, uncorrected_ecc=0), []),
    "an uncorrected error": (process(0, uncorrected_ecc=once_at(20)), [ERROR("uncorrected_ecc")]),
    "an Xid that ends the job": (process(0, xid_79=once_at(20, None), ends=20), [ERROR("xid_79")]),
    "a healthy service": (replica("a", failed=3) + replica("b", 45) + replica("a", 10, span="queue"), []),
    "requests that fail": (
        replica("a", failed=lambda minute: 200 * (minute > 20)),
        ['alertname="RequestsFail"'],
    ),
    "one failure in a quiet service": (replica("a", calls=1, failed=lambda minute: int(minute == 20)), []),
    "a long queue": (replica("a", 3000, span="queue"), ['alertname="RequestsQueue"']),
    "a slower service": (replica("a", lambda minute: 40 + 300 * (minute > 22)), ['alertname="LatencyRose"']),
    "a slow minute": (replica("a", lambda minute: 40 + 300 * (minute == 22)), []),
    "a slow replica": (replica("a") + replica("b", 200), ['alertname="ReplicaSlow"']),
    "a blocked loop": (replica("a", 400, 20, span="otel_gpu.blocked_loop"), ['alertname="EventLoopBlocked"']),
    "a loop that is blocked at the start": (
        replica("a", 30_000, lambda minute: int(minute == 1), span="otel_gpu.blocked_loop"),
        [],
    ),
    "no lost spans": (process(0, queue_full=0), []),
    "lost spans": (process(0, queue_full=once_at(20), backlog=0), [LOST("queue_full")]),
    "spans lost before the first export": (process(0, queue_full=7, ends=0), [LOST("queue_full")]),
}


def promtool(folder, series, **checks):
    test = {"interval": "1m", "input_series": series, **checks}
    file = folder / "test.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(CONFIG / "alerts.yaml")], "tests": [test]}))
    done = subprocess.run([program("promtool"), "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def fired(within, alerts):
    return {
        "expr": f'group by ({LABELS}) (max_over_time(ALERTS{{alertstate="firing"}}[{within}m]))',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": f"{{{labels}}}", "value": 1} for labels in alerts],
    }


@pytest.mark.parametrize("story", STORIES)
def test_exactly_these_alerts_fire(tmp_path, story):
    series, alerts = STORIES[story]
    promtool(tmp_path, series, promql_expr_test=[fired(MINUTES + 1, alerts)])


def test_alerts_end_with_their_cause(tmp_path):
    series = process(0, ends=20, inactive=stuck_from(0), hw_thermal=1, **memory(peak=77, reserved=78))
    series += process(0, run="b", xid_79=once_at(5, None), queue_full=once_at(5))
    alerts = [STALLED, THROTTLED, NEAR_LIMIT, ERROR("xid_79"), LOST("queue_full")]
    promtool(tmp_path, series, promql_expr_test=[fired(MINUTES + 1, alerts), fired(16, [])])


def test_a_process_that_speaks_again_has_not_vanished(tmp_path):
    series = process(1, running=1, heartbeat=lambda minute: 60 * (10 if 10 < minute < 15 else minute))
    promtool(tmp_path, series, promql_expr_test=[fired(MINUTES + 1, [VANISHED]), fired(24, [])])


def test_an_alert_says_who_how_much_and_where(tmp_path):
    hosts = [
        {"series": f'target_info{{job="train",instance="a{n}",host_name="node-{n}"}}', "values": "1x40"}
        for n in range(3)
    ]
    labels = {"job": "train", "instance": "a1", "training_run_id": "a", "distributed_rank": "1"}
    annotations = {
        "summary": "Rank 1 of train holds the others up: the median rank spends 25% more of its time waiting.",
        "description": "otel-gpu report says in which span it loses the time.",
        "host": "node-1",
    }
    alert = {"exp_labels": labels | {"severity": "warning"}, "exp_annotations": annotations}
    check = {"alertname": "RankFallsBehind", "eval_time": "20m", "exp_alerts": [alert]}
    promtool(tmp_path, job(0.3, 0.05, 0.3) + hosts, alert_rule_test=[check])
