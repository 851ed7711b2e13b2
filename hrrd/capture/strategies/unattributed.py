"""What a whole has used beyond the parts that were counted one by one."""

from __future__ import annotations

from collections.abc import Sequence
from operator import sub

from hrrd.records import Counts, Thread

SHORT_LIVED, SHORT_LIVED_THREADS = "[short-lived]", "[short-lived threads]"


class Unattributed:
    """Gives out the difference between a whole's running totals and the sum of its parts' totals, as rows.

    The parts are read a little after the whole, and some of them late. So the whole counts only from the next
    call on: nothing is given out that a part would claim afterwards.
    """

    def __init__(self, start_ns: int) -> None:
        self._until_ns = start_ns
        self._at_start: list[int] | None = None
        self._whole: list[int] = []
        self._given: list[int] = []

    @classmethod
    def from_zero(cls, start_ns: int, counters: int) -> Unattributed:
        """For a whole and parts that have counted nothing yet."""
        made = cls(start_ns)
        made._at_start = made._whole = made._given = [0] * counters
        return made

    def take(
        self, thread: Thread, now_ns: int, whole: Sequence[int], parts: Sequence[int], *, last: bool = False
    ) -> Counts | None:
        """Unless they started from zero, the first call says where the totals start."""
        if self._at_start is None:
            self._at_start = list(map(sub, whole, parts))
            self._whole, self._given = list(whole), [0] * len(whole)
        earlier, self._whole = self._whole, list(whole)
        settled = whole if last else earlier
        due = [
            max(given, total - at_start - of_parts)
            for given, total, at_start, of_parts in zip(self._given, settled, self._at_start, parts, strict=True)
        ]
        span_ns, self._until_ns = max(0, now_ns - self._until_ns), now_ns
        deltas, self._given = list(map(sub, due, self._given)), due
        return Counts(now_ns, span_ns, thread, 0, 0, deltas) if any(deltas) else None
