"""A thread goes on running while its meter is being opened."""

import mmap
import os
import resource
import threading
import time

import pytest

from hrrd.capture.attacher import Attacher
from hrrd.capture.events.event_set import Attachment, Wiring
from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.events.plan import Plan
from hrrd.capture.events.thread_counters import ThreadCounters
from hrrd.capture.tasks import thread as ledger
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.tracker import Tracker
from hrrd.config.capture import CaptureOptions
from hrrd.host.procfs import Procfs

PAGES = 2000


def take_faults():
    with mmap.mmap(-1, PAGES * mmap.PAGESIZE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(PAGES)


def in_a_round(process, descriptors):
    process.open_meters(time.monotonic_ns(), Procfs(), descriptors)


def while_attaching(process, descriptors):
    tracker = Tracker(Procfs(), None, Wiring(None, descriptors), None)
    Attacher(tracker, Procfs(), descriptors, drain=lambda: None).reattach(process)


@pytest.mark.parametrize(("strategy", "open_meters"), [("fallback", in_a_round), ("counting", while_attaching)])
def test_faults_before_during_and_after_the_opening_are_counted_once(monkeypatch, strategy, open_meters):
    class SlowMeter(ThreadCounters):
        def __init__(self, *args, **options):
            take_faults()
            super().__init__(*args, **options)
            take_faults()

    monkeypatch.setattr(ledger, "Meter", SlowMeter)
    plan, descriptors = Plan.make(CaptureOptions(strategy=strategy)), FdBudget()
    process = CapturedProcess(os.getpid(), 0, 0, "test", Attachment(plan, Wiring(None, descriptors)), None, 0)
    thread = process.add_thread(threading.get_native_id(), "test", 0, None)
    open_meters(process, descriptors)
    assert thread.has_meter
    take_faults()
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    counted = dict(zip((c.info.name for c in plan.counters), thread.take(time.monotonic_ns()).deltas, strict=True))
    for each in process.threads.values():
        each.close(descriptors)
    assert counted["page-faults"] == pytest.approx(usage.ru_minflt + usage.ru_majflt, abs=PAGES // 20)
