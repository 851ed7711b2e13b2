"""The running totals behind the series of processes and workloads, within a cap and with the dead dropped."""

from __future__ import annotations

import logging
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hrrd.capture.interfaces import CapturedProcess, Sink
from hrrd.host.allowance import Allowance
from hrrd.host.system import Clock
from hrrd.printable import printable
from hrrd.records import (
    CGROUP_THROTTLED,
    CPU_TIME,
    EXIT_REASONS,
    FIRST_CGROUP_PID,
    GPU_PROCESS_BUSY,
    MAIN_RUN_QUEUE_DELAY,
    OTHER_RUN_QUEUE_DELAY,
    RESIDENT,
    ROLLUP_TID,
    Batch,
    Note,
    exit_reason,
)

log = logging.getLogger(__name__)

WORKLOAD_LABELS = ("namespace", "pod", "pod_uid", "slurm_job", "slurm_sluid", "container", "unit")
OTHER = "[other]"
# Totals besides the counters. The space keeps each from being an event's name.
SAMPLES, LOST, CHILDREN_CPU, GPU_BUSY = " samples", " lost", " children", " gpu"
BLOCKED, RUN_QUEUE_DELAY, THROTTLED = " blocked", " run queue", " throttled"
_OF_SERIES = {
    MAIN_RUN_QUEUE_DELAY: RUN_QUEUE_DELAY,
    OTHER_RUN_QUEUE_DELAY: RUN_QUEUE_DELAY,
    CGROUP_THROTTLED: THROTTLED,
}
SERIES_FOR_A_WORKLOAD = 5
_SERIES_BESIDE_COUNTERS = 8
_SERIES_FOR_A_GPU_USER = 8
_SHARE_WITHOUT_A_GPU = 0.8
_REMEMBERED_WORKLOADS = 2000
_RENAMES_A_SECOND, _BURST_OF_RENAMES = 1 / 600, 3

Labels = tuple[str, ...]


@dataclass(eq=False)
class SeriesSet:
    """The totals of one process or workload. `totals` is replaced whole, so that a scrape's thread can read it."""

    labels: dict[str, str]
    cost: int
    """How many series it counts for."""
    totals: Counter[str] = field(default_factory=Counter)
    resident_bytes: int | None = None
    members: int = 0
    ended_s: float = 0.0

    def add(self, amounts: Counter[str]) -> None:
        totals = self.totals.copy()
        totals.update(amounts)
        self.totals = totals


class _Membership(NamedTuple):
    """The series that a process adds to, and the name and labels by which they were chosen."""

    comm: str
    labels: Mapping[str, str]
    own: SeriesSet
    workload: SeriesSet
    series_then: int
    """How many were in use. One that had no room looks again when there are fewer."""
    renames: Allowance
    """Each name takes series of its own, so past this allowance they keep the one that they have."""


