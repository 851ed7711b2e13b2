"""A recorder on the real kernel that is stepped by hand, so that things happen at chosen moments of a step."""

import contextlib
import gc
import mmap
import os
import resource
from pathlib import Path

import pytest

from hrrd.archive import open_archive
from hrrd.archive.write.store import Store
from hrrd.capture import attacher, planner, recorder
from hrrd.capture.events import registry
from hrrd.capture.interfaces import Policy
from hrrd.capture.output.router import FDS_FOR_A_FOLDER
from hrrd.capture.rings.ring_set import RING_BYTES, RingSet
from hrrd.capture.tasks.thread import ThreadState
from hrrd.config.capture import CaptureOptions
from hrrd.gpu.monitor import GpuMonitor
from hrrd.host.cpus import online_cpus
from hrrd.host.procfs import Procfs
from hrrd.host.system import System
from hrrd.sinks.archive import ArchiveSink
from hrrd.stacks.client.unwinder import Unwinder
from tests.running import ask
from tests.support import descriptors, report, wait_for


@pytest.fixture
def attached(tmp_path, monkeypatch):
    """Makes a recorder of a process's every 50th fault, each of whose steps is a round."""
    monkeypatch.setattr(recorder, "ROUND_NS", 0)
    monkeypatch.setattr(attacher, "SETTLE_NS", 0)

    def attach(target, rings=None, policy=None, **options):
        sink, rings = ArchiveSink(Store(str(tmp_path)), Procfs()), RingSet() if rings is None else rings
        made = recorder.Recorder(System(), rings, GpuMonitor(), [sink], policy or Policy())
        chosen = CaptureOptions(**{"events": ("page-faults:u",), "period": 50, "stacks": "fp", **options})
        made.open_folder(made.attach(Procfs().stat(target.pid), made.new_strategy(planner.make_plan(chosen))))
        made.step()
        return made

    return attach


def test_samples_outlive_their_events_however_long_a_step_takes(tmp_path, workload, spawn, attached, monkeypatch):
    class EndsItMidRound(Policy):
        is_armed = False

        def wants(self, process, strategy):
            if self.is_armed and target.returncode is None:
                target.communicate("\n")
            return True

    monkeypatch.setattr(registry, "ID_GRACE_NS", 0)  # as if the step took longer than that
    target, policy = spawn(workload, "crowd", 20, 1000, ready=True), EndsItMidRound()
    wait_for(lambda: len(Procfs().tids(target.pid)) == 22, "the threads")
    capturing = attached(target, policy=policy)
    policy.is_armed = True
    capturing.judge_again(capturing.processes[target.pid])
    capturing.step()
    assert target.returncode == 0
    capturing.close()
    [process] = report(tmp_path)["processes"]
    assert sum(thread["samples"] >= 10 for thread in process["threads"]) == 20


@pytest.mark.parametrize("has_room", [True, False])
def test_exit_records_are_read_whether_or_not_they_have_rings_of_their_own(
    tmp_path, workload, spawn, attached, has_room
):
    target = spawn(workload, "forks", 1, 20, ready=True)
    rings = RingSet(max_bytes=(1 + has_room) * (RING_BYTES + mmap.PAGESIZE) * len(online_cpus()))
    capturing = attached(target, rings)
    chosen = capturing.processes[target.pid].plan
    assert bool(rings.for_exits) == (has_room and chosen.has_one_exit_record)
    assert not rings.shortage
    target.communicate("\n\n")
    capturing.close()
    children = [process for process in report(tmp_path)["processes"] if process["parent_pid"] == target.pid]
    assert chosen.loses_exits or children[0]["counters"]["task-clock"] > 19e6  # it has too few faults for a sample


def test_a_ring_that_fills_during_a_drain_is_known_to_have_overflowed(workload, spawn, attached):
    target, cpu, rings = spawn(workload, "obey", ready=True), min(os.sched_getaffinity(0)), RingSet(max_bytes=1)
    os.sched_setaffinity(target.pid, {cpu})
    capturing = attached(target, rings, events=("task-clock:u",), period=1_000_000)
    ring = rings.by_cpu[cpu]
    while ring.peek()[1] < ring.size // 3:
        ask(target, 5)

    def fill(records):
        while ring.peek()[1] < ring.size - 512:
            ask(target, 20)

    assert rings.drain(fill, None).overflowed
    capturing.close()


def test_every_descriptor_of_an_event_or_a_ring_is_in_the_budget(workload, spawn, attached):
    def held():
        return sum("[perf_event]" in link or "[pidfd]" in link for link in descriptors())

    gc.collect()  # so that what earlier tests left open is not closed between the two counts
    target, before = spawn(workload, "late", ready=True), held()
    capturing = attached(target)
    assert capturing.counts().descriptors == held() - before + FDS_FOR_A_FOLDER
    capturing.close()


