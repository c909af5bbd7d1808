"""Flight Recorder dumps in the shapes that torch writes, as sources of the report."""

import json
import os
import pickle

import pytest

from tests.analysis.samples import EPOCH_NS, cli, ended, report, request, span, write

TIMEOUT_S = 600


def call(name, number, done=False, group="0", size=4, **fields):
    """`number` counts the group's collectives, or its sends and receives."""
    pairwise = name.startswith(("send", "recv"))
    return {
        "profiling_name": name,
        "process_group": (group, ""),
        "pg_id": int(group),
        "collective_seq_id": 0 if pairwise else number,
        "p2p_seq_id": number if pairwise else 0,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "timeout_ms": TIMEOUT_S * 1000,
        **fields,
    }


def reduces(done, issued, first=1, **fields):
    return [call("all_reduce", n, n <= done, **fields) for n in range(first, issued + 1)]


def dump(folder, ranks, *, groups=(), backend="nccl", age_s=TIMEOUT_S + 1, **options):
    """`ranks` has each rank's calls. They were made `age_s` before the files were written."""
    at = EPOCH_NS + options.get("at_s", 0) * 10**9
    groups = {"0": range(options.get("size", len(ranks))), **dict(groups)}
    for rank, calls in ranks.items():
        entries = [
            one
            | {"record_id": n, "time_created_ns": at, "profiling_name": f"{backend}:{one['profiling_name']}"}
            for n, one in enumerate(calls, options.get("overwritten", 0))
        ]
        completed, enqueued = options.get("status", {}).get(rank, (-1, -1))
        whole = {
            "pg_config": {name: {"ranks": str([*each])} for name, each in groups.items() if rank in each},
            "pg_status": {
                "0": {"last_completed_collective": completed, "last_enqueued_collective": enqueued}
            },
            "entries": entries,
        }
        path = folder / f"rank_{rank}{options.get('suffix', '')}"
        path.write_bytes(json.dumps(whole).encode() if path.suffix else pickle.dumps(whole, 2 + rank % 4))
        os.utime(path, ns=(at + age_s * 10**9,) * 2)
    return folder


def verdicts(folder):
    return [(one["kind"], one.get("ranks")) for one in report(folder)["findings"]]


STUCK = {0: reduces(4, 6), 1: reduces(4, 4), 2: reduces(4, 6), 3: reduces(4, 5)}


@pytest.mark.parametrize("suffix", ["", ".json"])
@pytest.mark.parametrize("age_s", [TIMEOUT_S + 1, 10**7], ids=["as written", "copied"])
def test_the_rank_that_never_came_is_named_with_no_made_up_time(tmp_path, suffix, age_s):
    (tmp_path / "train.log").write_text("loss 0.5\n")
    out = cli("report", dump(tmp_path, STUCK, suffix=suffix, age_s=age_s)).out
    assert out.startswith(
        "4 Flight Recorder dumps\n\n1. hang: Rank 1 never entered all_reduce 5 of group 0, where ranks 0, 2 and 3 "
        "have waited. It is in no call that a dump shows.\n"
    )
    assert "Open:" not in out


def test_two_failed_gpus_are_named_although_their_hosts_ran_ahead(tmp_path):
    def pending(first, pair, last):
        return reduces(0, last, first, group=pair) + reduces(0, 31, 30)

    ranks = {0: pending(7, "1", 8), 1: pending(9, "1", 8), 2: pending(9, "2", 8), 3: pending(8, "2", 8)}
    ranks[1] += reduces(0, 9, 9, group="1")
    ranks[2] += reduces(0, 9, 9, group="2")
    dump(tmp_path, ranks, groups={"1": [0, 1], "2": [2, 3]}, overwritten=500, age_s=10**7)
    assert verdicts(tmp_path) == [("hang", [0]), ("hang", [3])]


def test_a_root_that_has_finished_its_broadcast_does_not_shift_the_blame(tmp_path):
    before = reduces(4, 4)
    root = [*before, call("broadcast", 5, done=True), call("all_reduce", 6)]
    assert verdicts(dump(tmp_path, {0: root, 1: [*before, call("broadcast", 5)], 2: before})) == [
        ("hang", [2])
    ]


def test_waits_are_followed_through_sends_within_their_group(tmp_path):
    ranks = {
        0: [call("all_reduce", 1, group="2")],
        1: [call("send 0->1", 1, group="1"), call("recv 0<-1", 2, group="1")],
        2: [call("recv 1<-2", 1, group="1"), call("recv 1<-0", 2, group="1")],
        3: [],
    }
    assert verdicts(dump(tmp_path, ranks, groups={"1": [1, 2, 3], "2": [0, 1]})) == [("hang", [3])]


def test_a_ring_whose_halves_are_all_queued_is_not_called_out_of_order(tmp_path):
    ring = {n: [call(f"send {n}->{(n + 1) % 3}", 1), call(f"recv {n}<-{(n - 1) % 3}", 2)] for n in range(3)}
    ring[2] += [call("send 2->0", 3), call("recv 2<-1", 4)]  # its host is a step ahead
    (finding,) = report(dump(tmp_path, ring, backend="nccl2"))["findings"]
    assert (finding["kind"], finding.get("ranks")) == ("hang", None)
    assert "no rank is missing" in finding["summary"] and "kernel" in finding["advice"]


