from itertools import pairwise

import pytest

from tfrig.common.timeline import Bounded, Sample, Timeline, cpu_use


def series(size, count):
    bounded = Bounded(size)
    for item in range(count):
        bounded.append(item)
    return bounded


@pytest.mark.parametrize("count", [0, 1, 10, 20])
def test_a_short_series_is_kept_whole(count):
    assert series(10, count).items() == list(range(count))


@pytest.mark.parametrize("size", [4, 7, 100])
@pytest.mark.parametrize("count", [201, 1000, 9999])
def test_a_long_series_keeps_its_newest_whole_and_the_rest_evenly_thinned(size, count):
    bounded = series(size, count)
    old, recent = bounded.items()[:-size], bounded.items()[-size:]
    assert recent == list(range(count - size, count))
    assert bounded.latest(3) == recent[-3:]
    assert size / 2 <= len(old) <= size
    (stride,) = {later - earlier for earlier, later in pairwise(old)}
    assert old[0] == 0
    assert recent[0] - old[-1] <= stride


@pytest.mark.parametrize(
    ("samples", "use"),
    [
        ([Sample(1, 5), Sample(2, 5), Sample(3, 8)], 1.5),
        ([Sample(1, 5), Sample(2, 5)], 0),
        ([Sample(1, 5)], None),
        ([Sample(1), Sample(2)], None),
        ([Sample(1, 5), Sample(1, 6)], None),
    ],
)
def test_cpu_use_needs_two_readings_at_different_times(samples, use):
    assert cpu_use(samples) == use


def test_unmeasured_figures_stay_none_through_json():
    timeline = Timeline(samples={"worker-1": [Sample(0.5, rx_bytes=0)]})
    assert Timeline.model_validate_json(timeline.model_dump_json()) == timeline
