"""Quantities over time, in equal steps."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from hrrd.archive.format.segment import Ints
from hrrd.archive.read.arrays import Readings
from hrrd.records import Series

MAX_CURVES = 256
Floats = NDArray[np.float64]
Key = TypeVar("Key", bound=Hashable)


class Steps:
    """Divides a stretch of time."""

    def __init__(self, start_ns: int, end_ns: int, shortest_ns: int, most: int) -> None:
        self.start_ns, self.count = start_ns, max(1, min(most, (end_ns - start_ns) // shortest_ns))
        self.step_ns = max(1, -(-(end_ns - start_ns) // self.count))

    def place(self, time_ns: Ints) -> Floats:
        """In steps from the start. What lies outside goes to the nearest edge."""
        return np.clip((time_ns - self.start_ns) / self.step_ns, 0, self.count * (1 - 1e-12))

    def spread(self, time_ns: Ints, span_ns: Ints, values: Ints | Floats) -> Floats:
        """Each step's sum, with each value spread evenly over the span that ends at its time."""
        start, end = self.place(time_ns - span_ns), self.place(time_ns)
        first, last = start.astype(np.int64), end.astype(np.int64)
        wide = first != last
        sums = np.bincount(last[~wide], values[~wide], self.count).astype(float)
        if wide.any():
            start, end, first, last = start[wide], end[wide], first[wide], last[wide]
            rate = values[wide] / (end - start)
            sums += np.bincount(first, rate * (first + 1 - start), self.count)
            sums += np.bincount(last, rate * (end - last), self.count)
            rate[first + 1 == last] = 0  # it has no whole step, and could swamp the others in the running sum
            sums += (np.bincount(first + 1, rate, self.count) - np.bincount(last, rate, self.count)).cumsum()
        return sums.clip(0)


class Levels(Generic[Key]):
    """Readings as curves: a counter's mean rise per nanosecond, and a gauge's peak. NaN is unknown."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._sums: dict[Key, Floats] = {}

    def add(self, key: Key, series: Series, readings: Readings, offset_ns: int = 0) -> None:
        steps, time_ns, span_ns = self._steps, readings.time_ns + offset_ns, readings.span_ns
        if key not in self._sums:
            if len(self._sums) >= MAX_CURVES:
                return
            self._sums[key] = np.zeros((3, steps.count))
            self._sums[key][2] = np.nan
        amount, covered_ns, peak = self._sums[key]
        is_gauge = series.kind == "gauge"
        amount += steps.spread(time_ns, span_ns, readings.value * (span_ns.astype(float) if is_gauge else 1.0))
        covered_ns += steps.spread(time_ns, span_ns, span_ns)
        if is_gauge:
            np.fmax.at(peak, steps.place(time_ns - 1).astype(np.int64), readings.value)

    def curves(self) -> dict[Key, Floats]:
        least_ns = self._steps.step_ns * 1e-4
        return {
            key: np.fmax(peak, amount / np.where(covered_ns > least_ns, covered_ns, np.nan))
            for key, (amount, covered_ns, peak) in self._sums.items()
        }


def rounded(curve: Floats, digits: int | None = None) -> list[float | None]:
    """For JSON, which has no NaN."""
    return [round(value, digits) if value == value else None for value in curve.tolist()]
