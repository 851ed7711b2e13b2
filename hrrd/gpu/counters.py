"""Turns busy counters that dip, stall, wrap or pass 100% into time that only rises."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from hrrd.gpu_series import SECOND_NS

LUMP_FACTOR = 1.2
"""A rise of so many times what fits between two reads is work from before them, and not an error of estimation."""


class Usage(NamedTuple):
    """Busy time, and the time over which it was measured."""

    busy_ns: int = 0
    observed_ns: int = 0

    def plus(self, busy_ns: int, observed_ns: int) -> Usage:
        return Usage(self.busy_ns + busy_ns, self.observed_ns + observed_ns)

    def share_since(self, earlier: Usage | None = None) -> float | None:
        """Busy time over observed time since an earlier value, or since the start. None if nothing was observed."""
        if earlier is None or earlier.observed_ns > self.observed_ns or earlier.busy_ns > self.busy_ns:
            earlier = Usage()  # the device was bound again, and counting started over
        observed_ns = self.observed_ns - earlier.observed_ns
        return (self.busy_ns - earlier.busy_ns) / observed_ns if observed_ns else None


def _difference(new: int, old: int) -> int:
    """Signed, because the kernel adds a dip to an unsigned count, which near zero wraps to about 2**64."""
    return (new - old + 2**63) % 2**64 - 2**63


class BusyCounter:
    """A busy count and the clock it is measured against, both in the device's own unit.

    The GuC firmware's figure includes a guess for the running context. When the guess is too high, the count
    passes 100% and then dips or stalls. So progress is measured from the highest value seen, and what exceeds
    100% is carried into the next reading, which is the one that comes out too low.

    An engine's count that moves more than a second out of line has started over, and that interval is unknown.
    A client's highest value always stands, as the fdinfo format demands. It may also move only when a context is
    switched out (Xe before commit 617d824c5323, and i915 under GuC), and then by all the time that it stood still.
    """

    def __init__(self, corrections: Counter[str], *, is_client: bool) -> None:
        self._corrections = corrections
        self._is_client = is_client
        self._last: tuple[int, int] | None = None
        self._carried = self._still_ns = self._lump_ns = 0
        self.highest = 0

    @property
    def pending_ns(self) -> int:
        """For how long a count that moves in lumps has stood still, while another lump may yet fill that time."""
        return self._still_ns if self._still_ns < 2 * self._lump_ns else 0

    def update(self, time_ns: int, busy: int, clock: int, capacity: int = 1) -> Usage | None:
        """The usage since the last reading that gave one, which a lump takes past 100%; None where it is unknown."""
        if self._last is None:
            self._start(time_ns, busy, clock)
            return None
        span_ns, elapsed = time_ns - self._last[0], _difference(clock, self._last[1])
        rise = _difference(busy, self.highest)
        if elapsed == 0 or span_ns <= 0:
            return None
        room, one_second = elapsed * capacity, elapsed * SECOND_NS // span_ns
        if elapsed < 0 or not (self._is_client or -one_second <= rise <= room + one_second):
            self._corrections["jump"] += 1
            self._start(time_ns, busy, clock)
            return None
        if self._is_client and self._still_ns and rise > room:
            if rise > LUMP_FACTOR * room:
                self._lump_ns = min(self._still_ns + span_ns, rise * span_ns // elapsed)
            room += room * self._still_ns // span_ns
        if rise < 0:
            self._corrections["dip"] += 1
        else:
            self.highest = busy
            if rise > room:
                self._corrections["excess"] += 1
        owed = max(rise, 0) + self._carried
        credited = min(owed, room)
        self._carried = min(owed - credited, elapsed * capacity * (2 if self._is_client else 1))
        self._still_ns = 0 if credited else self._still_ns + span_ns
        self._last = (time_ns, clock)
        return Usage(credited * span_ns // elapsed, span_ns)

    def _start(self, time_ns: int, busy: int, clock: int) -> None:
        self._last, self.highest, self._carried, self._still_ns = (time_ns, clock), busy, 0, 0
