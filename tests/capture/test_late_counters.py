"""A thread goes on running while its own counters are being opened."""

import mmap
import os
import resource
import threading
import time

import pytest

from hrrd.capture.events.host_mappings import HostMappingCache
from hrrd.capture.events.registry import EventRegistry
from hrrd.capture.events.thread_counters import ThreadCounters
from hrrd.capture.planner import make_plan
from hrrd.capture.rings.ring_set import RingSet
from hrrd.capture.strategies.base import StrategyContext
from hrrd.capture.strategies.table import StrategyTable
from hrrd.capture.tasks import thread as thread_module
from hrrd.capture.tasks.table import ProcessTable
from hrrd.config.capture import CaptureOptions
from hrrd.host.costs import CostLedger
from hrrd.host.system import System
from hrrd.stacks.client.maps import MappedFiles

PAGES = 2000


def take_faults():
    with mmap.mmap(-1, PAGES * mmap.PAGESIZE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(PAGES)


def in_a_round(strategy, process):
    strategy.account(process, time.monotonic_ns(), last=False)


def while_attaching(strategy, process):
    strategy.cover_thread(process, threading.get_native_id())


@pytest.mark.parametrize(("name", "open_counters"), [("fallback", in_a_round), ("counting", while_attaching)])
def test_faults_before_during_and_after_the_opening_are_counted_once(
    monkeypatch, may_count_kernel, name, open_counters
):
    class SlowCounters(ThreadCounters):
        def __init__(self, *args, **options):
            take_faults()
            super().__init__(*args, **options)
            take_faults()

    monkeypatch.setattr(thread_module, "ThreadCounters", SlowCounters)
    system, plan = System(), make_plan(CaptureOptions(strategy=name))
    registry = EventRegistry(RingSet(), system.clock)
    table = ProcessTable(system, MappedFiles(kernel_names=False), HostMappingCache(system.procfs, registry.fds))
    strategies = StrategyTable(StrategyContext(table, registry, system, CostLedger()))
    process, strategy = table.add_running(system.procfs.stat(os.getpid()), plan, 0), strategies.create(plan, None)
    strategies.join(process, strategy)
    thread = table.add_thread(process, threading.get_native_id(), "test", 0, None)
    open_counters(strategy, process)
    assert thread.has_counters
    take_faults()
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    strategy.retire_all(process, time.monotonic_ns())
    faults = sum(row.deltas[[c.info.name for c in plan.counters].index("page-faults")] for row in process.batch.counts)
    assert faults == pytest.approx(usage.ru_minflt + usage.ru_majflt, abs=PAGES // 20)
