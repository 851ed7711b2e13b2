"""A range of time to read."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from numbers import Integral

Moment = datetime | int | None
"""A wall-clock time, CLOCK_MONOTONIC in nanoseconds, or None for no bound."""

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
FOREVER = 2**63 - 1


def to_datetime(wall_ns: int) -> datetime:
    return (_EPOCH + timedelta(microseconds=max(0, min(wall_ns, FOREVER)) // 1000)).astimezone()


def to_wall_ns(moment: datetime) -> int:
    return (moment.astimezone() - _EPOCH) // timedelta(microseconds=1) * 1000


@dataclass(frozen=True)
class Window:
    """A range of time. From `since` up to, but without, `until`."""

    since: Moment = None
    until: Moment = None

    def __post_init__(self) -> None:
        for moment in (self.since, self.until):
            if not (moment is None or isinstance(moment, datetime | Integral)):
                raise TypeError(f"a time is a datetime, or an integer of monotonic nanoseconds, not {moment!r}")

    def bounds(self, wall_offset_ns: int) -> tuple[int, int]:
        """The range on the monotonic clock of one segment."""

        def convert(moment: Moment, default: int) -> int:
            if isinstance(moment, datetime):
                moment = to_wall_ns(moment) - wall_offset_ns
            return default if moment is None else max(0, min(int(moment), FOREVER))

        return convert(self.since, 0), convert(self.until, FOREVER)

    def shifted(self, by_ns: int) -> Window:
        """For a monotonic clock that is so much further on. A wall-clock time stays as it is."""
        moments = (self.since, self.until)
        return Window(*(each if each is None or isinstance(each, datetime) else each + by_ns for each in moments))

    def overlaps(self, first_ns: int, last_ns: int, wall_offset_ns: int) -> bool:
        if self.since is None and self.until is None:
            return True
        since, until = self.bounds(wall_offset_ns)
        return last_ns >= since and first_ns < until


ALL_TIME = Window()
