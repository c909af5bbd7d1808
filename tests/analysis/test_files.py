"""Files as people have them give the same report, and anything else an error that says why."""

import base64
import gzip
import importlib
import io
import json
import subprocess
import sys
import tarfile
import time
import zipfile

import msgspec
import pytest

from otel_gpu._analysis.readers import documents, files, packing, progress
from otel_gpu._cli import main
from tests.analysis.samples import EPOCH_NS, MIB, cli, lines, report, request, rows, span, write

ROOT = span("générer 生成", 0, 30, gpu=110.5, peak=500 * MIB, rank=1)
CALLS = [span("decode", start, 2, parent=ROOT, gpu=start / 4, rank=1) for start in (4, 10, 16)]
REQUESTS = [request(CALLS[:2]), request([CALLS[2], ROOT])]
zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
TEXT = lines(*REQUESTS)
ONE_DOCUMENT = {"resourceSpans": [one["resourceSpans"][0] for one in REQUESTS]}


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


def respelled(keys, convert):
    def hook(value):
        return {key: convert(item) if key in keys else item for key, item in value.items()}

    return json.dumps(json.loads(json.dumps(ONE_DOCUMENT), object_hook=hook))


IDS = ("traceId", "spanId", "parentSpanId")
SPELLINGS = {
    "pretty": "\n".join(json.dumps(one, indent=2) for one in REQUESTS),
    "one document": json.dumps(ONE_DOCUMENT, indent="\t"),
    "array": json.dumps(REQUESTS),
    "v3 answer": json.dumps({"result": ONE_DOCUMENT}),
    "no line breaks": TEXT.replace("\n", ""),
    "crlf": TEXT.replace("\n", "\r\n"),
    "blank lines": "\n \n" + TEXT.replace("\n", "\n\n\t\n"),
    "bom on every line": "".join("\ufeff" + line for line in TEXT.splitlines(keepends=True)),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 with no mark": TEXT.encode("utf-16-be"),
    "no indentation": json.dumps(ONE_DOCUMENT, indent=0),
    "an array with an item on each line": "[\n" + ",\n".join(map(json.dumps, REQUESTS)) + "\n]",
    "unknown fields": TEXT.replace('"kind"', '"newField": [{}], "kind"'),
    "gzip": gzip.compress(TEXT.encode()),
    "joined gzip": b"".join(gzip.compress(lines(one).encode()) for one in REQUESTS),
    "zeros after a crash": TEXT + "\0" * 100,
    "keys in another order": json.dumps(reversed_keys(ONE_DOCUMENT)),
    "numbers without quotes": respelled(("intValue", "startTimeUnixNano", "endTimeUnixNano"), int),
    "upper-case ids": respelled(IDS, str.upper),
    "base64 ids": respelled(IDS, lambda text: base64.b64encode(bytes.fromhex(text)).decode()),
    "empty requests": '{}\n{"resourceSpans": []}\n{"resourceSpans": null}\n' + TEXT,
    "every span twice": TEXT * 2,
    "zstd": zstd.compress(TEXT.encode()),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="spans.jsonl"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def expected(saved):
    result = cli("report", "--json", saved(TEXT, "plain.jsonl"))
    assert [(row["name"], row["count"]) for row in json.loads(result.out)["spans"]] == [
        ("générer 生成", 1),
        ("decode", 3),
    ]
    return result.out


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_report_and_waterfall(spelling, saved, expected):
    path = saved(SPELLINGS[spelling])
    assert cli("report", "--json", path) == (0, expected, "")
    assert cli("show", path) == cli("show", saved(TEXT, "plain.jsonl"))


@pytest.mark.parametrize("size", [5, 7, 64])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_does_not_matter_where_a_chunk_ends(spelling, size, saved, expected, monkeypatch):
    monkeypatch.setattr(packing, "CHUNK_BYTES", size)
    assert cli("report", "--json", saved(SPELLINGS[spelling])) == (0, expected, "")


def test_a_last_line_is_skipped_whole_wherever_it_was_cut():
    last = lines(request([span("lost é", gpu=1.5e-5, more={"ok": True}), span("lost too")])).encode()[:-1]
    for length in range(1, len(last)):
        for ending in (b"", b"\n") if last[length - 1] < 0x80 else (b"",):
            warnings = []
            stream = io.BytesIO(TEXT.encode() + last[:length] + ending)
            spans = list(files.read_stream(stream, "f", warnings.append, lambda count: None))
            assert (len(spans), warnings) == (4, ["f: skipped line 3, which is cut off"]), last[:length]


def test_a_huge_line_that_is_cut_off_is_skipped_whole(saved, expected):
    huge = lines(request(span("lost") for _ in range(20_001)))
    status, out, err = cli("report", "--json", saved(TEXT + huge[:-5]))
    assert (status, out) == (0, expected)
    assert "skipped line 3, which is cut off" in err


def test_gzip_that_a_kill_cut_off_gives_what_it_has(saved, expected):
    status, out, err = cli("report", "--json", saved(gzip.compress(TEXT.encode())[:-8]))
    assert (status, out) == (0, expected)
    assert "spans.jsonl: the gzip data is cut off" in err


def test_other_programs_data_is_skipped_with_a_warning(saved, expected):
    theirs = request([span("GET /", 99), span("decode", 99)], scope="opentelemetry.instrumentation.fastapi")
    path = saved(lines({"resourceMetrics": [{}]}, theirs, {"resourceLogs": []}, {"level": "info"}) + TEXT)
    status, out, err = cli("report", "--json", path)
    assert (status, out) == (0, expected)
    for skipped in ("2 spans of other programs", "1 record of metrics", "1 record of logs", "no traces"):
        assert skipped in err
    shown = cli("show", path)
    assert shown.out == cli("show", saved(TEXT, "plain.jsonl")).out
    assert "2 spans of other programs" in shown.err


def archive(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as zipped:
            zipped.writestr("a.jsonl", TEXT)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as tarred:
            tarred.addfile(tarfile.TarInfo("a.jsonl"))
    return buffer.getvalue()


BAD = {
    "no spans": "",
    "from line 1: 'Traceback": "Traceback (most recent call)\n",
    "a number has thousands of digits": '{"resourceSpans": [{"a": ' + "9" * 5000 + "}]}",
    "the time has 5,000 digits": lines(request([span("a", endTimeUnixNano="9" * 5000)])),
    "the JSON that starts on line 1, which is cut off": json.dumps(ONE_DOCUMENT, indent=1)[:-40],
    "PyTorch's profiler (Kineto)": '{"schemaVersion": 1, "traceEvents": [{"ph": "X", "pid": 1}]}',
    "Zipkin's JSON": '[[{"traceId": "5af7183fb1d4cf5f", "id": "352bff9a74ca9ad2", "timestamp": 1}]]',
    "damaged zstd data": b"\x28\xb5\x2f\xfd" + b"\xff" * 300,
    "protobuf that is damaged": b"\0\0\0\4\x0a\xff\xff\xff",
    "the binary data is cut off": b"\0\0\1\4\x0a\xff",
    "neither OTLP": '{"spans": [{"name": "a row of a report"}]}',
    "missing required field `spanId`": TEXT.replace('"spanId"', '"id"'),
    "'xyz' is not an id": lines(request([span("a", spanId="xyz")])),
    "the time 'noon' is not a whole number": lines(request([span("a", endTimeUnixNano="noon")])),
    "a time is out of range": lines(request([span("a", endTimeUnixNano="9" * 30)])),
    "got `str` - at `$.status`": lines(request([span("a", status="fine")])),
    "expecting '['": '{"resourceSpans": 7}',
    "nested too deeply": "[" * 100_000,
    "not UTF-8 text": lines(request([span("é")])).encode("latin-1"),
    "damaged gzip data": gzip.compress(TEXT.encode())[:20] + b"\xff" * 300,
    "a zip archive": archive("zip"),
    "a tar archive": archive("tar"),
    "only 1 of other programs": lines(request([span("GET /")], scope="flask")),
    "Jaeger answered with an error: No traces": '{"error": {"httpCode": 404, "message": "No traces found"}}',
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_names_the_file_and_the_cause(cause, saved):
    path = saved(BAD[cause])
    for command in ("report", "show"):
        status, out, err = cli(command, path)
        assert (status, out) == (2, "")
        assert str(path) in err
        assert cause in err


def test_a_missing_source_is_an_error(tmp_path):
    assert "absent: No such file or directory" in cli("report", tmp_path / "absent").err
    assert f"{tmp_path}: no *.jsonl or *.json file" in cli("report", tmp_path).err


def test_the_default_source_is_the_whole_trace_folder(tmp_path, expected, monkeypatch):
    folder = tmp_path / "traces"
    write(folder / "node0" / "1.jsonl", REQUESTS[0])
    (folder / "2.JSONL.gz").write_bytes(gzip.compress(lines(REQUESTS[1]).encode()))
    (folder / "just-started.jsonl").touch()
    (folder / "._2.jsonl").write_bytes(b"\0\5\x16\7")
    (folder / "settings.json").write_text('{"batch": 8}')
    (folder / "train.log").write_text("epoch 1")
    monkeypatch.setenv("OTEL_GPU_TRACE_DIR", f" {folder} ")
    status, out, err = cli("report", "--json")
    assert (status, out) == (0, expected)
    assert [("train.log" in line, "settings.json" in line) for line in err.splitlines()] == [
        (True, False),
        (False, True),
    ]


def test_since_leaves_out_older_spans(tmp_path):
    now = (time.time_ns() - EPOCH_NS) // 10**6
    path = write(tmp_path / "a.jsonl", request([span("old", now - 7_200_000), span("new", now - 600_000)]))
    assert list(rows(tmp_path, "--since", "1h")) == ["new"]
    assert "1 span name, in the last 1:00:00" in cli("report", path, "--since", "1h").out
    assert "no spans as recent as --since; the last ended at" in cli("show", path, "--since", "1m").err


def test_with_nothing_set_the_source_is_the_folder_where_spans_are_kept(tmp_path, monkeypatch):
    monkeypatch.delenv("OTEL_GPU_TRACE_DIR", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert "set OTEL_GPU_TRACE_DIR" in cli("show").err
    write(tmp_path / "otel-gpu" / "traces" / "a.jsonl", request([span("kept")]))
    assert list(rows()) == ["kept"]


def test_seeded_ranks_that_drew_the_same_ids_are_not_taken_for_copies(tmp_path):
    twins = [span("work", rank=rank, trace="a" * 32, spanId="b" * 16) for rank in (0, 1)]
    assert rows(write(tmp_path / "a.jsonl", request(twins)))["work"]["count"] == 2


def test_service_selects_among_the_spans_of_files(tmp_path):
    path = write(
        tmp_path / "a.jsonl", request([span("a")], service="one"), request([span("b")], service="two")
    )
    assert [row["name"] for row in report(path, "--service", "two")["spans"]] == ["b"]
    assert "only of one, two" in cli("report", path, "--service", "three").err


def test_a_terminal_gets_a_progress_bar_that_is_then_erased(monkeypatch, saved):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "_DELAY_S", 0)
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert main(["report", str(saved(TEXT))]) == 0
    _, bar, blank, rest = sys.stderr.getvalue().split("\r")
    assert f"[{'#' * 30}] 100%" in bar
    assert (blank, rest) == (" " * len(bar), "")


@pytest.mark.parametrize("words", [["show", "--perfetto", "out"], ["report", "--html", "out"]])
def test_the_commands_read_a_pipe_in_an_ascii_terminal_without_torch(words, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    script = "import sys; from otel_gpu._cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, *words[:2], tmp_path / words[2], "-"]
    done = subprocess.run(command, input=TEXT.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr
    assert rb"g\xe9n\xe9rer" in done.stdout
    assert rb"\u25" not in done.stdout


def test_the_lines_that_we_write_take_the_fast_decoder(programs):
    """It falls back in silence, so nothing else would show that it has stopped working."""
    programs.run("otel_gpu.configure()\nwith otel_gpu.span('work'): pass")
    line = next(programs.folder.glob("*.jsonl")).read_text()
    document, *_ = documents._document(line, 0)
    assert type(document["resourceSpans"][0]["scopeSpans"][0]["spans"][0]) is msgspec.Raw
