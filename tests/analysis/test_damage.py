"""Damage costs only the lines that it touches, and nothing is left out without a word."""

import gzip
import io
import json
import random
import sys

import pytest

from otel_gpu._analysis.readers import documents, files, packing
from tests.analysis.samples import cli, lines, request, rows, span, write


def line(name):
    return lines(request([span(name, gpu=1.5, more={"ok": True}), span(name, more={"é": "生成"})])).encode()


BEFORE, LOST, AFTER = line("before"), line("lost é"), line("after")


def read(content):
    warnings = []
    spans = files.read_stream(io.BytesIO(content), "f", warnings.append, lambda count: None)
    return [one.name for one in spans], warnings


@pytest.mark.parametrize("glue", [b"", b"\n", b"\0" * 9, b"\0" * 9 + b"\n"])
def test_a_line_that_is_cut_anywhere_costs_no_other(glue):
    for length in range(1, len(LOST) - 1):
        found, (warning,) = read(BEFORE + LOST[:length] + glue + AFTER + BEFORE)
        assert found == ["before"] * 2 + ["after"] * 2 + ["before"] * 2, LOST[:length]
        assert warning.startswith("f: skipped line 2, which is "), LOST[:length]
        assert "more" not in warning


def test_random_damage_spares_every_whole_line_wherever_the_chunks_end(monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(packing, "CHUNK_BYTES", rng.choice([16, 50, 333, 4096]))
        content, expected = BEFORE, ["before"] * 2
        for _ in range(6):
            at = rng.randrange(2, len(LOST) - 2)
            damage = rng.choice([LOST[:at], LOST[:at] + b"\n", b"\0" * at + LOST[at:], rng.randbytes(30)])
            whole = rng.randrange(2)
            content, expected = content + damage + AFTER * whole, expected + ["after"] * 2 * whole
        found, warnings = read(content)
        assert found == expected, content
        assert warnings


def test_many_damaged_lines_get_one_warning():
    found, warnings = read((LOST[:300] + b"\n" + AFTER) * 4)
    assert (len(found), warnings) == (8, ["f: skipped line 1, which is cut off, and 3 more damaged lines"])


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_the_spans_around_a_full_disk_are_read(programs):
    result = programs.run("""
        import resource
        otel_gpu.configure()
        def some(name):
            for _ in range(100):
                with otel_gpu.span(name):
                    pass
            otel_gpu.flush(5)
        some("before")
        (file,) = os.scandir(os.environ["OTEL_GPU_TRACE_DIR"])
        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + 3000, hard))
        some("full")
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
        some("after")
        """)
    found = rows(result.folder)
    assert (found["before"]["count"], found["after"]["count"]) == (100, 100)


@pytest.mark.parametrize(
    "odd",
    [
        {"traceId": "", "spanId": ""},
        {"endTimeUnixNano": None},
        {"name": 7},
        {"attributes": [{"key": "a", "value": {"intValue": "9" * 5000}}]},
        {"attributes": [{"key": "a", "value": {"intValue": "1e999999999"}}]},
        {"attributes": [{"key": "a", "value": "bare"}]},
        {"events": 3},
    ],
)
def test_another_programs_odd_span_is_skipped_alone(odd, tmp_path):
    document = request([span("theirs") | odd, None], scope="flask")
    document["resourceSpans"] += request([span("ours")])["resourceSpans"]
    status, out, err = cli("report", "--json", write(tmp_path / "a.jsonl", document))
    assert (status, [row["name"] for row in json.loads(out)["spans"]]) == (0, ["ours"])
    assert "a.jsonl: skipped 2 odd records, from line 1" in err
    assert len(err) < 500


@pytest.mark.parametrize(
    ("start", "filling"),
    [(b"", b"\0"), (b"", b"0"), (b'{"resourceSpans": [{"a": 1', b"0"), (b'{"resourceSpans": [{"a": "', b"0")],
)
def test_endless_input_is_refused_at_the_limit(start, filling):
    class Endless:
        given = 0

        def read(self, size):
            self.given += size
            assert self.given < 2 * documents.MAX_VALUE_CHARACTERS
            return (start if self.given == size else b"").ljust(size, filling)

    with pytest.raises(files.TraceError, match=r"f, line 1: .* more than 16 MiB"):
        list(files.read_stream(Endless(), "f", lambda warning: None, lambda count: None))


def test_a_document_past_the_limit_is_refused_after_the_lines_before_it(monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_CHARACTERS", 1 << 20)
    for separator in (b",", b",\n"):
        with pytest.raises(files.TraceError, match="f, line 2: one JSON document of more than"):
            read(BEFORE + b"[" + (AFTER.strip() + separator) * 5000)


def test_a_line_longer_than_the_limit_on_one_value_is_read():
    long = lines(request([span("a", more={"text": "x" * (1 << 20)}) for _ in range(17)]))
    assert read(long.encode()) == (["a"] * 17, [])


def test_the_line_before_too_many_zeros_is_kept(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(BEFORE + bytes(17 << 20))
    assert rows(tmp_path)["before"]["count"] == 2


def test_a_zeroed_first_line_costs_no_other():
    assert read(bytes(100) + b"\n" + AFTER) == (["after"] * 2, ["f: skipped a run of zeros on line 1"])


def test_utf_16_that_is_cut_inside_a_character_costs_one_line():
    content = (BEFORE + LOST[:50]).decode().encode("utf-16")[:-1]
    assert read(content) == (["before"] * 2, ["f: skipped line 2, which is cut off"])


def test_what_only_pythons_json_writes_is_read():
    odd = request([span("\ud800", more={"loss": float("nan")})])
    assert read(json.dumps(odd).encode()) == (["\ud800"], [])


def test_a_number_too_large_for_a_float_costs_no_span():
    assert read(BEFORE.replace(b"1.5", b"1e999")) == (["before"] * 2, [])


def test_a_file_past_the_limit_does_not_cost_its_folder(tmp_path):
    write(tmp_path / "a.jsonl", request([span("a")]))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(bytes(17 << 20), 1))
    status, _, err = cli("report", tmp_path)
    assert (status, "b.jsonl.gz, line 1" in err, "skipped the rest of the file" in err) == (0, True, True)


@pytest.mark.parametrize(
    "content",
    ["", "{}", '{"data": []}', '{"resourceSpans": [{"other": 1}]}', lines(request([span("x")], scope="x"))],
)
def test_a_source_that_gives_nothing_is_named(content, tmp_path):
    (tmp_path / "idle.json").write_text(content)
    status, _, err = cli("report", write(tmp_path / "a.jsonl", request([span("a")])), tmp_path / "idle.json")
    assert (status, "idle.json: no spans of otel_gpu" in err) == (0, True)


def test_a_folders_links_are_followed_and_what_is_left_out_is_named(tmp_path):
    folder = write(tmp_path / "run" / "a.jsonl", request([span("a")])).parent
    (folder / "node1").symlink_to(write(tmp_path / "elsewhere" / "b.jsonl", request([span("b")])).parent)
    (folder / "loop").symlink_to(folder)
    (folder / "deleted.jsonl").symlink_to(tmp_path / "nowhere")
    write(folder / ".old" / "c.jsonl", request([span("c")]))
    write(folder / "empty.json", {"resourceSpans": []})
    assert sorted(rows(folder)) == ["a", "b"]
    err = cli("report", folder).err
    for warning in (".old: hidden", "deleted.jsonl: it is no longer there", "empty.json: no spans"):
        assert warning in err
