"""Summarises the series that are read on a timer, such as GPU engines."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hrrd.analysis.results import SeriesResult
from hrrd.archive.read.arrays import Readings
from hrrd.records import GPU_PROCESS_BUSY, Series

MAX_SERIES = 10_000


@dataclass(slots=True)
class _SeriesSums:
    """The running sums of one series, from which its mean, peak and total follow."""

    covered_ns: int = 0
    total: int = 0
    weighted: float = 0
    peak: int = 0
    last: int = 0


class ReadingTable:
    """Adds up readings into one summary for each series."""

    def __init__(self) -> None:
        self._rows: dict[Series, _SeriesSums] = {}

    def add(self, by_series: Mapping[Series, Readings]) -> None:
        for series, readings in by_series.items():
            if series in self._rows or len(self._rows) < MAX_SERIES:
                row = self._rows.setdefault(series, _SeriesSums())
                row.covered_ns += _covered_ns(series, readings)
                row.total += int(readings.value.sum())
                row.weighted += float(readings.value.astype(float) @ readings.span_ns.astype(float))
                row.peak, row.last = max(row.peak, int(readings.value.max())), int(readings.value[-1])

    def results(self) -> list[SeriesResult]:
        return [_describe(series, self._rows[series]) for series in sorted(self._rows)]


def _covered_ns(series: Series, readings: Readings) -> int:
    """A lump of a process's GPU time can overlap the readings of zero that were made before it came."""
    if series.name != GPU_PROCESS_BUSY:
        return int(readings.span_ns.sum())
    order = np.argsort(starts := readings.time_ns - readings.span_ns)
    ends = np.maximum.accumulate(readings.time_ns[order])
    return int((ends - np.maximum(starts[order], np.append(0, ends[:-1]))).sum())


def _describe(series: Series, row: _SeriesSums) -> SeriesResult:
    labels = dict(series.labels)
    result = SeriesResult(name=series.name, labels=labels, unit=series.unit, covered_ns=row.covered_ns)
    if series.kind == "gauge":
        mean = row.weighted / row.covered_ns if row.covered_ns else row.last
        return result | {"mean": mean, "peak": row.peak, "last": row.last}
    result["total"] = row.total
    if series.unit == "ns" and row.covered_ns > 0:
        capacity = labels.get("capacity", "1")
        engines = int(capacity) if capacity.isdecimal() and len(capacity) < 10 else 1
        result["share"] = min(1.0, row.total / row.covered_ns / max(1, engines))
    return result
