"""Checks of what becomes of an event at a clone, a fork and an exec. A task has the event if its faults are sampled."""

from __future__ import annotations

import mmap
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from hrrd.doctor.selftest.trial import THREADS, Check, Trial, expect
from hrrd.perf import Group, ReadFormat, Ring, Sample, SampleType, parse_event

_CHILDREN = 30
_PAGES = 50
_RING_BYTES = 128 << 10
# Says that it runs, waits, and takes faults.
_PROGRAM = "import posix; posix.write(1, b'.'); posix.read(0, 1); b'x' * (1 << 20)"


def _take_faults(pages: int = _PAGES) -> None:
    with mmap.mmap(-1, pages * mmap.PAGESIZE) as memory:
        for page in range(pages):
            memory[page * mmap.PAGESIZE] = 1


class _FaultSampler:
    """Samples every fault of this thread and its heirs. That takes a ring for each CPU, so it keeps to two."""

    def __init__(self, trial: Trial, *, on: bool = True, values: bool = False, **fields: int) -> None:
        cpus = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, cpus)
        leader = trial.attr(parse_event("minor-faults"), inherit=1, sample_period=1, **fields)
        leader = leader.replace(disabled=1, sample_type=SampleType.TID | SampleType.CPU | SampleType.READ * values)
        # The member counts a fault at its start and the leader at its end, so a sample holds it in both.
        members = [trial.attr(parse_event("page-faults"), inherit=1, **fields)] if values else []
        self.groups = [Group([leader, *members], cpu=cpu) for cpu in cpus]
        self._rings = [Ring(group.leader, max(1, _RING_BYTES // mmap.PAGESIZE)) for group in self.groups]
        self.switch(on=on)

    def switch(self, *, on: bool) -> None:
        for group in self.groups:
            if on:
                group.leader.enable()
            else:
                group.leader.disable()

    def samples(self) -> Iterator[Sample]:
        return (record for ring in self._rings for record in ring.records() if isinstance(record, Sample))

    def tids(self) -> set[int | None]:
        """The tasks that were sampled since the last call."""
        return {sample.tid for sample in self.samples()}

    def expect_own_event_works(self) -> None:
        self.tids()
        _take_faults()
        expect(os.getpid() in self.tids(), "the parent's own event stopped working")


class _Child:
    """A child process whose inherited event a check watches.

    Takes faults and waits. Then it execs, waits again, and takes more.
    """

    def __init__(self) -> None:
        (orders, self._orders), (self._answers, answers) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._orders)
                _take_faults()
                os.write(answers, b".")
                if os.read(orders, 1):
                    os.dup2(orders, 0)
                    os.dup2(answers, 1)
                    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _PROGRAM])
            finally:
                os._exit(1)
        os.close(orders)
        os.close(answers)
        self.wait()

    def go_on(self) -> None:
        os.write(self._orders, b".")

    def wait(self) -> None:
        expect(os.read(self._answers, 1), "a child ended too early")

    def has_answered(self) -> bool:
        os.set_blocking(self._answers, False)
        try:
            self.wait()
        except BlockingIOError:
            return False
        return True

    def exec(self) -> None:
        self.go_on()
        self.wait()

    def finish(self) -> None:
        self.go_on()
        expect(os.waitpid(self.pid, 0)[1] == 0, "a child failed")


def _fork_keeps(trial: Trial) -> str:
    sampler = _FaultSampler(trial, remove_on_exec=1)
    child = _Child()
    kept = child.pid in sampler.tids()
    child.exec()
    child.finish()
    expect(kept, "a forked child that had not exec'd lacked the event")
    return "a forked child keeps the event until it execs"


def _exec_removes(trial: Trial, *, enabled_first: bool) -> str:
    sampler = _FaultSampler(trial, remove_on_exec=1, on=enabled_first)
    child = _Child()
    child.exec()
    expect((child.pid in sampler.tids()) == enabled_first, "before its exec, the child's event was in the wrong state")
    sampler.switch(on=True)
    child.finish()
    expect(child.pid not in sampler.tids(), "the child still had the event after its exec")
    sampler.expect_own_event_works()
    return f"an event enabled {'before the fork' if enabled_first else 'after the exec'} is gone from the new program"


