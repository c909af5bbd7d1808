"""The dashboard's queries and the alerts, on a real job's metrics in the real Collector and Prometheus."""

import itertools
import json
import math
import re
import string
from pathlib import Path

import pytest

from tests.support.backends import CONFIG, free_address, poll
from tests.support.programs import Programs

DASHBOARD = json.loads((CONFIG / "grafana" / "dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
TARGETS = {f"{panel['title']}: {t['refId']}": t for panel in PANELS for t in panel["targets"]}
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
ALL = {name: variable["allValue"] for name, variable in VARIABLES.items() if variable["type"] == "query"}
PATIENCE = 180
#: The panels that only a service fills.
OF_SERVICE = ("Failed calls", "Requests that wait", "Event loop blocked")
SERVICE = """
import asyncio, time, otel_gpu

@otel_gpu.span("request", device="cpu")
async def request(fails):
    with otel_gpu.span("queue", device="cpu"):
        await asyncio.sleep(0.05)
    if fails:
        time.sleep(0.5)
        raise ValueError

async def main():
    while True:
        await asyncio.gather(request(True), request(False), return_exceptions=True)
        await asyncio.sleep(0.2)

otel_gpu.configure()
asyncio.run(main())
"""


def filled(query, **chosen):
    return string.Template(query).substitute(ALL | {"__rate_interval": "5m"} | chosen)


def answer(server, query, count=1, timeout=PATIENCE):
    """The series with a finite value, once there are that many."""

    def read():
        return [(labels, value) for labels, value in server.query(query, timeout=0) if math.isfinite(value)]

    return poll(read, lambda rows: len(rows) >= count, timeout)


@pytest.fixture(scope="module")
def server(monitored, tmp_path_factory):
    """Prometheus, while the ranks of troubled_job.py are alive, but stuck after some steps."""
    collector, server = monitored
    programs = Programs(tmp_path_factory.mktemp("job"), with_gpu=True)
    settings = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_endpoint,
        "OTEL_METRICS_EXPORTER": "otlp",
        "OTEL_METRIC_EXPORT_INTERVAL": 500,
        "OTEL_GPU_TRACE_DIR": None,
    }
    job = settings | {"OTEL_SERVICE_NAME": "train", "OTEL_BSP_SCHEDULE_DELAY": 500, "HF_HUB_OFFLINE": 1}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_address().split(":")[1], "WORLD_SIZE": 2}
    job |= {"OTEL_GPU_RANKS": 1}  # rank 0 exports no span of its waits, and they must count all the same
    script = Path(__file__).with_name("troubled_job.py")
    ranks = [programs.launch("-m", "otel_gpu", "run", script, **job, RANK=rank) for rank in range(2)]

    service = programs.launch("-c", SERVICE, **settings, OTEL_SERVICE_NAME="api")

    def wait_for(query, count):
        def reached():
            return len(server.query(query, timeout=0)) >= count

        poll(lambda: reached() or any(rank.poll() is not None for rank in ranks), bool, PATIENCE)
        assert reached(), query

    try:
        programs.run(
            "otel_gpu.configure()\nfor _ in range(1000): otel_gpu.span('work')(os.getpid)()",
            **settings,
            OTEL_SERVICE_NAME="lossy",
            OTEL_BSP_MAX_QUEUE_SIZE=1,
        )
        wait_for('otel_gpu_throttled{job="train"} == 1', 2)
        (programs.home / "xid").touch()
        wait_for('hw_errors_total{job="train"} > 0', 1)
        wait_for('increase(gen_ai_server_time_to_first_token_seconds_count{job="train"}[5m]) > 2', 2)
        (programs.home / "pause").touch()
        yield server
    finally:
        (programs.home / "pause").touch()
        for process in (*ranks, service):
            process.terminate()
        for process in (*ranks, service):
            print(programs.finish(process, status=None).err)


