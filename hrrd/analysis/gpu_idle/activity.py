"""How busy a GPU was at each moment, from readings that may overlap, differ in rate and have holes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray

from hrrd.analysis.curves import Floats
from hrrd.archive.format.segment import Ints
from hrrd.archive.read.arrays import Readings

_AT_REST = 0.02
_PERIODS_TO_RESOLVE = 1.95  # two, less the jitter of the readings


def joined(parts: Sequence[Readings]) -> Readings:
    return Readings(
        *(np.concatenate([getattr(part, name) for part in parts]) for name in ("time_ns", "span_ns", "value"))
    )


def without_repeats(readings: Readings) -> Readings:
    """A device's readings are in the archive of every process."""
    order = np.lexsort((readings.span_ns, readings.time_ns))
    is_new = np.ones(len(order), bool)
    is_new[1:] = (np.diff(readings.time_ns[order]) != 0) | (np.diff(readings.span_ns[order]) != 0)
    return _rows(readings, order[is_new])


def _rows(readings: Readings, chosen: Ints) -> Readings:
    return Readings(readings.time_ns[chosen], readings.span_ns[chosen], readings.value[chosen])


@dataclass
class Activity:
    """How busy one GPU was over time, as a step function.

    `busy` is the share of each interval between `edges`, or NaN where it is unknown. If `resolved` is set, only
    the intervals that it marks count for `split`'s idle time.
    """

    edges: Ints
    busy: Floats
    resolved: NDArray[np.bool_] | None = None

    @classmethod
    def of(cls, readings: Readings, *, add: bool = False) -> Activity:
        """Readings that overlap are averaged, or with `add` summed."""
        readings = _rows(readings, np.flatnonzero(readings.span_ns > 0))
        edges, at = np.unique(np.append(readings.time_ns - readings.span_ns, readings.time_ns), return_inverse=True)
        shares = np.minimum(1, readings.value / readings.span_ns)
        sums, counts = (
            np.bincount(at, np.append(values, -values), len(edges)).cumsum()[:-1]
            for values in (shares, np.ones(len(shares)))
        )
        return cls(edges, np.where(counts > 0, np.clip(sums if add else sums / np.maximum(counts, 1), 0, 1), np.nan))

    @classmethod
    def finest(cls, readings: Readings) -> Activity:
        """A user of a GPU has its readings at full rate, and another process the same ones merged."""
        sizes = np.log2(np.maximum(readings.span_ns, 1) ** 2.0).astype(int)  # a factor of 1.4 apart
        layers = (cls.of(_rows(readings, np.flatnonzero(sizes == size))) for size in np.unique(sizes))
        return reduce(cls.filled_from, layers)

    @classmethod
    def busiest(cls, activities: Iterable[Activity]) -> Activity:
        parts = list(activities)
        edges = np.unique(np.concatenate([part.edges for part in parts]))
        return cls(edges, np.fmax.reduce([part.at(edges[1:]) for part in parts]))

    def filled_from(self, other: Activity) -> Activity:
        """With `other`'s figures in this one's holes."""
        edges = np.union1d(self.edges, other.edges[np.isnan(self.at(other.edges))])
        mine = self.at(edges[1:])
        return Activity(edges, np.where(np.isnan(mine), other.at(edges[1:]), mine))

    def within(self, start_ns: int, end_ns: int) -> Activity:
        edges = np.unique(np.clip(self.edges, start_ns, end_ns))
        return Activity(edges, self.at(edges[1:]))

    def during(self, other: Activity) -> Activity:
        return self.within(int(other.edges[0]), int(other.edges[-1]))

    def distance_to(self, other: Activity) -> float:
        """For how long the two differ, by a whole share."""
        edges = np.union1d(self.edges, other.edges)
        return float(np.nansum(abs(self.at(edges[1:]) - other.at(edges[1:])) * np.diff(edges)))

    def at(self, time_ns: Ints) -> Floats:
        """An interval includes its end."""
        return self._padded[np.searchsorted(self.edges, time_ns)]

    def split(self, time_ns: Ints, span_ns: Ints) -> tuple[Floats, Floats]:
        """For how much of each span, or of the interval around each instant, the GPU was idle, and busy."""
        if not len(self.busy):
            return np.zeros(len(time_ns)), np.zeros(len(time_ns))
        at = np.searchsorted(self.edges, time_ns)
        shares = [share[at] for share in self._idle_and_busy]
        if len(long := np.flatnonzero(span_ns > 0)):
            places, *running = self._running
            end = time_ns[long] - self.edges[0]
            for share, sums in zip(shares, running, strict=True):
                inside = np.interp(end, places, sums) - np.interp(end - span_ns[long], places, sums)
                share[long] = inside / span_ns[long]
        return shares[0], shares[1]

    @cached_property
    def _padded(self) -> Floats:
        return np.concatenate(([np.nan], self.busy, [np.nan]))

    @cached_property
    def _idle_and_busy(self) -> list[Floats]:
        """With 0 where nothing is known, and before and after the edges."""
        idle = 1 - self.busy if self.resolved is None else (1 - self.busy) * self.resolved
        return [np.pad(np.nan_to_num(share), 1) for share in (idle, self.busy)]

    @cached_property
    def _running(self) -> list[Floats]:
        sums = (np.append(0, np.cumsum(share[1:-1] * self.spans)) for share in self._idle_and_busy)
        return [(self.edges - self.edges[0]).astype(float), *sums]

    @cached_property
    def spans(self) -> Ints:
        """0 where nothing is known."""
        return np.where(np.isnan(self.busy), 0, np.diff(self.edges))

    @property
    def observed_ns(self) -> int:
        return int(self.spans.sum())

    @property
    def busy_ns(self) -> int:
        return round(float(np.nansum(self.busy * self.spans)))

    @property
    def idle_ns(self) -> int:
        return self.observed_ns - self.busy_ns

    @property
    def resolved_idle_ns(self) -> int:
        return round(float(self._running[1][-1]))

    @property
    def interval_ns(self) -> int:
        """The spacing of the readings for most of the busy time. A long reading of no work at all blurs nothing."""
        busy_ns = (np.nan_to_num(self.busy) * self.spans).astype(np.int64)
        return int(_quantile(self.spans, busy_ns if busy_ns.any() else self.spans, 0.5))

    @cached_property
    def _at_work(self) -> float:
        return _quantile(np.nan_to_num(self.busy), self.spans, 0.95)

    @cached_property
    def _is_stalled(self) -> NDArray[np.bool_]:
        return self.busy < max(_AT_REST, self._at_work / 2)

    def stalls(self) -> tuple[Ints, Ints]:
        """The start and the end of each stretch in which the GPU did less than half of what it does at work."""
        starts, ends = _runs(self._is_stalled)
        return self.edges[starts], self.edges[ends]

    def resolving(self, resolution_ns: int, lag_ns: int) -> tuple[Activity, int]:
        """The same, with the time marked that is surely inside a stall, and the number of such stalls.

        Left out are short stalls, a reading at either end that has some of the work, and the last `lag_ns`, in
        which the work may have begun again unseen.
        """
        is_blurred = (self.spans > 2 * resolution_ns) & (self.busy >= _AT_REST)
        starts, ends = _runs(self._is_stalled & ~is_blurred)
        is_long = self.edges[ends] - self.edges[starts] >= _PERIODS_TO_RESOLVE * resolution_ns
        starts, ends, has_work = starts[is_long], ends[is_long], self.busy > max(_AT_REST, self._at_work / 10)
        starts = starts + has_work[starts]
        ends = np.minimum(ends - has_work[ends - 1], np.searchsorted(self.edges, self.edges[ends] - lag_ns))
        is_left = starts < ends
        changes = np.zeros(len(self.edges), np.int8)
        changes[starts[is_left]], changes[ends[is_left]] = 1, -1
        return Activity(self.edges, self.busy, changes.cumsum()[:-1] > 0), int(is_left.sum())


def _runs(marks: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """Where each run of marks starts, and where it is over."""
    changes = np.flatnonzero(np.diff(marks, prepend=False, append=False))
    return changes[::2], changes[1::2]


def _quantile(values: Ints | Floats, weights: Ints, share: float) -> float:
    if not weights.sum():
        return 0
    order = np.argsort(values)
    running = weights[order].cumsum()
    return float(values[order[np.searchsorted(running, share * running[-1])]])
