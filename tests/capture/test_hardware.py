"""Hardware counters. A machine without a PMU cannot give real ones, so the system call is redirected here."""

import os
import signal

import pytest

from hrrd.capture.events.thread_counters import ThreadCounters
from hrrd.capture.planner import make_plan
from hrrd.capture.tasks.thread import ThreadState
from hrrd.config.capture import CaptureOptions
from hrrd.perf import EventType, event
from hrrd.perf.abi import Software
from hrrd.records import Thread
from tests.running import ask
from tests.support import require


@pytest.fixture
def hybrid(tmp_path, monkeypatch, may_count_kernel):
    """Two PMUs of one CPU each, on which cycles count as a clock does and instructions open but stay at zero."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    require(len(cpus) == 2, "needs two CPUs")
    for name, pmu_type, cpu in (("cpu_core", 40, cpus[0]), ("cpu_atom", 41, cpus[1])):
        (folder := tmp_path / "bus/event_source/devices" / name).mkdir(parents=True)
        (folder / "type").write_text(f"{pmu_type}\n")
        (folder / "cpus").write_text(f"{cpu}\n")
    real = event._perf_event_open

    def redirected(attr, pid, cpu, group_fd, flags):
        if attr.type == EventType.HARDWARE:
            home = cpus[(attr.config >> 32) - 40]
            assert cpu in (home, -1)
            stand_in = Software.DUMMY if attr.config & 0xFF else Software.CPU_CLOCK
            return real(attr.replace(type=EventType.SOFTWARE, config=stand_in), pid, home, group_fd, flags)
        return real(attr, pid, cpu, group_fd, flags)

    monkeypatch.setattr(event, "_perf_event_open", redirected)
    return make_plan(CaptureOptions(), sys_root=tmp_path), cpus


def test_only_counters_that_really_count_are_chosen(hybrid):
    plan, cpus = hybrid
    assert plan.info.counters[-1].name == "cycles"
    assert "never counts" in plan.absent["instructions"]
    assert [plan.members(cpu, on_exec=False)[-1][1].config >> 32 for cpu in cpus] == [40, 41]


def test_time_on_the_other_kind_of_core_is_not_taken_for_multiplexing(hybrid, workload, spawn):
    plan, cpus = hybrid
    target = spawn(workload, "obey", ready=True)
    counters = ThreadCounters(plan, target.pid)
    for cpu, milliseconds in zip(cpus, (50, 150), strict=True):
        os.sched_setaffinity(target.pid, {cpu})
        ask(target, milliseconds)
    target.send_signal(signal.SIGKILL)
    target.wait()
    totals = counters.read()
    counters.close()
    assert totals[-1] == pytest.approx(totals[0], rel=0.03)
    assert counters.running_ns == pytest.approx(counters.enabled_ns, rel=0.03)


def test_multiplexed_exit_records_are_scaled_and_keep_their_share(hybrid):
    plan, _ = hybrid
    cycles = len(plan.counters) - 1
    thread = ThreadState(Thread(7, "t"), plan, 0, 0)
    thread.note_exit_record(0, {0: 100, cycles: 300}, enabled_ns=1000, running_ns=100)
    thread.note_exit_record(1, {0: 150, cycles: 200}, enabled_ns=1000, running_ns=150)
    counts = thread.take(5000)
    assert (counts.deltas[0], counts.deltas[cycles], counts.enabled_ns, counts.running_ns) == (1000, 2000, 1000, 250)
