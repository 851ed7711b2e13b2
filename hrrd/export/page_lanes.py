"""The curves of a page's timeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from hrrd.analysis.curves import Floats, Levels, Steps
from hrrd.analysis.gpu_idle.results import unit_name
from hrrd.analysis.gpu_idle.use import Use
from hrrd.analysis.query import SECOND_NS, grouped, is_time, owner_of
from hrrd.archive.format.hip_calls import HipCall
from hrrd.archive.format.segment import Ints, Segment
from hrrd.archive.read.arrays import Readings, join_readings
from hrrd.archive.read.python_samples import sample_times
from hrrd.records import CPU_TIME, GPU_PROCESS_MEMORY, RESIDENT, ProcessInfo, Series, with_script

MAX_THREADS = 2048
MAX_THREAD_LANES = 160
_MAX_LANES = 64
_SUMMED = {RESIDENT.name: "Resident", GPU_PROCESS_MEMORY: "GPU memory"}
_CGROUP = {"cgroup_memory_used": "Cgroup", "cgroup_memory_limit": "Cgroup's limit"}
_BUSY = Series("", "counter", "ns")
_HIP_KINDS = {"launch": "Launches", "copy": "Copies", "synchronisation": "Synchronisations", "other": "Other calls"}


@dataclass
class Lane:
    """One curve of the timeline.

    `unit` is share, cpus, bytes or rate. A thread's lane has the `threads` that it stands for.
    """

    group: str
    name: str
    unit: str
    values: Floats
    detail: str = ""
    threads: list[int] | None = None


class Lanes:
    """Sums segments into the curves of the timeline."""

    def __init__(self, steps: Steps, *, with_host: bool) -> None:
        self._steps, self._with_host = steps, with_host
        self._numbers: dict[object, int] = {}
        self._threads: list[Lane] = [Lane("Threads", "Other threads", "cpus", np.zeros(steps.count), threads=[0])]
        self._sums: dict[tuple[str, str, str], Floats] = defaultdict(lambda: np.zeros(steps.count))
        self._memory: dict[str, Floats] = {}
        self._own: Levels[Series] = Levels(steps)
        self._shared: Levels[tuple[str, str, str, str]] = Levels(steps)
        self._coarse: Levels[tuple[str, str, str, str]] = Levels(steps)
        self._uses: list[Lane] = []

    def thread_numbers(self, segment: Segment, threads: Ints) -> Ints:
        """The page's number for each row's thread. Those past the limit share 0."""
        unique, at = np.unique(threads, return_inverse=True)
        return np.array([self._number(segment, thread) for thread in unique.tolist()], np.int64)[at]

    def _number(self, segment: Segment, number: int) -> int:
        pid, comm, thread = owner_of(segment, number)
        key = (segment.head.process.host, segment.head.process.id, thread.tid if thread.tid > 0 else thread.name)
        if key not in self._numbers and len(self._threads) < MAX_THREADS:
            self._numbers[key] = len(self._threads)
            self._threads.append(Lane("", "", "cpus", np.zeros(self._steps.count), threads=[len(self._threads)]))
        if found := self._numbers.get(key, 0):
            rank = segment.head.process.labels.get("rank")
            lane = self._threads[found]
            lane.group = (
                f"{with_script(comm, segment.head.process.script)} {pid}" + (f", rank {rank}" if rank else "")
                if pid
                else "Short-lived children"
            ) + self._on_host(segment.head.process)
            lane.name, lane.detail = thread.name, str(thread.tid) if thread.tid > 0 else ""
        return found

    def _on_host(self, process: ProcessInfo) -> str:
        return f" on {process.host}" if self._with_host and process.host else ""

    def add(self, segment: Segment) -> None:
        spread, offset_ns, counts = self._steps.spread, segment.head.wall_offset_ns, segment.counts
        activity = None
        for counter, deltas in zip(segment.head.capture.counters, counts.deltas, strict=True):
            if len(deltas) and (counts.running_ns.any() or not counter.multiplexable):
                name = "CPU" if counter.name == CPU_TIME else counter.name
                key = ("Counters", name, "cpus" if is_time(counter.name) else "rate")
                self._sums[key] += spread(counts.time_ns + offset_ns, counts.span_ns, deltas)
            if counter.name == CPU_TIME:
                activity = (counts.thread, counts.time_ns, counts.span_ns, deltas)
        if len(segment.samples.time_ns) and (times := sample_times(segment)) is not None:
            activity = (segment.samples.thread, segment.samples.time_ns, times, times)
        if activity:
            threads, time_ns, span_ns, cpu_ns = activity
            for number, rows in grouped(self.thread_numbers(segment, threads)):
                self._threads[number].values += spread(time_ns[rows] + offset_ns, span_ns[rows], cpu_ns[rows])
        for series, readings in join_readings([segment]).items():
            labels = dict(series.labels)
            if series.name in _SUMMED:
                self._own.add(series, series, readings, offset_ns)
            elif series.name in _CGROUP:
                workload = segment.head.process.workload + self._on_host(segment.head.process)
                self._shared.add(("Memory", _CGROUP[series.name], "bytes", workload), series, readings, offset_ns)
            elif series.name == "gpu_engine_busy":
                gpu = f"GPU {labels.get('pci_bdf')}{self._on_host(segment.head.process)}"
                engine = (gpu, labels.get("engine", ""), "share", "whole device")
                # A process that does not use the GPU has the same engine in long steps, which would blur the rest.
                is_coarse = np.median(readings.span_ns) > SECOND_NS / 2
                (self._coarse if is_coarse else self._shared).add(engine, series, readings, offset_ns)

    def end_process(self) -> None:
        for series, curve in self._own.curves().items():
            others = self._memory.get(name := _SUMMED[series.name], np.full(len(curve), np.nan))
            self._memory[name] = np.where(np.isnan(others), curve, others + np.nan_to_num(curve))
        self._own = Levels(self._steps)

    def add_hip_calls(self, calls: Iterator[HipCall], offset_ns: int) -> None:
        while batch := list(islice(calls, 50_000)):
            for kind, name in _HIP_KINDS.items():
                if len(times := np.array([min(c.time_ns, 2**62) for c in batch if c.kind == kind], np.int64)):
                    sums = self._steps.spread(times + offset_ns, np.zeros_like(times), np.ones_like(times))
                    self._sums["HIP calls", name, "rate"] += sums

    def add_use(self, use: Use, offset_ns: int) -> None:
        activity = use.activity
        levels: Levels[None] = Levels(self._steps)
        busy_ns = (np.nan_to_num(activity.busy) * activity.spans).astype(np.int64)
        levels.add(None, _BUSY, Readings(activity.edges[1:], activity.spans, busy_ns), offset_ns)
        name = "Busy" if use.rank is None else f"Busy, rank {use.rank}"
        detail = "the job's own" if use.is_own else "whole device"
        gpu = f"GPU {unit_name(*use.unit)}{self._on_host(use.members[0].process)}"
        self._uses.append(Lane(gpu, name, "share", levels.curves()[None], detail))

    def gpu_busy(self) -> Floats | None:
        """The mean over the GPUs in use."""
        if not self._uses:
            return None
        curves = np.array([lane.values for lane in self._uses])
        known = (~np.isnan(curves)).sum(axis=0)
        return np.asarray(np.nansum(curves, axis=0) / np.where(known, known, np.nan))

    def finish(self) -> list[Lane]:
        curves = self._coarse.curves()
        for key, curve in self._shared.curves().items():
            curves[key] = np.where(np.isnan(curve), curves.get(key, curve), curve)
        shared = [Lane(group, name, unit, curve, detail) for (group, name, unit, detail), curve in curves.items()]
        engines = [lane for lane in shared if lane.unit == "share" and np.nansum(lane.values) > 0]
        gpus = sorted(self._uses[:_MAX_LANES] + engines[:_MAX_LANES], key=lambda lane: lane.group)
        per_step = {"cpus": self._steps.step_ns, "rate": self._steps.step_ns / SECOND_NS}
        sums = [Lane(group, name, unit, values / per_step[unit]) for (group, name, unit), values in self._sums.items()]
        memory = [Lane("Memory", name, "bytes", curve, "summed") for name, curve in self._memory.items()]
        memory += [lane for lane in shared if lane.unit == "bytes"][:8]
        sums.sort(key=lambda lane: lane.group != "HIP calls")
        return [*gpus, *sums[:_MAX_LANES], *memory, *self._thread_lanes()]

    def _thread_lanes(self) -> Iterable[Lane]:
        others, *lanes = self._threads
        by_time = sorted(lanes, key=lambda lane: -lane.values.sum())
        for lane in by_time[MAX_THREAD_LANES:]:
            others.values += lane.values
            others.threads = [*(others.threads or ()), *(lane.threads or ())]
        groups: dict[str, list[Lane]] = defaultdict(list)
        for lane in by_time[:MAX_THREAD_LANES]:
            groups[lane.group].append(lane)
        shown = [lane for group in groups.values() for lane in sorted(group, key=lambda lane: lane.threads or [])]
        if len(lanes) > MAX_THREAD_LANES:
            shown.append(others)
        for lane in shown:
            lane.values = (lane.values / self._steps.step_ns * 128).round() / 128  # which compresses well
            yield lane