def _exec_while_toggled(trial: Trial) -> str:
    sampler = _FaultSampler(trial, remove_on_exec=1)
    children = [_Child() for _ in range(_CHILDREN)]
    execing: list[_Child] = []
    waiting, toggles = list(children), 0
    while waiting or execing:
        if waiting:
            execing.append(waiting.pop())
            execing[-1].go_on()
        sampler.switch(on=False)
        sampler.switch(on=True)
        toggles += 1
        execing = [child for child in execing if not child.has_answered()]
    sampler.tids()
    kept = 0
    for child in children:
        child.finish()
        if child.pid in sampler.tids():
            kept += 1
    expect(not kept, f"{kept} of {_CHILDREN} children still had the event after their exec")
    sampler.expect_own_event_works()
    return f"of {_CHILDREN} children that exec'd during {toggles:,} toggles none kept the event; the parent's works"


def _exec_enables(trial: Trial) -> str:
    sampler = _FaultSampler(trial, on=False, enable_on_exec=1)
    child = _Child()
    early = sampler.tids()
    child.exec()
    child.finish()
    expect(not early, "the event sampled before any exec")
    expect(sampler.tids() == {child.pid}, "the exec did not enable the event in the child, and only there")
    return "the event is silent before the exec and samples after it"


def _only_threads_inherit(trial: Trial) -> str:
    sampler = _FaultSampler(trial, inherit_thread=1)
    child = _Child()
    child.exec()
    child.finish()
    thread = threading.Thread(target=_take_faults)
    thread.start()
    thread.join()
    tids = sampler.tids()
    expect(thread.native_id in tids, "a new thread lacked the event")
    expect(child.pid not in tids, "a forked child had the event")
    return "a new thread gets the event and a forked child does not"


def _group_reads(trial: Trial) -> str:
    sampler = _FaultSampler(trial, values=True, read_format=ReadFormat.GROUP)
    together = threading.Barrier(THREADS)

    def work(rounds: int) -> None:
        for turn in range(THREADS):
            together.wait()  # so that the threads take turns on each CPU
            _take_faults(_PAGES // 2 if turn < rounds else 1)

    threads = [threading.Thread(target=work, args=(number + 1,)) for number in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sampler.switch(on=False)
    streams: dict[tuple[int | None, int | None], list[list[int]]] = defaultdict(list)
    for sample in sampler.samples():
        expect(sample.read and len(sample.read.counts) == 2, "a sample lacked the group's values")
        streams[sample.tid, sample.cpu].append(sample.read.values if sample.read else [])
    expect({thread.native_id for thread in threads} <= {tid for tid, _ in streams}, "a thread gave no samples")
    for (tid, _), rows in streams.items():
        expect([row[0] for row in rows] == list(range(1, len(rows) + 1)), f"thread {tid}'s values were not its own")
    sums = [sum(column) for column in zip(*(rows[-1] for rows in streams.values()), strict=True)]
    totals = [sum(column) for column in zip(*(group.read().values for group in sampler.groups), strict=True)]
    # A major fault after a thread's last sample is in the member's total only.
    unsampled = totals[1] - totals[0]
    expect(sums[0] == totals[0] and 0 <= totals[1] - sums[1] <= unsampled, f"threads sum to {sums}, not {totals}")
    return f"each of {THREADS} threads reads its own values, and they sum to the total of {totals[0]:,} faults"


_REMOVAL = ("remove_on_exec",)
CHECKS = {
    "remove_on_exec.fork": Check(_fork_keeps, _REMOVAL),
    "remove_on_exec.enabled_before_fork": Check(partial(_exec_removes, enabled_first=True), _REMOVAL),
    "remove_on_exec.enabled_after_exec": Check(partial(_exec_removes, enabled_first=False), _REMOVAL),
    "remove_on_exec.toggled": Check(_exec_while_toggled, _REMOVAL),
    "enable_on_exec": Check(_exec_enables),
    "inherit_thread": Check(_only_threads_inherit, ("inherit_thread",)),
    "group_reads": Check(_group_reads, ("inherited group reads",)),
}
