"""A large file is decoded by another process, which must change nothing but the time."""

import gzip
import os
import subprocess
import sys

import pytest

from tests.analysis.samples import lines, request, span

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it needs Linux and two cores"
)

COMMAND = """
import os, sys
from otel_gpu._analysis.readers import ahead, sources
from otel_gpu._cli import main

ahead.MIN_BYTES = int(sys.argv[1])
os.register_at_fork(after_in_parent=lambda: open("forked", "w").close())
{}
sys.exit(main(sys.argv[2:]))
"""
TEXT = lines(*(request([span("call", 10 * i + at, 1 + at) for at in range(5)]) for i in range(500))).encode()
FILES = {
    "whole": (TEXT, 0, b'"count": 2500'),
    "damaged": (TEXT[:5000] + b"\n" + TEXT[9000:-50], 0, b"skipped line"),
    "broken gzip": (gzip.compress(TEXT)[:-8] + b"\1" * 8, 2, b"damaged gzip"),
    "another format": (b"a,b\n1,2\n", 2, b"neither OTLP JSON"),
}


def report(folder, least_bytes, setup=""):
    words = [sys.executable, "-c", COMMAND.format(setup), str(least_bytes), "report", "a.jsonl", "--json"]
    done = subprocess.run(words, cwd=folder, capture_output=True, timeout=120, check=False)
    assert (folder / "forked").exists() == (not least_bytes)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("name", FILES)
def test_the_report_its_warnings_and_its_errors_are_the_same(tmp_path, name):
    content, status, text = FILES[name]
    (tmp_path / "a.jsonl").write_bytes(content)
    alone = report(tmp_path, 2**40)
    assert alone[0] == status and text in alone[1] + alone[2]
    assert report(tmp_path, 0) == alone


def test_a_reader_that_is_killed_gives_an_error_and_no_partial_report(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(TEXT)
    setup = """
def dying(*args, read=sources.read_stream, **kwargs):
    yield from read(*args, **kwargs)
    os.kill(os.getpid(), 9)
sources.read_stream = dying
"""
    status, output, errors = report(tmp_path, 0, setup)
    assert (status, output) == (2, b"")
    assert b"a.jsonl: the process that read it was ended" in errors