def test_sends_end_with_their_batch(tmp_path):
    batch = call("coalesced", 0, done=True, p2p_seq_id=1)
    dump(tmp_path, {0: [call("send 0->1", 1), batch], 1: [call("recv 1<-0", 1), batch]})
    assert (verdicts(tmp_path), report(tmp_path).get("unknowns")) == ([], None)


def test_a_wrapped_buffer_does_not_make_a_host_that_ran_ahead_look_finished(tmp_path):
    ranks = {0: reduces(0, 60, 51), 1: reduces(0, 30, 21), 2: reduces(20, 20, 11)}
    dump(tmp_path, ranks, overwritten=10, status={0: (20, 60), 1: (20, 30), 2: (20, 20)})
    assert verdicts(tmp_path) == [("hang", [2])]


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (call("all_reduce", 5, size=8), "rank 1 gave 32 bytes"),
        (call("broadcast", 5), "rank 1 called broadcast"),
    ],
)
def test_a_mismatch_names_the_minority(tmp_path, odd, words):
    (finding,) = report(dump(tmp_path, {0: reduces(4, 6), 1: [*reduces(4, 4), odd], 2: reduces(4, 6)}))[
        "findings"
    ]
    assert (finding["kind"], finding["ranks"]) == ("collective_mismatch", [1])
    assert words in finding["summary"]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        ({0: reduces(6, 6), 1: reduces(6, 6)}, {}),
        (STUCK, {"age_s": 0}),
        ({0: reduces(2, 6), 1: reduces(4, 6)}, {"backend": "nccl2", "age_s": 10**7}),
    ],
    ids=["at its end", "while it runs", "before the watchdog has looked"],
)
def test_a_healthy_job_has_no_finding(tmp_path, ranks, options):
    assert verdicts(dump(tmp_path, ranks, **options)) == []


def test_an_absent_dump_is_blamed_only_when_nothing_else_explains_the_wait(tmp_path):
    (dump(tmp_path, STUCK) / "rank_3").unlink()
    assert verdicts(tmp_path) == [("hang", [1])]
    (tmp_path / "rank_1").unlink()
    assert verdicts(tmp_path) == [("hang", None)]
    dump(tmp_path, {3: STUCK[3]}, size=4)
    assert verdicts(tmp_path) == [("silent_rank", [1])]


@pytest.mark.parametrize("suffix", ["", ".json"])
@pytest.mark.parametrize("length", [0, 1, 30, 200, -1])
def test_a_rank_whose_dump_is_cut_off_is_not_blamed(tmp_path, suffix, length):
    path = dump(tmp_path, dict.fromkeys(range(3), reduces(4, 5)), suffix=suffix) / f"rank_2{suffix}"
    path.write_bytes(path.read_bytes()[:length])
    assert f"skipped {path}, as a Flight Recorder dump: it is cut off" in cli("report", tmp_path).err
    assert verdicts(tmp_path) == [("hang", None)]


def test_a_dump_that_an_earlier_run_left_is_not_mixed_in(tmp_path):
    dump(tmp_path, {0: reduces(9, 9)}, size=3, at_s=-3600)
    dump(tmp_path, {1: reduces(4, 5), 2: reduces(4, 5)}, size=3, backend="nccl2")
    assert verdicts(tmp_path) == [("silent_rank", [0])]


@pytest.mark.parametrize(
    ("at_s", "by", "expected"), [(1, "SIGTERM", [("hang", [1])]), (-3600, "SIGTERM", []), (1, "exit", [])]
)
def test_beside_spans_only_the_dumps_of_that_runs_end_count(tmp_path, at_s, by, expected):
    each = [
        request([ended(rank, 0, ""), span("work", rank=rank), ended(rank, by=by)], pid=rank)
        for rank in range(4)
    ]
    write(tmp_path / "spans.jsonl", *each)
    assert verdicts(dump(tmp_path, STUCK, at_s=at_s)) == expected
    assert ("not from this run's time" in cli("report", tmp_path).out) == (at_s < 0)


def doubling(times):
    value = []
    for _ in range(times):
        value = [value] * 50
    return pickle.dumps({"entries": value}, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x80\x02cos\nmkdir\n(Vmade\ntR.", "holds GLOBAL"),
        (pickle.dumps({"entries": os.mkdir}, 4), "holds STACK_GLOBAL"),
        (doubling(10), "more than 5,000,000 values"),
        (b"\x80\x02]q\x00h\x00a.", "more than 16 levels"),
        (b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.", "damaged"),
        (b"\x80\x02}r\xff\xff\xff\xff.", "missing required field `pg_config`"),
        (b"\x80\x04\x8d" + (2**60).to_bytes(8, "little"), "cut off"),
        (b'{"pg_config": ' + b"[" * 100_000, "recursion"),
        (b'{"pg_config": {"0": {"ranks": "[5, 6]"}}}', "its global rank"),
    ],
    ids=range(9),
)
def test_a_hostile_file_is_refused_with_its_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rank_0").write_bytes(content)
    result = cli("report", tmp_path)
    assert (result.status, os.listdir(tmp_path)) == (2, ["rank_0"])
    assert cause in result.err


def test_text_from_a_dump_stays_text(tmp_path):
    odd = [call("<script>\x1b[2J", 1, frames=[{"filename": "<img>.py", "line": 3}])]
    out = cli("report", dump(tmp_path, {0: odd, 1: []}), "--html", tmp_path / "page.html").out
    page = (tmp_path / "page.html").read_text()
    assert ("<img>.py:3" in out, "\x1b" in out) == (True, False)
    assert ("&lt;script&gt;" in page, "<script" in page, "<img" in page) == (True, False, False)
