"""A process's life in steps of time, and its last minutes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hrrd.analysis.curves import Levels, Steps, rounded
from hrrd.analysis.query import SECOND_NS, Query
from hrrd.analysis.results import Timeline
from hrrd.analysis.tree import CallTree
from hrrd.archive.format.segment import Segment
from hrrd.archive.format.window import Window
from hrrd.archive.read.arrays import Readings, join_readings
from hrrd.archive.read.listing import Entry
from hrrd.records import CPU_TIME, GPU_PROCESS_BUSY, RESIDENT, Series

_LAST_STEPS = 5


class History:
    """Sums a process's counts and readings into the steps of its timeline."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._cpu_ns = np.zeros(steps.count)
        self._levels: Levels[tuple[str, object]] = Levels(steps)

    def add(self, segment: Segment, readings: Mapping[Series, Readings]) -> None:
        rows = segment.counts
        for counter, deltas in zip(segment.head.capture.counters, rows.deltas, strict=True):
            if counter.name == CPU_TIME:
                self._cpu_ns += self._steps.spread(rows.time_ns, rows.span_ns, deltas)
        for series, values in readings.items():
            if series.name in (RESIDENT.name, GPU_PROCESS_BUSY) and "child" not in dict(series.labels):
                self._levels.add((series.name, series.labels), series, values)

    def timeline(self) -> Timeline:
        steps, curves = self._steps, self._levels.curves().items()
        result: Timeline = {"start_ns": steps.start_ns, "step_ns": steps.step_ns}
        if self._cpu_ns.any():
            result["cpus"] = rounded(self._cpu_ns / steps.step_ns, 3)
        if resident := [curve for (name, _), curve in curves if name == RESIDENT.name]:
            result["resident_bytes"] = rounded(resident[0])
        if busy := [curve for (name, _), curve in curves if name == GPU_PROCESS_BUSY]:
            result["gpu_busy_share"] = rounded(np.minimum(1, np.fmax.reduce(busy)), 3)
        return result


def last_minutes(query: Query, entry: Entry, start_ns: int, end_ns: int) -> Timeline:
    """Five steps of a minute, or of a fifth of a shorter life, each with the function that ran most.

    The kernel's time goes to the function that called it. Its teardown of a process, which none called, would read
    like the place of a crash.
    """
    steps = Steps(max(start_ns, end_ns - _LAST_STEPS * 60 * SECOND_NS), end_ns, SECOND_NS // 2, _LAST_STEPS)
    history, names = History(steps), query.names()
    weights: list[Counter[int]] = [Counter() for _ in range(steps.count)]
    ending = replace(query.narrowed([entry], Window(steps.start_ns, end_ns + 1)), on_progress=lambda _: None)
    for segment in ending.segments():
        history.add(segment, join_readings([segment]))
        rows, tree = segment.samples, CallTree(names)
        stacks = segment.definitions.innermost_user[rows.stack]
        nodes = tree.add(segment.definitions, stacks)
        functions = np.array(tree.functions)[nodes]
        step = np.where(stacks > 0, steps.place(rows.time_ns).astype(np.int64), -1)
        for at, counter in enumerate(weights):
            sums = np.bincount(functions[step == at], rows.weight[step == at])
            counter.update({function: int(sums[function]) for function in np.flatnonzero(sums).tolist()})
    hottest = [names.callees[counter.most_common(1)[0][0]].name if counter else None for counter in weights]
    return history.timeline() | {"hottest_function": hottest}
