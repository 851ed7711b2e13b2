from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from hrrd.gpu import Usage
from hrrd.gpu.counters import BusyCounter

MS = 1_000_000


def feed(reads, *, is_client=False, capacity=1):
    """Reads are (busy, clock), 100 ms apart. Gives each interval's busy time, and the corrections."""
    corrections = Counter()
    counter = BusyCounter(corrections, is_client=is_client)
    results = [
        counter.update(i * 100 * MS, busy % 2**64, clock % 2**64, capacity) for i, (busy, clock) in enumerate(reads)
    ]
    assert results[0] is None
    return [usage and usage.busy_ns for usage in results[1:]], dict(corrections)


def in_ns(*busy):
    return [(value, i * 100 * MS) for i, value in enumerate(busy)]


def test_a_dip_is_no_progress_and_is_not_counted_twice():
    assert feed(in_ns(100, 90, 120)) == ([0, 20], {"dip": 1})


def test_a_dip_below_zero_is_not_a_huge_rise():
    assert feed(in_ns(0, -5, 7)) == ([0, 7], {"dip": 1})


def test_ticks_are_measured_against_ticks():
    assert feed([(7000, 90_000), (7500, 91_000)]) == ([50 * MS], {})


def test_both_counts_may_wrap():
    assert feed([(-100, -300), (150, 700)]) == ([25 * MS], {})


def test_an_inflated_reading_makes_up_for_the_stall_that_follows():
    assert feed(in_ns(0, 160 * MS, 160 * MS, 300 * MS)) == ([100 * MS, 60 * MS, 100 * MS], {"excess": 2})


def test_excess_does_not_pile_up_to_be_paid_when_the_engine_is_idle():
    saturated = [i * 150 * MS for i in range(50)]
    assert feed(in_ns(*saturated, *saturated[-1:] * 3))[0][-3:] == [100 * MS, 0, 0]


def test_a_clock_that_stands_still_gives_no_reading_rather_than_idle():
    assert feed([(0, 0), (0, 0), (500, 1000)])[0] == [None, 100 * MS]


def test_a_count_that_starts_over_costs_one_interval():
    assert feed(in_ns(9000 * MS, 10 * MS, 40 * MS)) == ([None, 30 * MS], {"jump": 1})


def test_fdinfo_keeps_its_highest_value_however_deep_the_dip():
    assert feed(in_ns(9000 * MS, 10 * MS, 9030 * MS), is_client=True)[0] == [0, 30 * MS]


def test_a_class_may_be_as_busy_as_it_has_engines():
    assert feed(in_ns(0, 170 * MS, 999 * MS), capacity=2)[0] == [170 * MS, 200 * MS]


def test_a_share_is_unknown_without_observed_time_and_survives_a_restart():
    assert Usage(5, 10).share_since(Usage(5, 10)) is None
    assert Usage(5, 10).share_since(Usage(900, 1000)) == 0.5


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2**64 - 1), st.integers(0, 2**64 - 1)), min_size=1), st.booleans())
def test_any_reads_give_no_more_busy_time_than_has_passed(reads, is_client):
    counter = BusyCounter(Counter(), is_client=is_client)
    for i, (busy, clock) in enumerate(reads):
        usage = counter.update(i * MS, busy, clock)
        assert usage is None or 0 <= usage.busy_ns <= (i * MS if is_client else usage.observed_ns) <= i * MS


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 100 * MS), st.integers(0, 50 * MS)), max_size=30))
def test_guesses_that_were_too_high_do_not_change_the_total(steps):
    true, reported = 0, [0]
    for work, overshoot in steps:
        true += work
        reported.append(true + overshoot)
    true += 50 * MS
    assert sum(feed(in_ns(*reported, true, true))[0]) == true
