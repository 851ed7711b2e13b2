"""How busy a GPU was at each moment, from readings that may overlap, differ in rate and have holes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hrrd.analysis.curves import Floats
from hrrd.archive.format.segment import Ints
from hrrd.archive.read.arrays import Readings

_FAST_NS = 500_000_000
_AT_REST = 0.02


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

    `busy` is the share of each interval between `edges`, or NaN where it is unknown.
    """

    edges: Ints
    busy: Floats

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
        fast, slow = (
            cls.of(_rows(readings, np.flatnonzero((readings.span_ns <= _FAST_NS) == wanted)))
            for wanted in (True, False)
        )
        return fast.filled_from(slow)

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

    def at(self, time_ns: Ints) -> Floats:
        """An interval includes its end."""
        return self._padded[np.searchsorted(self.edges, time_ns)]

    def split(self, time_ns: Ints, span_ns: Ints) -> tuple[Floats, Floats]:
        """For how much of each span, or of the interval around each instant, the GPU was idle, and busy."""
        if not len(self.busy):
            return np.zeros(len(time_ns)), np.zeros(len(time_ns))
        busy = self.at(time_ns)
        shares = [np.nan_to_num(1 - busy), np.nan_to_num(busy)]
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
    def _running(self) -> list[Floats]:
        sums = (np.append(0, np.nancumsum(share * self.spans)) for share in (1 - self.busy, self.busy))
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
    def interval_ns(self) -> int:
        """The spacing of the readings for most of the time."""
        return int(self._quantile(self.spans.astype(float), 0.5))

    def _quantile(self, values: Floats, share: float) -> float:
        if not self.observed_ns:
            return 0
        order = np.argsort(values)
        return float(values[order[np.searchsorted(self.spans[order].cumsum(), share * self.observed_ns)]])

    def stalls(self) -> tuple[Ints, Ints]:
        """The start and the end of each stretch in which the GPU did less than half of what it does at work."""
        is_stalled = self.busy < max(_AT_REST, self._quantile(np.nan_to_num(self.busy), 0.95) / 2)
        changes = self.edges[np.flatnonzero(np.diff(is_stalled, prepend=False, append=False))]
        return changes[::2], changes[1::2]
