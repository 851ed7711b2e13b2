"""Plans under a limit on the sample rate, which the kernel lowers by itself when interrupts take too long."""

import pytest

from hrrd.capture.planner import Planner
from hrrd.config.capture import CaptureOptions
from hrrd.errors import PerfError, UsageError


@pytest.fixture
def planner(monkeypatch, may_count_kernel):
    monkeypatch.setattr("hrrd.capture.planner.max_sample_rate", lambda: 250)
    return Planner()


@pytest.mark.parametrize("rate", [{"frequency_hz": 499}, {"period": 1_000_000}])
def test_a_rate_above_the_limit_is_refused_at_the_start_and_lowered_later(planner, rate):
    with pytest.raises(UsageError, match="limit of 250 Hz"):
        planner.check(CaptureOptions(**rate))
    lowered = planner.plan(CaptureOptions(**rate), "threads")
    assert lowered.period == lowered.info.period == 4_000_000
    assert "perf_event_max_sample_rate" in lowered.rate_problem


@pytest.mark.parametrize("strategy", ["counting", "procfs"])
def test_without_samples_the_limit_does_not_apply(planner, strategy):
    planner.check(CaptureOptions(frequency_hz=499, strategy=strategy))
    assert planner.plan(CaptureOptions(frequency_hz=499), strategy).rate_problem is None


def test_once_the_daemon_runs_no_failure_to_plan_is_a_usage_error(planner):
    with pytest.raises(PerfError, match="no-such-event"):
        planner.plan(CaptureOptions(events=("no-such-event",)))
