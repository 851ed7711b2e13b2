"""Calls that never return, and threads that fail."""

import contextlib
import gc
import os
import threading
import time
import weakref

import pytest

from hrrd.host import blocking_reads, threads
from hrrd.host.blocking_reads import BlockedError, BlockingReads
from hrrd.host.procfs import Procfs
from hrrd.stacks.client.fair_queue import FairQueue, NamingJob
from tests.support import wait_for


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


def test_a_blocked_key_takes_one_thread_until_its_call_returns(gate):
    reads = BlockingReads(0.01)
    for _ in range(3):
        with pytest.raises(BlockedError):
            reads.call("stuck", gate.wait)
    assert reads.blocked_count == 1 and reads.call("other", lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        reads.call("other", lambda: 1 / 0)
    gate.set()
    wait_for(lambda: not reads.blocked_count, "the call to return")
    assert reads.call("stuck", gate.wait)


def test_an_error_does_not_keep_the_callers_variables_alive():
    """Those of a drain are views of a ring, which cannot be unmapped while they last."""
    reads = BlockingReads(1)

    def caller():
        variable = {1}
        with contextlib.suppress(ZeroDivisionError):
            reads.call("key", lambda: 1 / 0)
        return weakref.ref(variable)

    gc.disable()
    try:
        variable = caller()
        wait_for(lambda: variable() is None, "it to be freed", timeout=10)
    finally:
        gc.enable()


def test_a_call_that_computes_is_not_given_up():
    def compute():
        while time.thread_time() < 0.2:
            pass
        return True

    assert BlockingReads(0.04, 0.01).call("slow", compute)


def test_one_owner_cannot_take_all_threads_and_all_cannot_take_more(gate, monkeypatch):
    monkeypatch.setattr(blocking_reads, "MAX_BLOCKED", 5)
    monkeypatch.setattr(blocking_reads, "MAX_BLOCKED_FOR_AN_OWNER", 2)
    reads, counts = BlockingReads(0.01), []
    for owner in "abc":
        assert reads.call((owner, "healthy"), lambda: True, owner.upper)
        for number in range(4):
            with pytest.raises(BlockedError):
                reads.call((owner, number), gate.wait, owner.upper)
        counts.append(reads.blocked_count)
    assert counts == [2, 4, 5]


def test_a_stat_that_blocks_hides_no_other_process(tmp_path):
    """A FIFO stands in for the exec lock, which the kernels that the tests run on do not all hold for long."""
    for pid in (1, 2):
        (tmp_path / f"{pid}/task").mkdir(parents=True)
    os.mkfifo(tmp_path / "1/stat")
    (tmp_path / "2/stat").write_text("2 (healthy) S" + " 1" * 49)
    procfs = Procfs(tmp_path, BlockingReads(0.2))
    assert [stat and stat.comm for stat in procfs.stat_of_each([1, 2])] == [None, "healthy"]
    (tmp_path / "1/stat").write_text("")
    wait_for(lambda: not procfs.blocked_reads, "the reads to return")


def test_a_supervised_thread_is_reported_and_runs_again(monkeypatch, expect_fault):
    monkeypatch.setattr(threads, "_RESTART_AFTER_S", 0)
    divisors, results = [1, 0], []
    threads.start_supervised("test", lambda: results.append(1 / divisors.pop())).join(60)
    assert results == [1] and "the thread test: ZeroDivisionError" in expect_fault()


def test_names_go_first_to_those_who_cost_little_and_the_others_wait_for_the_budget(system):
    queue, done = FairQueue(system.clock.now_s), []
    queue.limit_cpu(0.05)

    def run_all(*jobs):
        for pid, is_for_perf_map, cost_s in jobs:
            queue.put(NamingJob(pid, is_for_perf_map, 1, lambda pid=pid, cost_s=cost_s: done.append(pid) or cost_s))
        done.clear()
        while queue.run_one(0):
            pass
        return done

    assert run_all(*[(1, False, 3)] * 3, (2, False, 0.01), (2, False, 0.01)) == [1, 2, 2, 1]
    assert run_all((3, True, 1), (4, False, 0.01)) == [4] and queue.frames == 2
    system.clock.ns += 100 * 10**9
    assert run_all() == [3, 1] and queue.wait_until_empty(0)
