"""Counter values: the read formats, and scaling for multiplexing."""

from __future__ import annotations

import struct
from typing import NamedTuple

from hrrd.perf.abi import ReadFormat


class Count(NamedTuple):
    """One event's value. Fields that the read format leaves out are None."""

    value: int
    id: int | None = None
    lost: int | None = None


class GroupCount(NamedTuple):
    """The result of one read: a count for each member, or a single one without `ReadFormat.GROUP`."""

    counts: tuple[Count, ...]
    time_enabled: int | None = None
    time_running: int | None = None

    @property
    def values(self) -> list[int]:
        return [count.value for count in self.counts]


class ReadLayout:
    """The layout that one `read_format` gives to read(2), to samples and to READ records."""

    def __init__(self, read_format: int) -> None:
        self._group = bool(read_format & ReadFormat.GROUP)
        self._enabled = bool(read_format & ReadFormat.TOTAL_TIME_ENABLED)
        self._running = bool(read_format & ReadFormat.TOTAL_TIME_RUNNING)
        self._id = bool(read_format & ReadFormat.ID)
        self._lost = bool(read_format & ReadFormat.LOST)
        self.head_words = self._group + self._enabled + self._running
        self.member_words = 1 + self._id + self._lost

    def size(self, members: int) -> int:
        return 8 * (self.head_words + self.member_words * (members if self._group else 1))

    def unpack(self, data: bytes, offset: int = 0) -> tuple[GroupCount, int]:
        """Decode the values at `offset`, and give the offset after them."""
        members = struct.unpack_from("Q", data, offset)[0] if self._group else 1
        size = self.size(members)
        first, *rest = struct.unpack_from(f"{size // 8}Q", data, offset)
        # The times follow the first word, which is the member count of a group and the value otherwise.
        enabled = rest.pop(0) if self._enabled else None
        running = rest.pop(0) if self._running else None
        words = iter(rest if self._group else [first, *rest])
        counts = tuple(
            Count(value, next(words) if self._id else None, next(words) if self._lost else None) for value in words
        )
        return GroupCount(counts, enabled, running), offset + size


class Scaler:
    """Estimates a multiplexed counter's total from successive reads, so that it never falls.

    Scaling the cumulative value would fall whenever the counter's share of time rises, so each
    interval is scaled by itself. An interval in which the counter never ran waits for the next.
    """

    def __init__(self) -> None:
        self.total: int | None = None
        self._last = (0, 0, 0)

    def update(self, value: int, time_enabled: int, time_running: int) -> int | None:
        """The estimate so far; None until the counter has run at all."""
        last_value, last_enabled, last_running = self._last
        running = time_running - last_running
        if running > 0:
            enabled = max(time_enabled - last_enabled, running)
            self.total = (self.total or 0) + max(value - last_value, 0) * enabled // running
            self._last = (value, time_enabled, time_running)
        return self.total
