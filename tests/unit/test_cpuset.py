import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfrig.common.cpuset import format_cpus, parse_cpus
from tfrig.common.errors import InputError


@pytest.mark.parametrize(
    ("text", "cpus"),
    [("0", [0]), ("0-3,8", [0, 1, 2, 3, 8]), (" 8, 1 - 2\n", [1, 2, 8]), ("0-2,1-3,3-3", [0, 1, 2, 3])],
)
def test_lists_parse_to_sorted_distinct_cpus(text, cpus):
    assert parse_cpus(text) == cpus


@pytest.mark.parametrize("text", ["", "all", "3-1", "-1", "1-", "0,,1", "0 1", "1.5", "²", "0-99999999999"])
def test_a_malformed_list_is_refused_and_quoted(text):
    with pytest.raises(InputError, match="such as 0-3,8") as refusal:
        parse_cpus(text)
    assert repr(text) in str(refusal.value)


def test_neighbours_are_written_as_ranges():
    assert format_cpus([8, 3, 2, 1, 0, 0, 10, 11]) == "0-3,8,10-11"
    assert format_cpus([]) == ""


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.sets(st.integers(0, 95), min_size=1))
def test_a_written_list_parses_to_the_same_cpus(cpus):
    assert parse_cpus(format_cpus(cpus)) == sorted(cpus)
