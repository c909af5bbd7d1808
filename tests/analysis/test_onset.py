import random

import pytest

from otel_gpu._analysis import onset


def noisy(level, count, seed=0):
    rng = random.Random(seed)
    return [level(at) * rng.lognormvariate(0, 0.03) * (5 if at % 23 == 11 else 1) for at in range(count)]


@pytest.mark.parametrize(
    ("start", "end", "count"), [(30, 60, 60), (490, 500, 500), (8, 16, 16), (40, 70, 100)]
)
def test_a_sudden_rise_has_its_stretch_and_levels(start, end, count):
    found = onset.find(noisy(lambda at: 150 if start <= at < end else 100, count))
    assert (found.start, found.end, found.gradual) == (start, end, False)
    assert (found.before, found.after) == pytest.approx((100, 150), rel=0.05)


@pytest.mark.parametrize("start", [0, 30])
def test_a_gradual_rise_has_its_start_and_last_level(start):
    found = onset.find(noisy(lambda at: 100 + 4 * max(0, at - start), 80))
    assert (found.start, found.end, found.gradual) == (pytest.approx(start, abs=4), 80, True)
    assert (found.before, found.after) == pytest.approx((100, 100 + 4 * (79 - start)), rel=0.1)


def test_a_slow_start_hides_no_later_rise():
    assert onset.find(noisy(lambda at: 900 if at < 6 else 150 if at >= 60 else 100, 80)).start == 60


@pytest.mark.parametrize("count", [0, 1, 7, 30, 300])
def test_noise_spikes_and_a_fall_are_no_rise(count):
    levels = (lambda at: 100, lambda at: 200 if at < 20 else 100)
    assert not any(onset.find(noisy(level, count, seed)) for level in levels for seed in range(20))
    assert onset.find([5.0] * count) is None
