"""The backend benchmarks, which check their own results, pass at a small size."""

import subprocess
import sys

import pytest

from benchmarks import collector
from tests.support.backends import CONFIG, binaries

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def test_the_fleet_loses_nothing_and_finds_its_straggler():
    binaries()
    options = ["--ranks=32", "--steps=12", "--agents=2", "--detailed=8", "--decision-wait=1"]
    command = [sys.executable, "-m", "benchmarks.fleet", *options]
    said = subprocess.check_output(command, cwd=CONFIG.parent, text=True)
    assert f"12 of 12 steps, each whole: {12 * (8 * 6 + 24):,} spans" in said


def test_the_throughput_benchmark_counts_what_jaeger_stores(tmp_path):
    bodies, count = collector.encode(3000, steps_per_request=5)
    assert collector.run(collector.CASES[0], bodies, count, tmp_path / "a")["stored/s"] > 0
    with pytest.raises(SystemExit, match=f"Jaeger stored {count:,} of 1 spans"):
        collector.run(collector.CASES[0], [b"".join(bodies)], 1, tmp_path / "b")
