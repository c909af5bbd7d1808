"""The size of a trace folder, and a full disk."""

import json
import os

from opentelemetry.sdk.trace import TracerProvider

from otel_gpu._export import files
from otel_gpu._export.senders import Batch
from tests.support.programs import spans_in

WRITER = """
    otel_gpu.configure()
    for number in range({count}):
        with otel_gpu.span("work", attributes={{"number": number, "text": "x" * {size}}}):
            pass
        if number % 100 == 99:
            assert otel_gpu.flush(60)
"""


def sizes(folder):
    return [path.stat().st_size for path in folder.iterdir()]


def test_files_roll_over_at_100_mb_and_none_is_deleted(tmp_path):
    (span := TracerProvider(shutdown_on_exit=False).get_tracer("test").start_span("work")).end()
    exporter = files.FileSender(str(tmp_path))
    exporter.send(Batch([(span, span.resource)]), 10)
    (first,), (line,) = tmp_path.iterdir(), sizes(tmp_path)
    os.truncate(first, 100_000_000 - line - 1)  # room for a line break and one line
    for _ in range(3):
        exporter.send(Batch([(span, span.resource)]), 10)
    assert sorted(sizes(tmp_path)) == [2 * line, 100_000_000]


def test_the_limit_holds_over_all_processes_and_drops_only_the_oldest_of_our_files(programs):
    programs.run(WRITER.format(count=1, size=0))
    (earlier,) = programs.folder.iterdir()
    others = {"notes.jsonl": earlier.read_text(), "run-1-0123abcd.jsonl": '{"loss": 1}\n' * 50_000}
    for name, text in others.items():
        (programs.folder / name).write_text(text)
        os.utime(programs.folder / name, (0, 0))
    script = programs.write(WRITER.format(count=600, size=1000))
    for process in [programs.launch(script, OTEL_GPU_TRACE_DIR_MAX_BYTES=300_000) for _ in range(2)]:
        assert programs.finish(process).err == ""
    for name, text in others.items():
        assert (programs.folder / name).read_text() == text
        (programs.folder / name).unlink()
    assert not earlier.exists()
    assert 200_000 < sum(sizes(programs.folder)) <= 300_000
    numbers = [span["attributes"]["number"] for span in spans_in(programs.folder)]
    assert max(numbers) == 599 and min(numbers) > 0


def test_after_a_write_was_cut_short_the_next_begins_a_new_line(programs, no_records):
    result = programs.run("""
        import resource
        otel_gpu.configure()
        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        for name in ("before", "cut", "refused", "after"):
            otel_gpu.span(name)(os.getpid)()
            print(otel_gpu.flush(60))
            (file,) = os.scandir(os.environ["OTEL_GPU_TRACE_DIR"])
            limit = {"before": file.stat().st_size + 50, "cut": 1}.get(name, soft)
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    """)
    assert result.out.split() == ["True", "False", "False", "True"]
    assert result.err.startswith("otel_gpu: 2 spans lost: export failed.") and "File too large" in result.err
    before, cut, after = next(programs.folder.iterdir()).read_text().splitlines()
    names = [
        json.loads(line)["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["name"] for line in (before, after)
    ]
    assert (names, len(cut)) == (["before", "after"], 50)
