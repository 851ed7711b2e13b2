"""Busy time from a percentage whose period and age the driver does not tell."""

from __future__ import annotations

from hrrd.gpu_series import SECOND_NS
from hrrd.records import Reading, Series

# nvml.h allows a period of up to a second, and the figure is then held for another. AMD documents nothing.
_ASSUMED_RESOLUTION_NS = 2 * SECOND_NS
_LONGEST_SPAN_NS = 2 * SECOND_NS
_LOW, _HIGH = 10, 90


class UnplacedPercentage:
    """Lets each percentage stand for the time since the last one, and bounds how late that may be.

    A figure that is averaged over a long period cannot swing from low to high quickly, and one that is held for a
    long period cannot change twice in quick succession. Until both have been seen, the worst is assumed.
    """

    def __init__(self, series: Series) -> None:
        self._series = series
        self._read_ns = self._changed_ns = self._extreme_ns = 0
        self._percent: int | None = None
        self._was_high = False
        self._quickest_change_ns = self._quickest_swing_ns = _ASSUMED_RESOLUTION_NS

    @property
    def resolution_ns(self) -> int:
        return min(2 * max(self._quickest_change_ns, self._quickest_swing_ns), _ASSUMED_RESOLUTION_NS)

    def add(self, now_ns: int, percent: int) -> list[Reading]:
        percent = min(max(percent, 0), 100)
        if self._percent is not None and percent != self._percent:
            if self._changed_ns:
                self._quickest_change_ns = min(self._quickest_change_ns, now_ns - self._changed_ns)
            self._changed_ns = self._read_ns  # the earliest that it can have been
        if not _LOW < percent < _HIGH:
            if self._extreme_ns and self._was_high != (percent >= _HIGH):
                self._quickest_swing_ns = min(self._quickest_swing_ns, now_ns - self._extreme_ns)
            self._extreme_ns, self._was_high = now_ns, percent >= _HIGH
        span_ns = now_ns - (self._read_ns or now_ns)
        self._read_ns, self._percent = now_ns, percent
        if span_ns > _LONGEST_SPAN_NS:
            span_ns = SECOND_NS // 10
        return [Reading(now_ns, span_ns, self._series, span_ns * percent // 100)] if span_ns > 0 else []