def test_a_thread_that_ends_while_its_counters_are_opened_keeps_what_its_samples_show(
    tmp_path, workload, spawn, attached, monkeypatch
):
    monkeypatch.setattr(planner, "has_exit_records", lambda: False)
    monkeypatch.setattr(ThreadState, "note_exit_record", lambda *_: None)
    target = spawn(workload, "late", 1000, ready=True)
    capturing = attached(target, strategy="fallback")
    open_counters = ThreadState.open_counters

    def preempted(self, fds):
        assert ask(target) == "faulted\n"
        open_counters(self, fds)
        assert self.has_counters and ask(target) == "joined\n"
        wait_for(lambda: Procfs().tids(target.pid) == [target.pid], "the thread to be gone")
        opened.append(self.thread.tid)

    opened = []
    monkeypatch.setattr(ThreadState, "open_counters", preempted)
    assert ask(target) == "born\n"
    wait_for(lambda: capturing.step() or opened, "the counters")
    capturing.close()
    [process] = report(tmp_path)["processes"]
    [thread] = [thread for thread in process["threads"] if thread["tid"] in opened]
    assert thread["counters"]["page-faults:u"] == 50 * thread["samples"] > 500


def test_a_doubled_ring_is_drained_while_it_has_the_room_of_an_ordinary_one(workload, spawn, attached):
    ordinary, target, cpu = 32 << 10, spawn(workload, "obey", ready=True), min(os.sched_getaffinity(0))
    os.sched_setaffinity(target.pid, {cpu})
    rings = RingSet(ordinary, doubled=True)
    capturing = attached(target, rings, events=("task-clock:u",), period=1_000_000)
    ring = rings.by_cpu[cpu]
    while ring.peek()[1] < ring.size // 4:
        ask(target, 2)
    assert ring.size == 2 * ordinary and not rings.needs_drain([ring])
    while ring.peek()[1] < ring.size // 2:
        ask(target, 2)
    capturing.on_wake_up([ring])
    assert ring.peek()[1] < ring.size // 4
    capturing.close()


@pytest.mark.parametrize(
    ("ulimit", "max_locked_memory", "sizes"),
    [(None, None, (2, 4)), (5, 6, (2, 2)), (4, 4, (2, 1)), (3, None, (1, 1)), (None, 3, (1, 1))],
)
def test_a_daemon_enlarges_its_rings_only_if_the_others_fit_too(monkeypatch, ulimit, max_locked_memory, sizes):
    monkeypatch.setattr(planner, "online_cpus", lambda: [0, 1])
    ring_for_each_cpu = 2 * RING_BYTES
    limit = ulimit * ring_for_each_cpu if ulimit else resource.RLIM_INFINITY
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    rings = planner.rings_for_any_plan(max_locked_memory and max_locked_memory * ring_for_each_cpu)
    with contextlib.closing(rings):
        rings.open([0], for_waits=True)
        assert (rings.by_cpu[0].size / RING_BYTES, rings.for_waits[0].size / RING_BYTES) == sizes


@pytest.mark.parametrize(
    ("age_s", "rounds", "sent"),
    [
        (60, [False, True, False], [True, False, True]),
        (60, [False, True, True, True], [True, False, True, True]),
        (1, [False, True, False], [True, True, True]),
    ],
)
def test_the_stacks_of_an_old_process_wait_for_one_step_at_most(
    workload, spawn, attached, monkeypatch, age_s, rounds, sent
):
    target, flushes = spawn(workload, "obey", ready=True), []
    capturing = attached(target, events=("task-clock:u",), period=1_000_000, stacks="full")
    process, stacks = capturing.processes[target.pid], capturing._sources.stacks
    with monkeypatch.context() as patch:
        patch.setattr(Unwinder, "flush", lambda _: flushes.append(True))
        ask(target, 10)
        capturing.drain()
        assert stacks.is_pending(process)
        for is_round, is_sent in zip(rounds, sent, strict=True):
            flushes.clear()
            stacks.send(process.start_ns + age_s * 10**9, is_round=is_round)
            assert bool(flushes) == is_sent
    capturing.close()


@pytest.mark.parametrize("stacks", ["full", "fp"])
def test_a_wait_that_began_just_before_the_detach_has_its_named_stack(
    tmp_path, workload, spawn, attached, privileged, stacks
):
    target = spawn(workload, "obey", ready=True)
    capturing = attached(target, events=("task-clock",), period=10**7, stacks=stacks, off_cpu=True, waits="exact")
    ask(target, 1)
    wait_for(lambda: "pipe" in Path(f"/proc/{target.pid}/wchan").read_text(), "its next read")
    capturing.close()
    with open_archive(tmp_path) as archive:
        [process] = archive.processes()
        waits = process.waits()
        last = waits.stacks[waits.stack[waits.time_ns.argmax()]]
    assert any("read" in (name or "") for name, path, _ in last if "libc" in path)
