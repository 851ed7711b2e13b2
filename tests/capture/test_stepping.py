"""A recorder that is stepped by hand, so that things happen at chosen moments of a step."""

import mmap
import os
import time

import pytest

from hrrd.archive.write.store import Store
from hrrd.archive.write.writer import WriterOptions
from hrrd.capture import attacher, recorder
from hrrd.capture.events import event_set as attachment
from hrrd.capture.events import plan
from hrrd.capture.output import router as filing
from hrrd.capture.output.metadata import Describer
from hrrd.capture.rings.ring_set import RING_BYTES, RingSet
from hrrd.capture.tasks import thread as ledger
from hrrd.config.capture import CaptureOptions
from hrrd.gpu.monitor import GpuMonitor
from hrrd.host.cpus import online_cpus
from hrrd.host.procfs import Procfs
from tests.running import ask
from tests.support import report, wait_for


@pytest.fixture
def attached(tmp_path, monkeypatch):
    """Makes a recorder of a process's every 50th fault, each of whose steps files a batch."""
    monkeypatch.setattr(recorder, "_FLUSH_NS", 0)
    monkeypatch.setattr(attacher, "_SETTLE_NS", 0)

    def attach(target, max_bytes=None, **options):
        describer, rings = Describer(Procfs(), {}, (), trust_environment=False), RingSet(max_bytes=max_bytes)
        made = recorder.Recorder(Store(str(tmp_path), WriterOptions()), GpuMonitor(), describer, rings, roll_up=False)
        chosen = CaptureOptions(**{"events": ("page-faults:u",), "period": 50, "stacks": "fp", **options})
        made.open_folder(made.attach(Procfs().stat(target.pid), made.new_attachment(plan.Plan.make(chosen))))
        made.step()
        return made

    return attach


def test_samples_outlive_their_events_however_long_a_step_takes(tmp_path, workload, spawn, attached, monkeypatch):
    monkeypatch.setattr(attachment, "_ID_GRACE_NS", 0)  # as if the step took longer than that
    target = spawn(workload, "crowd", 20, 1000, ready=True)
    wait_for(lambda: len(Procfs().tids(target.pid)) == 22, "the threads")
    capturing = attached(target)
    capturing.after_drain = lambda: target.returncode is None and target.communicate("\n")
    capturing.step()
    capturing.close()
    [process] = report(tmp_path)["processes"]
    assert sum(thread["samples"] >= 10 for thread in process["threads"]) == 20


@pytest.mark.parametrize("wakes", [True, False])
def test_a_loss_is_told_to_a_process_that_has_just_woken_and_not_to_a_sleeper(
    tmp_path, workload, spawn, attached, wakes
):
    target = spawn(workload, "obey", ready=True)
    capturing = attached(target)
    wait_for(lambda: capturing.step() or not capturing.processes[target.pid].has_run, "it to be seen asleep")
    if wakes:
        ask(target, 1)
    capturing.rings.spoilt = True
    capturing.close()
    [process] = report(tmp_path)["processes"]
    assert len(process["gaps"]) == wakes


@pytest.mark.parametrize("has_room", [True, False])
def test_exit_records_are_read_whether_or_not_they_have_rings_of_their_own(
    tmp_path, workload, spawn, attached, has_room
):
    target = spawn(workload, "forks", 1, 20, ready=True)
    capturing = attached(target, (1 + has_room) * (RING_BYTES + mmap.PAGESIZE) * len(online_cpus()))
    chosen = capturing.attachments[0].plan
    assert bool(capturing.rings.for_exits) == (has_room and chosen.has_one_exit_record)
    assert not capturing.rings.shortage
    target.communicate("\n\n")
    capturing.close()
    children = [process for process in report(tmp_path)["processes"] if process["parent_pid"] == target.pid]
    assert chosen.loses_exits or children[0]["counters"]["task-clock"] > 19e6  # it has too few faults for a sample


def test_a_ring_that_fills_during_a_drain_is_known_to_have_overflowed(workload, spawn, attached):
    target, cpu = spawn(workload, "obey", ready=True), min(os.sched_getaffinity(0))
    os.sched_setaffinity(target.pid, {cpu})
    capturing = attached(target, max_bytes=1, events=("task-clock:u",), period=1_000_000)
    ring = capturing.rings.by_cpu[cpu]
    while ring.peek()[1] < ring.size // 3:
        ask(target, 5)

    def fill(records):
        while ring.peek()[1] < ring.size - 512:
            ask(target, 20)

    capturing.rings.drain(fill, None)
    assert capturing.rings.overflowed
    capturing.close()


def test_every_descriptor_of_an_event_or_a_ring_is_in_the_budget(workload, spawn, attached):
    def held():
        with os.scandir("/proc/self/fd") as entries:
            return sum("[perf_event]" in link or "[pidfd]" in link for link in map(os.readlink, entries))

    target, before = spawn(workload, "late", ready=True), held()
    capturing = attached(target)
    assert capturing.descriptors.used == held() - before + filing.DESCRIPTORS_FOR_A_FOLDER
    capturing.close()


def test_a_thread_that_ends_while_its_meter_is_opened_keeps_what_its_samples_show(
    tmp_path, workload, spawn, attached, monkeypatch
):
    monkeypatch.setattr(plan, "has_exit_records", lambda: False)
    monkeypatch.setattr(ledger.Ledger, "note_exit_record", lambda *_: None)
    target = spawn(workload, "late", 1000, ready=True)
    capturing = attached(target, strategy="fallback")
    open_meter = ledger.Ledger.open_meter

    def preempted(self, descriptors):
        assert ask(target) == "faulted\n"
        open_meter(self, descriptors)
        assert self.has_meter and ask(target) == "joined\n"
        wait_for(lambda: Procfs().tids(target.pid) == [target.pid], "the thread to be gone")
        opened.append(self.thread.tid)

    opened = []
    monkeypatch.setattr(ledger.Ledger, "open_meter", preempted)
    assert ask(target) == "born\n"
    wait_for(lambda: capturing.step() or opened, "the meter")
    capturing.close()
    [process] = report(tmp_path)["processes"]
    [thread] = [thread for thread in process["threads"] if thread["tid"] in opened]
    assert thread["counters"]["page-faults:u"] == 50 * thread["samples"] > 500


def test_a_process_that_is_ignored_with_waits_pending_is_forgotten_at_its_exit(workload, spawn, attached):
    target = spawn(workload, "obey", ready=True)
    capturing = attached(target, off_cpu=True)
    process = capturing.processes[target.pid]
    wait_for(lambda: ask(target, 1) and (capturing.drain() or process.waits.awaits_stacks), "a wait")
    capturing.upkeep.wants = lambda _: False
    capturing.upkeep.ignore(process, time.monotonic_ns())
    target.communicate()
    wait_for(lambda: capturing.step() or not capturing.processes, "it to be forgotten", timeout=10)
    capturing.close()