def test_panels_have_ids_and_places_of_their_own():
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    cells = [
        cell
        for at in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for cell in itertools.product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert len(set(cells)) == len(cells)
    assert max(x for x, _ in cells) == 23


@pytest.mark.simulator
@pytest.mark.parametrize("name", TARGETS)
def test_a_panel_has_data_with_the_labels_of_its_legend(server, name):
    job = "api" if name.startswith(OF_SERVICE) else "train"
    rows = answer(server, filled(TARGETS[name]["expr"], job=job), timeout=30)
    assert rows
    for labels, _ in rows:
        assert set(re.findall(r"{{(\w+)}}", TARGETS[name]["legendFormat"])) <= labels.keys()


@pytest.mark.simulator
def test_the_choices_come_from_the_data_and_narrow_the_panels(server):
    def choices(name):
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", VARIABLES[name]["query"]).groups()
        return {labels[label] for labels, _ in server.query(filled(series, job="train"))}

    assert choices("job") == {"train", "lossy", "api"}
    assert choices("rank") == {"0", "1"}
    assert choices("span") >= {"step", "backward", "generate"}
    query = filled(TARGETS["Mean GPU time by rank: A"]["expr"], rank="1", span="backward")
    assert [labels for labels, _ in answer(server, query)] == [
        {"job": "train", "span_name": "backward", "distributed_rank": "1"}
    ]


@pytest.mark.simulator
def test_all_includes_a_program_with_no_rank(server):
    lost = answer(server, filled(TARGETS["Spans lost: A"]["expr"]))
    assert [labels for labels, count in lost if count] == [{"job": "lossy", "reason": "queue_full"}]


@pytest.mark.simulator
@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if target.get("exemplar")])
def test_a_panels_exemplars_open_in_jaeger(server, stack, name):
    exemplar = server.exemplars(filled(TARGETS[name]["expr"], job="train"))[0]

    def spans():
        return {span["span_id"] for span in stack.jaeger.trace(exemplar["trace_id"])}

    assert exemplar["span_id"] in poll(spans, lambda found: exemplar["span_id"] in found, timeout=60)
    assert stack.ui_trace(exemplar["trace_id"])["spans"]


@pytest.mark.simulator
def test_the_late_rank_waits_least(server):
    rows = answer(server, filled(TARGETS["Waiting for other ranks: A"]["expr"]), count=2)
    share = {labels["distributed_rank"]: value for labels, value in rows}
    assert 0 <= share["1"] < share["0"] <= 1


@pytest.mark.simulator
def test_each_trouble_raises_its_alert_and_no_other(server):
    """Most are still pending: tests/backends/test_alerts.py covers what takes minutes."""
    expected = {
        ("RankFallsBehind", "train", "1", None),
        ("GpuMemoryNearLimit", "train", "0", None),
        ("GpuThrottled", "train", "0", "hw_thermal"),
        ("GpuHardwareError", "train", "0", "xid_79"),
        ("SpansLost", "lossy", None, "queue_full"),
        ("RequestsFail", "api", None, None),
        ("EventLoopBlocked", "api", None, None),
    }

    def alerts():
        return [alert for rule in server.rules() for alert in rule.get("alerts", [])]

    def raised():
        return {
            (at["alertname"], at["job"], at.get("distributed_rank"), at.get("reason") or at.get("error_type"))
            for at in (alert["labels"] for alert in alerts())
        }

    assert poll(raised, expected.__eq__, timeout=30) == expected
    assert {rule["health"] for rule in server.rules()} == {"ok"}
    hosts = {labels["host_name"] for labels, _ in server.query('target_info{job="train"}')}
    for alert in alerts():
        assert alert["labels"]["job"] in alert["annotations"]["summary"]
        assert alert["annotations"].get("host") in (hosts if "instance" in alert["labels"] else [None])


@pytest.mark.simulator
def test_the_stall_rule_finds_the_job_once_its_limit_is_short(server):
    (query,) = (rule["query"] for rule in server.rules() if rule["name"] == "JobStalled")
    ((labels, _),) = answer(server, query.replace("> 300", "> 1"), timeout=60)
    assert labels.keys() == {"job", "training_run_id"}
    assert labels["job"] == "train"
