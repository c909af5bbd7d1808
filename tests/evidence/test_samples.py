import pytest

from otel_gpu._instrumentation.hardware.samples import Sample, Samples

MS = 1_000_000
HOT, CAPPED = 0x40, 0x4


def samples(*rows):
    made = Samples()
    for ms, *rest in rows:
        made.add(Sample(ms * MS, *rest))
    return made


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        pytest.param([], 0, id="no samples"),
        pytest.param([(1100, HOT), (1200, CAPPED)], HOT | CAPPED, id="inside"),
        pytest.param([(990, HOT), (1200, 0), (1400, HOT)], 0, id="one inside outweighs those around"),
        pytest.param([(500, HOT | CAPPED), (1500, HOT)], HOT, id="what both neighbours show"),
        pytest.param([(500, HOT), (1500, 0)], 0, id="it may have ended before"),
        pytest.param([(500, 0), (1310, HOT)], 0, id="it may have begun after"),
        pytest.param([(1310, HOT)], 0, id="only a later one"),
        pytest.param([(990, HOT)], 0, id="only an earlier one"),
        pytest.param([(500, HOT), (9000, HOT)], 0, id="neighbours too far apart"),
    ],
)
def test_throttling_is_claimed_only_where_samples_support_it(rows, expected):
    assert samples(*rows).during(1000 * MS, 1300 * MS)[0] == expected


def test_a_fresh_sample_speaks_for_a_short_span_and_an_older_one_calls_for_another():
    hot = samples((1000, HOT))
    assert hot.during(1010 * MS, 1020 * MS)[0] == HOT
    assert not hot.needs_another(1010 * MS, 1020 * MS)
    assert hot.needs_another(1500 * MS, 1520 * MS)
    assert not samples((1000, 0)).needs_another(1500 * MS, 1520 * MS)


def test_utilization_is_the_mean_of_the_samples_inside():
    made = samples((0, 0, 0.0), (1000, 0, 1.0), (1500, 0), (2000, 0, 0.5), (3000, 0, 0.0))
    assert made.during(500 * MS, 2500 * MS)[1] == 0.75
    assert made.during(100 * MS, 200 * MS)[1] is None
