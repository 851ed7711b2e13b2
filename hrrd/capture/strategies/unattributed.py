"""What a whole has used beyond the parts that were counted one by one."""

from __future__ import annotations

from collections.abc import Sequence
from operator import sub

from hrrd.records import Counts, Thread

SHORT_LIVED, SHORT_LIVED_THREADS = "[short-lived]", "[short-lived threads]"


class Remainder:
    """The parts are read a little after the whole, and some of them late. So the whole counts only from the next
    call on: nothing is given out that a part would claim afterwards."""

    def __init__(self, thread: Thread, start_ns: int) -> None:
        self._thread, self._until_ns = thread, start_ns
        self._origin: Sequence[int] | None = None
        self._whole: list[int] = []
        self._given: list[int] = []

    def take(self, now_ns: int, whole: Sequence[int], parts: Sequence[int], *, last: bool = False) -> Counts | None:
        """Both are running totals; the first call says where they start."""
        if self._origin is None:
            self._origin = list(map(sub, whole, parts))
            self._whole, self._given = list(whole), [0] * len(whole)
        earlier, self._whole = self._whole, list(whole)
        due = list(map(max, self._given, map(sub, map(sub, whole if last else earlier, self._origin), parts)))
        span_ns, self._until_ns = max(0, now_ns - self._until_ns), now_ns
        deltas, self._given = list(map(sub, due, self._given)), due
        return Counts(now_ns, span_ns, self._thread, 0, 0, deltas) if any(deltas) else None