class MetricTotals(Sink):
    """The sink that adds batches up for Prometheus. What does not fit under `max_series` goes to `[other]`."""

    def __init__(self, clock: Clock, max_series: int, grace_s: float) -> None:
        self.series = 0
        self.exits = dict.fromkeys(EXIT_REASONS, 0)
        self.processes: dict[tuple[int, str], SeriesSet] = {}
        self.workloads: dict[Labels, SeriesSet] = {}
        self.other_processes = SeriesSet({"pid": "other", "comm": OTHER}, 0)
        self.other_workloads = SeriesSet(dict.fromkeys(WORKLOAD_LABELS, "") | {"unit": OTHER}, 0)
        self._clock = clock
        self._living: dict[CapturedProcess, _Membership] = {}
        self._comms: dict[int, str] = {}
        self._former_names: OrderedDict[tuple[int, str], None] = OrderedDict()
        """The series that renames have left behind, which give way when there is no room."""
        self._dropped_workloads: OrderedDict[Labels, Counter[str]] = OrderedDict()
        self.set_limits(max_series, grace_s)

    def set_limits(self, max_series: int, grace_s: float) -> None:
        self._max_series, self._grace_s = max_series, grace_s

    def comm_of(self, pid: int) -> str | None:
        """The name of a living process that has series of its own."""
        return self._comms.get(pid)

    def write(self, process: CapturedProcess, batch: Batch) -> None:
        member = self._living.get(process)
        if member is None or self._should_join_again(process, member):
            member = self._join(process)
        own, with_children = _amounts(process, batch)
        member.own.add(own)
        member.workload.add(with_children)
        if member.own is not self.other_processes:
            residents = [reading.value for reading in batch.readings if reading.series is RESIDENT]
            member.own.resident_bytes = residents[-1] if residents else member.own.resident_bytes

    def end(self, process: CapturedProcess, end: Note) -> None:
        self._leave(process)
        if (reason := exit_reason(end.details)) and process.pid < FIRST_CGROUP_PID:
            self.exits[reason] += 1

    def sweep(self) -> None:
        """Drop the series that have been dead for the grace period."""
        ended_before_s = self._clock.now_s() - self._grace_s

        def is_due(series: SeriesSet) -> bool:
            return not series.members and series.ended_s <= ended_before_s

        for key in [key for key, series in self.processes.items() if is_due(series)]:
            self.series -= self.processes.pop(key).cost
            self._former_names.pop(key, None)
        for labels in [labels for labels, series in self.workloads.items() if is_due(series)]:
            dropped = self.workloads.pop(labels)
            self.series -= dropped.cost
            self._dropped_workloads[labels] = dropped.totals  # so that it does not fall, should it come back
            if len(self._dropped_workloads) > _REMEMBERED_WORKLOADS:
                self._dropped_workloads.popitem(last=False)

    def _should_join_again(self, process: CapturedProcess, member: _Membership) -> bool:
        if member.own is self.other_processes or member.workload is self.other_workloads:
            return self.series < member.series_then or member.labels != process.description.labels
        return member.labels != process.description.labels or (member.comm != process.comm and member.renames.left >= 1)

    def _join(self, process: CapturedProcess) -> _Membership:
        before, comm = self._living.get(process), process.comm
        renames = before.renames if before else Allowance(_RENAMES_A_SECOND, _BURST_OF_RENAMES, self._clock.now_s)
        self._leave(process)
        if before and before.comm != comm and before.own is not self.other_processes:
            if renames.left < 1:
                comm = before.comm
            else:
                renames.spend(1)
                self._former_names[process.pid, before.comm] = None
        own, workload = self._process_series(process, comm), self._workload_series(process)
        own.members += 1
        workload.members += 1
        self._living[process] = _Membership(comm, process.description.labels, own, workload, self.series, renames)
        return self._living[process]

    def _leave(self, process: CapturedProcess) -> None:
        if member := self._living.pop(process, None):
            self._comms.pop(process.pid, None)
            member.own.resident_bytes = None
            for series in (member.own, member.workload):
                series.members -= 1
                series.ended_s = self._clock.now_s()

    def _process_series(self, process: CapturedProcess, comm: str) -> SeriesSet:
        key = (process.pid, comm)
        if key not in self.processes:
            cost = len(process.plan.counters) + _SERIES_BESIDE_COUNTERS
            if process.uses_gpu:
                cost += _SERIES_FOR_A_GPU_USER
            if not self._take(cost, 1 if process.uses_gpu else _SHARE_WITHOUT_A_GPU):
                return self.other_processes
            self.processes[key] = SeriesSet({}, cost)
        uid = {} if process.description.uid is None else {"uid": str(process.description.uid)}
        labels = {"pid": str(process.pid), "comm": comm, **uid, **process.description.labels}
        self.processes[key].labels = printable_labels(labels)
        self._comms[process.pid] = self.processes[key].labels["comm"]
        return self.processes[key]

    def _workload_series(self, process: CapturedProcess) -> SeriesSet:
        labels = printable_labels(process.description.labels)
        if labels.keys() & {"pod", "pod_uid", "slurm_job", "slurm_sluid"}:
            labels.pop("container", None)
        key = tuple(labels.get(name, "") for name in WORKLOAD_LABELS)
        if key not in self.workloads:
            if not self._take(SERIES_FOR_A_WORKLOAD, 1):
                return self.other_workloads
            totals = self._dropped_workloads.pop(key, Counter())
            self.workloads[key] = SeriesSet(dict(zip(WORKLOAD_LABELS, key, strict=True)), SERIES_FOR_A_WORKLOAD, totals)
        return self.workloads[key]

    def _take(self, cost: int, share: float) -> bool:
        """Count more series, if they fit within a share of the cap."""
        while self.series + cost > self._max_series * share and self._former_names:
            key = self._former_names.popitem(last=False)[0]
            if key in self.processes and not self.processes[key].members:
                self.series -= self.processes.pop(key).cost
        if self.series + cost > self._max_series * share:
            log.warning("max_series (%d) is reached; further processes are added up as %s", self._max_series, OTHER)
            return False
        self.series += cost
        return True


def printable_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """A name must not drive the terminal of someone who runs curl. The format itself escapes newlines."""
    return {name: "\n".join(map(printable, value.split("\n"))) for name, value in labels.items()}


def _amounts(process: CapturedProcess, batch: Batch) -> tuple[Counter[str], Counter[str]]:
    """What a batch adds to its process, and to its workload, which also gets the children that were rolled up."""
    plan = process.plan
    own: Counter[str] = Counter({c.name: 0 for c in plan.info.counters if not c.multiplexable})
    whole = own.copy()
    for row in batch.counts:
        for counter, delta in zip(plan.info.counters, row.deltas, strict=True):
            if row.running_ns or not counter.multiplexable:
                whole[counter.name] += delta
                own[counter.name] += 0 if row.thread.tid == ROLLUP_TID else delta
    if whole[CPU_TIME] != own[CPU_TIME]:
        own[CHILDREN_CPU] = whole[CPU_TIME] - own[CPU_TIME]
    if plan.samples:
        own[SAMPLES] = len(batch.samples)
        own[LOST] = sum(note.details["lost"] for note in batch.notes if note.kind == "gap")
    for reading in batch.readings:
        if reading.series.name == GPU_PROCESS_BUSY:
            whole[GPU_BUSY] += reading.value
        elif reading.series in _OF_SERIES:
            own[_OF_SERIES[reading.series]] += reading.value
    if plan.follows_waits:  # the other threads mostly sleep, and would drown it
        own[BLOCKED] = sum(row.weight_ns for row in batch.waits if row.thread.tid == process.pid and not row.preempted)
    return own, whole
