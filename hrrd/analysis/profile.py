"""Adds up the samples and counters of a process, or of one roll-up of its children."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hrrd.analysis.functions import SAMPLES, FunctionTable, sum_by
from hrrd.archive.segment import Ints, Segment
from hrrd.records import CounterInfo

CPU_TIME = "task-clock"
MAX_THREADS = 50_000


@dataclass(slots=True)
class _ThreadRow:
    comm: str
    samples: int = 0
    counters: dict[str, int] = field(default_factory=dict)


class Profile:
    def __init__(self) -> None:
        self.functions = FunctionTable()
        self._counters: dict[str, CounterInfo] = {}
        self._threads: dict[int, _ThreadRow] = {}
        self._estimated: set[str] = set()
        self._enabled_ns = self._running_ns = 0
        self._sampled_ns: int | None = 0

    def add(self, segment: Segment, samples: Ints, counts: Ints) -> None:
        """Add the given rows of a segment's samples and counts."""
        counters = segment.head.capture.counters
        self._counters |= {counter.name: counter for counter in counters}
        rows = segment.counts
        self._enabled_ns += int(rows.enabled_ns[counts].sum())
        self._running_ns += int(rows.running_ns[counts].sum())
        threads, thread_at = self._thread_rows(segment, rows.thread[counts])
        for counter, deltas in zip(counters, rows.deltas, strict=True):
            for thread, value in zip(threads, sum_by(thread_at, deltas[counts], len(threads)).tolist(), strict=True):
                thread.counters[counter.name] = thread.counters.get(counter.name, 0) + value
        if len(samples):
            self._add_samples(segment, samples)

    def _add_samples(self, segment: Segment, chosen: Ints) -> None:
        rows, counters = segment.samples, segment.head.capture.counters
        threads, thread_at = self._thread_rows(segment, rows.thread[chosen])
        for thread, count in zip(threads, np.bincount(thread_at).tolist(), strict=True):
            thread.samples += count
        # Only the event that triggers a sample is known to have happened where the sample points.
        columns = {counter.name: deltas[chosen] for counter, deltas in zip(counters, rows.deltas, strict=False)}
        self._estimated |= columns.keys() - {counters[0].name}
        columns[counters[0].name] = rows.weight[chosen]
        sampled = columns[counters[0].name] if counters[0].is_time else columns.get(CPU_TIME)
        self._sampled_ns = (
            None if sampled is None or self._sampled_ns is None else self._sampled_ns + int(sampled.sum())
        )
        columns[SAMPLES] = np.ones(len(chosen), np.int64)
        self.functions.add(segment.definitions, rows.stack[chosen], columns)

    def _thread_rows(self, segment: Segment, numbers: Ints) -> tuple[list[_ThreadRow], Ints]:
        unique, positions = np.unique(numbers, return_inverse=True)
        rows = []
        for thread in map(segment.definitions.thread, unique.tolist()):
            has_room = thread.tid in self._threads or len(self._threads) < MAX_THREADS
            tid, name = (thread.tid, thread.name) if has_room else (-1, "[other threads]")
            rows.append(self._threads.setdefault(tid, _ThreadRow(name)))
            rows[-1].comm = name
        return rows, positions

    def as_json(self) -> dict[str, Any]:
        never_ran = {name for name, info in self._counters.items() if info.multiplexable and not self._running_ns}
        totals = Counter(dict.fromkeys((name for name in self._counters if name not in never_ran), 0))
        threads: list[dict[str, Any]] = []
        for tid, row in self._threads.items():
            counters = {name: value for name, value in row.counters.items() if name not in never_ran}
            totals.update(counters)
            threads.append({"tid": tid, "comm": row.comm, "samples": row.samples, "counters": counters})
        threads.sort(key=lambda thread: (-thread["counters"].get(CPU_TIME, 0), thread["tid"]))
        share = round(min(1, self._running_ns / self._enabled_ns), 4) if self._enabled_ns else 1.0
        result = {
            "samples": sum(thread["samples"] for thread in threads),
            "counters": dict(totals),
            "absent_counters": dict.fromkeys(never_ran, "it never ran on the PMU") if self._enabled_ns else {},
            "user_only_counters": [name for name in totals if self._counters[name].user_only],
            "multiplexed_counters": {
                name: share for name in totals if self._counters[name].multiplexable and share < 1
            },
            "estimated_function_counters": [name for name in totals if name in self._estimated],
            "threads": threads,
            "functions": self.functions.as_json(never_ran),
            "unnamed_modules": self.functions.unnamed,
        }
        if self._sampled_ns is not None and CPU_TIME in totals:
            result["unsampled_ns"] = max(0, totals[CPU_TIME] - self._sampled_ns)
        return result
