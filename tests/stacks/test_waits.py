"""Time off the CPU."""

import os
import subprocess
import sys

import pytest

from tests.running import attach, overflows, record
from tests.support import NOBODY, OTHER_USER, as_user, hrrd, report, require

pytestmark = pytest.mark.usefixtures("privileged")


def assert_slept(process, name, printed, stolen_ns, rel=0.04):
    """Compares the time asleep in a function with the workload's own figure, which holds on a busy host too."""
    slept = {row["name"]: row["total_slept_ns"] for row in process["off_cpu"]["functions"]}
    assert slept[name] == pytest.approx(int(printed), abs=rel * int(printed) + stolen_ns)


@pytest.mark.parametrize(
    "options", [(), ("--strategy", "fallback"), ("--waits", "sampled", "-F", 19), ("--stack-size", "8K")]
)
def test_sleeping_seventy_percent(tmp_path, shapes, options, stolen_ns):
    [process], printed = record(tmp_path, "--off-cpu", *options, "--", shapes, "asleep", 100, 1500, 0)
    assert_slept(process, "dozing", printed, stolen_ns())
    assert "dozing" in hrrd("report", tmp_path / "out").stdout


@pytest.mark.slow
def test_many_short_waits_are_not_blamed_for_a_long_one(tmp_path, shapes, stolen_ns):
    [process], printed = record(tmp_path, "--off-cpu", "--waits", "sampled", "--", shapes, "asleep", 20, 3000, 10)
    assert_slept(process, "dozing", printed, stolen_ns(), rel=0.07)


POLLER = """\
import select, threading, time
def poll():
    while True:
        select.select([], [], [], 0.01)
def start_up():
    select.select([], [], [], 0.2)
def nap():
    start_ns = time.monotonic_ns()
    for _ in range(7):
        time.sleep(0.2)
    print(time.monotonic_ns() - start_ns)
for _ in range(3):
    threading.Thread(target=poll, daemon=True).start()
time.sleep(1)
start_up()
nap()
time.sleep(1)
"""


def test_a_long_wait_has_its_own_stack_beside_threads_that_poll(tmp_path, stolen_ns):
    flags = ("--off-cpu", "--waits", "sampled", "-F", 19)
    [process], printed = record(tmp_path, *flags, "--", sys.executable, "-c", POLLER)
    assert_slept(process, "nap", printed, stolen_ns(), rel=0.09)  # a sampling period is 4%, and a whole wait 14%


@pytest.mark.slow
def test_waits_are_fair_with_cap_perfmon_alone(serve, spawn, shapes, stolen_ns):
    target = spawn(*as_user(OTHER_USER), "sh", "-c", f"read go; exec {shapes} asleep 200 3000 10")
    daemon = serve("--pid", target.pid, "--off-cpu", prefix=as_user(NOBODY, "perfmon"))
    daemon.wait_for_capture(target.pid)
    printed, _ = target.communicate("\n")
    [process] = daemon.finish()
    assert_slept(process, "dozing", printed, stolen_ns(), rel=0.07)


def test_preemption_is_told_from_sleep(tmp_path, shapes, spawn):
    pinned = ["taskset", "-c", min(os.sched_getaffinity(0))]
    spawn(*pinned, "sh", "-c", "while :; do :; done")
    [process], _ = record(tmp_path, "--off-cpu", "--", *pinned, shapes, "leaf", 800)
    assert process["off_cpu"]["preempted_ns"] > 0.3e9 > 3 * process["off_cpu"]["slept_ns"]
    assert process["off_cpu"]["functions"][0]["name"] == "leaf"


def test_a_thread_that_sleeps_all_along_gets_a_stack_by_a_direct_read(tmp_path, workload, spawn):
    target = spawn(workload, "obey", ready=True)
    assert attach(spawn, tmp_path / "out", target.pid, "--off-cpu", "-d", 2).wait() == 0
    [process] = report(tmp_path / "out")["processes"]
    assert process["off_cpu"]["slept_ns"] == pytest.approx(process["end_ns"] - process["start_ns"], rel=0.05)
    assert_slept(process, "main", process["off_cpu"]["slept_ns"], 0)


def test_a_storm_of_switches_is_limited_and_costs_no_samples(tmp_path, shapes):
    pinned = ["taskset", "-c", min(os.sched_getaffinity(0))]
    [process], _ = record(tmp_path, "--off-cpu", "--waits", "sampled", "--", *pinned, shapes, "ping-pong", 1500)
    assert "only part of the time" in str(process["sources"])
    assert not overflows(process) and process["unsampled_ns"] < 0.4 * process["counters"]["task-clock"]


def test_an_ordinary_user_gets_the_time_and_the_reason_for_no_stacks(shared_path, shapes, stolen_ns):
    require(
        subprocess.check_output(["cat", "/proc/sys/kernel/perf_event_paranoid"]).strip() == b"2", "paranoid is not 2"
    )
    [process], printed = record(shared_path, "--off-cpu", "--", shapes, "asleep", 100, 1000, 0, prefix=as_user(NOBODY))
    assert_slept(process, "[unknown]", printed, stolen_ns())
    assert "CAP_PERFMON" in str(process["sources"])


@pytest.mark.slow
def test_cgroup_events_follow_waits_too(serve, cgroup, shapes, spawn, stolen_ns):
    group = cgroup()
    daemon = serve("--cgroup", group.path, "--off-cpu")
    target = spawn(*group.enter, shapes, "asleep", 200, 5000, 0)
    printed, _ = target.communicate()
    [process] = [p for p in daemon.finish() if p["pid"] == target.pid]
    assert process["capture"]["strategy"] == "cgroup"
    assert_slept(process, "dozing", printed, stolen_ns(), rel=0.07)
