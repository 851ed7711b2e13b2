"""The running totals behind the series of processes and workloads, within a cap and with the dead dropped."""

from __future__ import annotations

import logging
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from hrrd.capture.sources.memory import RESIDENT
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.records import Batch

log = logging.getLogger(__name__)

WORKLOAD_LABELS = ("namespace", "pod", "pod_uid", "slurm_job", "container", "unit")
OTHER = "[other]"
CPU, SAMPLES, LOST, CHILDREN_CPU, GPU_BUSY = "task-clock", " samples", " lost", " children", " gpu"
SERIES_FOR_A_WORKLOAD = 5
_SERIES_BESIDE_COUNTERS = 5
_SERIES_FOR_A_GPU_USER = 8
_SHARE_WITHOUT_A_GPU = 0.8
_REMEMBERED_WORKLOADS = 2000

Labels = tuple[str, ...]


@dataclass(eq=False)
class SeriesSet:
    """`totals` is replaced whole, so that a scrape's thread can read it. `cost` is in series."""

    labels: dict[str, str]
    cost: int
    totals: Counter[str] = field(default_factory=Counter)
    resident_bytes: int | None = None
    members: int = 0
    ended_s: float = 0.0

    def add(self, amounts: Counter[str]) -> None:
        totals = self.totals.copy()
        totals.update(amounts)
        self.totals = totals


class MetricTotals:
    """What does not fit under `max_series` is added to a page named `[other]`."""

    def __init__(self, max_series: int, grace_s: float) -> None:
        self.max_series, self.grace_s = max_series, grace_s
        self.series = 0
        self.processes: dict[tuple[int, str], SeriesSet] = {}
        self.workloads: dict[Labels, SeriesSet] = {}
        self.other_processes = SeriesSet({"pid": "other", "comm": OTHER}, 0)
        self.other_workloads = SeriesSet(dict.fromkeys(WORKLOAD_LABELS, "") | {"unit": OTHER}, 0)
        self._open: dict[CapturedProcess, tuple[tuple[str, dict[str, str]], SeriesSet, SeriesSet]] = {}
        self._comms: dict[int, str] = {}
        self._dropped_workloads: OrderedDict[Labels, Counter[str]] = OrderedDict()

    def comm_of(self, pid: int) -> str | None:
        """The name of a living process that has series of its own."""
        return self._comms.get(pid)

    def add(self, process: CapturedProcess, batch: Batch) -> None:
        identity, page, workload = self._open.get(process) or (None, None, None)
        if page is None or workload is None or identity != (process.comm, process.labels):
            page, workload = self._turn_to(process)
        own, whole = _amounts(process, batch)
        page.add(own)
        workload.add(whole)
        if page is not self.other_processes:
            residents = [reading.value for reading in batch.readings if reading.series is RESIDENT]
            page.resident_bytes = residents[-1] if residents else page.resident_bytes
        if process.end:
            self._leave(process)

    def sweep(self) -> None:
        """Drop the series that have been dead for the grace period."""
        for process in [process for process in self._open if process.end or process.is_ignored]:
            self._leave(process)
        before_s = time.monotonic() - self.grace_s
        for key in [key for key, page in self.processes.items() if not page.members and page.ended_s <= before_s]:
            self.series -= self.processes.pop(key).cost
        for labels in [key for key, page in self.workloads.items() if not page.members and page.ended_s <= before_s]:
            page = self.workloads.pop(labels)
            self.series -= page.cost
            self._dropped_workloads[labels] = page.totals  # so that it does not fall, should it come back
            if len(self._dropped_workloads) > _REMEMBERED_WORKLOADS:
                self._dropped_workloads.popitem(last=False)

    def _turn_to(self, process: CapturedProcess) -> tuple[SeriesSet, SeriesSet]:
        self._leave(process)
        pages = (self._process_page(process), self._workload_page(process))
        for page in pages:
            page.members += 1
        self._open[process] = ((process.comm, process.labels), *pages)
        return pages

    def _leave(self, process: CapturedProcess) -> None:
        if found := self._open.pop(process, None):
            self._comms.pop(process.pid, None)
            found[1].resident_bytes = None
            for page in found[1:]:
                page.members, page.ended_s = page.members - 1, time.monotonic()

    def _process_page(self, process: CapturedProcess) -> SeriesSet:
        key = (process.pid, process.comm)
        if key not in self.processes:
            cost = len(process.plan.counters) + _SERIES_BESIDE_COUNTERS + _SERIES_FOR_A_GPU_USER * process.uses_gpu
            if not self._take(cost, uses_gpu=process.uses_gpu):
                return self.other_processes
            self.processes[key] = SeriesSet({}, cost)
        self.processes[key].labels = {"pid": str(process.pid), "comm": process.comm, **process.labels}
        self._comms[process.pid] = process.comm
        return self.processes[key]

    def _workload_page(self, process: CapturedProcess) -> SeriesSet:
        labels = dict(process.labels)
        if labels.keys() & {"pod", "pod_uid", "slurm_job"}:
            labels.pop("container", None)
        key = tuple(labels.get(name, "") for name in WORKLOAD_LABELS)
        if key not in self.workloads:
            if not self._take(SERIES_FOR_A_WORKLOAD, uses_gpu=True):
                return self.other_workloads
            totals = self._dropped_workloads.pop(key, Counter())
            self.workloads[key] = SeriesSet(dict(zip(WORKLOAD_LABELS, key, strict=True)), SERIES_FOR_A_WORKLOAD, totals)
        return self.workloads[key]

    def _take(self, cost: int, *, uses_gpu: bool) -> bool:
        if self.series + cost > self.max_series * (1 if uses_gpu else _SHARE_WITHOUT_A_GPU):
            log.warning("max_series (%d) is reached; further processes are added up as %s", self.max_series, OTHER)
            return False
        self.series += cost
        return True


def _amounts(process: CapturedProcess, batch: Batch) -> tuple[Counter[str], Counter[str]]:
    """What a batch adds to its process, and to its workload, which also gets the children that were rolled up."""
    plan = process.plan
    own: Counter[str] = Counter({c.name: 0 for c in plan.info.counters if not c.multiplexable})
    whole = own.copy()
    for row in batch.counts:
        for counter, delta in zip(plan.info.counters, row.deltas, strict=True):
            if row.running_ns or not counter.multiplexable:
                whole[counter.name] += delta
                own[counter.name] += delta if row.thread.tid else 0
    if whole[CPU] != own[CPU]:
        own[CHILDREN_CPU] = whole[CPU] - own[CPU]
    if plan.samples:
        own[SAMPLES] = len(batch.samples)
        own[LOST] = sum(note.details["lost"] for note in batch.notes if note.kind == "gap")
    for reading in batch.readings:
        if reading.series.name == "gpu_process_busy":
            whole[GPU_BUSY] += reading.value
    return own, whole
