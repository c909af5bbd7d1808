"""Reading and clearing the folder, in Python and with the command."""

import json
import os
import pstats
import stat

import pytest

from otel_gpu import profiling
from otel_gpu._cli import main
from tests.profiling.conftest import CHECKOUT, STEP


def file(sample, report, ending):
    return sample.path / "sessions" / report[:8] / f"{report}.{ending}"


def test_format_1_opens(sample):
    step, checkout = profiling.sessions()
    assert (step.name, step.state, step.spans, step.ranks) == ("one step", "full", ("step",), "0,8-15")
    assert (checkout.state, checkout.skipped) == ("stopped", {"own_profiler": 2})
    assert checkout.reports == (profiling.report(CHECKOUT),)
    assert pstats.Stats(str(profiling.report(CHECKOUT).files["prof"])).total_calls == 13
    assert len(json.loads(profiling.report(STEP).files["trace.json"].read_text())["traceEvents"]) == 2


def test_list_prints_the_newest_first(sample):
    assert sample.command("list").splitlines() == [
        "one step (c07be519): full, 1 report",
        "  torch, spans named step, ranks 0,8-15; started 2026-01-01 01:00:00 UTC",
        "  report             time          duration  rank  span",
        "  c07be519-19e2f6c4  01:00:01 UTC         -     8  step",
        "",
        "slow checkout (3f9a1c2e): stopped, 1 report",
        "  cprofile, outermost spans; started 2026-01-01 00:00:00 UTC",
        "  Skipped 2 calls because the program ran its own profiler.",
        "  report             time          duration  rank  span",
        "  3f9a1c2e-7b41d0aa  00:00:05 UTC    252 ms     -  GET /checkout",
    ]


def test_show_prints_a_report_or_a_session(sample):
    shown = sample.command("show", f" {CHECKOUT.upper()}", "--sort", "self").splitlines()
    assert "request   GET /checkout?coupon=…" in shown
    assert shown[9:12] == [
        "calls     self   total  name           where",
        "   12   240 ms  240 ms  look_up_price  shop.py:30",
        "    1  10.0 ms  250 ms  checkout       shop.py:12",
    ]
    assert "Only part of the call was recorded." in sample.command("show", STEP)
    assert STEP in sample.command("show", STEP[:8])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["show", "00000000-00000000"], "has no report '00000000-00000000'"),
        (["show", "../format"], "has no report '../format'"),
        (["show", "00000000"], "has no session '00000000'"),
        (["show", CHECKOUT, "--sort", "gpu"], "no gpu column, only calls, self, total"),
        (["start", "--duration", "soon"], "such as 30s, 10m or 2h, not 'soon'"),
        (["start", "--max-reports", "-1"], "from 1 to 10,000, not -1"),
        (["serve", "--jaeger-url", "javascript:x"], "must begin with http://"),
        (["serve", "--port", "70000"], "choose another --port"),
    ],
)
def test_a_bad_command_names_the_cause(sample, words, message):
    assert message in sample.command(*words, status=2)


def test_the_command_needs_a_folder_and_only_start_makes_it(profiled):
    assert main(["profile", "list"]) == 2
    assert "set OTEL_GPU_PROFILE_DIR" in profiled.capsys.readouterr().err
    assert "has no sessions" in profiled.command("list")
    assert profiled.command("stop") == "No session is running.\n"
    assert profiled.command("clear") == "Removed 0 sessions and 0 reports.\n"
    assert not profiled.path.exists()
    assert "No program has used" in profiled.command("start")
    assert "No process has followed it" in profiled.command("list")


def test_names_cannot_steer_the_terminal(profiled):
    printed = profiled.command("start", "a\x1b[2Jb\nc") + profiled.command("list")
    assert "\x1b" not in printed and printed.count(r"a\x1b[2Jb\nc") == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:80],
        lambda text: "[" * 100_000,
        lambda text: "null",
        lambda text: text.replace("251.5", "NaN"),
        lambda text: text.replace("1767225605.0", "1e15"),
        lambda text: text.replace('"pid": 41', '"pid": "41"'),
        lambda text: text.replace(CHECKOUT, "../../x"),
    ],
)
def test_a_damaged_report_is_counted_and_spoils_no_other(sample, damage):
    path = file(sample, CHECKOUT, "json")
    path.write_text(damage(path.read_text()))
    assert [(len(session.reports), session.damaged) for session in profiling.sessions()] == [(1, 0), (0, 1)]
    assert "1 report can't be read" in sample.command("list")
    assert f"{path} is damaged" in sample.command("show", CHECKOUT, status=2)


def test_a_damaged_session_keeps_its_reports(sample):
    for name in ("current.json", "3f9a1c2e/session.json", "3f9a1c2e/5d41402abc4b2a76.process.json"):
        (sample.path / "sessions" / name).write_bytes(b"\0\xff")
    session = sample.folder.session(CHECKOUT[:8])
    assert (session.state, [report.id for report in session.reports]) == ("damaged", [CHECKOUT])
    assert "The session's own file can't be read" in sample.command("list")
    assert "Started" in sample.command("start")


def test_a_name_that_is_not_unicode_is_read_back(sample):
    path = file(sample, CHECKOUT, "json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"span": "caf\udce9"}))
    assert profiling.report(CHECKOUT).span == "caf\udce9"


def test_a_field_that_a_later_release_adds_is_ignored(sample):
    before, path = profiling.report(CHECKOUT), file(sample, CHECKOUT, "json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"colour": "green"}))
    assert profiling.report(CHECKOUT) == before


@pytest.mark.parametrize("action", ["list", "start", "stop", "clear"])
def test_another_format_is_left_alone(sample, action):
    (sample.path / "format.json").write_text('{"format": 2}')
    before = set(sample.path.rglob("*"))
    assert "has format 2, and this release knows format 1" in sample.command(action, status=2)
    assert set(sample.path.rglob("*")) == before


def test_clear_removes_only_our_files(sample, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    sessions = sample.path / "sessions"
    (sessions / "aaaaaaaa").symlink_to(elsewhere)
    theirs = [sample.path / "notes.json", sessions / "1.slot", sessions / "3f9a1c2e/best.prof"]
    for path in (*theirs, elsewhere / "session.json"):
        path.write_text("mine")
    assert sample.command("clear") == "Removed 2 sessions and 2 reports.\n"
    assert profiling.sessions() == []
    assert {path for path in tmp_path.rglob("*") if path.is_file() and "aaaaaaaa" not in path.parts} == {
        *theirs,
        elsewhere / "session.json",
        sample.path / "format.json",
    }


@pytest.mark.parametrize(("holds", "mode"), [([], 0o700), (["notes.txt"], 0o755)])
def test_an_existing_folder_is_made_private_unless_it_holds_other_things(profiled, holds, mode):
    profiled.path.mkdir()
    profiled.path.chmod(0o755)
    for name in holds:
        (profiled.path / name).touch()
    profiled.command("start")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (profiled.path, profiled.path / "sessions")]
    assert modes == [mode, 0o700]


def test_a_folder_that_this_user_may_not_write_is_refused(sample):
    if os.geteuid() == 0:  # who could write, but the program could not read it
        os.chown(sample.path / "sessions", 54321, -1)
        message = "belongs to another user"
    else:
        (sample.path / "sessions").chmod(0o500)
        message = "Permission denied"
    assert message in sample.command("start", status=2)
    assert len(profiling.sessions()) == 2
