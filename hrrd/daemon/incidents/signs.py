"""Cheap signs that a job may hang or have a straggler. They only decide when its archive is worth examining."""

from __future__ import annotations

import functools
import statistics
from collections import Counter, deque
from collections.abc import Sequence

from hrrd.records import PYTHON_MODULE, PYTHON_PREFIX, Batch, Stack, is_own_code, is_own_program

STILL_S = 12

_BUCKET_S, _EARLIER_S, _COMPARED_S = 2, 30, 20
_MOST_LINES, _NEARLY_ALL = 6, 0.9
_NOTABLE_SHARE, _NOTABLE_NS = 0.05, 250_000_000
_UNLIKE_SHARE = 0.15
_MAX_LINES_IN_A_BUCKET = 200

_Line = tuple[str | None, int, bool]
"""A function, its line if it is Python's, and whether the thread waited there."""


class RecentLines:
    """Where one process has spent the last minute: its main thread, and other threads that run the user's code."""

    def __init__(self, pid: int) -> None:
        self.has_code = False
        """Whether it was seen in Python or in a program of the user's."""
        self._pid = pid
        self._buckets: deque[tuple[int, Counter[_Line]]] = deque(maxlen=(STILL_S + _EARLIER_S) // _BUCKET_S + 1)
        self._ceased: set[_Line] = set()
        self._was_ceasing = False

    @property
    def has_rows(self) -> bool:
        return bool(self._buckets)

    @property
    def is_still(self) -> bool:
        """Whether lines that have ceased are still away."""
        return bool(self._ceased)

    def add(self, batch: Batch, now_s: float) -> None:
        if not self._buckets or now_s >= self._buckets[-1][0] + _BUCKET_S:
            self._buckets.append((int(now_s), Counter()))
        lines = self._buckets[-1][1]
        rows = [(row.thread.tid, row.stack, row.weight, False) for row in batch.samples]
        rows += [(r.thread.tid, r.stack, r.weight_ns, True) for r in batch.waits if r.thread.tid == self._pid]
        for tid, stack, weight, waits in rows:
            name, line, is_own = _innermost(stack)
            if (is_own or tid == self._pid) and len(lines) < _MAX_LINES_IN_A_BUCKET:
                lines[name, line, waits] += weight
                self.has_code |= name is not None

    def has_just_stopped(self, now_s: float) -> bool:
        """True once, when lines that it kept coming to have been away for a while and it keeps to a few others."""
        if len(self._buckets) < 2 or self._buckets[-1][0] < now_s - STILL_S - _EARLIER_S:  # most processes are idle
            self._was_ceasing = False
            return False
        recent = self.since(now_s - STILL_S)
        if len(self._ceased & recent.keys()) > len(self._ceased) // 2:
            self._ceased = set()
        was_ceasing, self._was_ceasing = self._was_ceasing, False
        if sum(weight for _, weight in recent.most_common(_MOST_LINES)) < _NEARLY_ALL * recent.total():
            return False
        earlier = [lines for start_s, lines in self._buckets if 0 < now_s - STILL_S - start_s <= _EARLIER_S]
        seen, weights = Counter(line for lines in earlier for line in lines), _summed(earlier)
        ceased = {line for line, buckets in seen.items() if buckets > 1 and line not in recent}
        # A job that mostly waits, and then waits for good in the same line, shows only in its time on the CPU.
        for whole in (weights.keys(), {line for line in weights if not line[2]}):
            ceased_ns = sum(weights[line] for line in ceased.intersection(whole))
            self._was_ceasing |= ceased_ns >= max(_NOTABLE_NS, _NOTABLE_SHARE * sum(weights[line] for line in whole))
        if self._was_ceasing and not was_ceasing:
            self._ceased = ceased
        return self._was_ceasing and not was_ceasing

    def since(self, start_s: float) -> Counter[_Line]:
        return _summed([lines for bucket_s, lines in self._buckets if bucket_s >= start_s])


def one_is_unlike_the_others(ranks: Sequence[RecentLines], now_s: float) -> bool:
    """Whether a rank spends a notable share of its time in lines where its peers do not."""
    times = [rank.since(now_s - _COMPARED_S) for rank in ranks]
    lines = {line for time in times for line, _ in time.most_common(_MOST_LINES)}
    usual = {line: statistics.median_low(time[line] for time in times) for line in lines}
    most_ns = max(sum(max(0, time[line] - usual[line]) for line in lines) for time in times)
    return most_ns >= _UNLIKE_SHARE * _COMPARED_S * 1e9


def _summed(buckets: list[Counter[_Line]]) -> Counter[_Line]:
    sums: Counter[_Line] = Counter()
    for lines in buckets:
        sums.update(lines)
    return sums


def _innermost(stack: Stack) -> tuple[str | None, int, bool]:
    """The innermost line of the user's own code, or else the innermost Python function, and which it is."""
    library = None
    for frame in stack.frames:
        if frame.module.path == PYTHON_MODULE and frame.function and (name := frame.function.name):
            if _is_own_function(name):
                return name, frame.offset, True
            library = library or name
    for frame in () if library else stack.frames:
        if frame.function and _is_own_program(frame.module.path):
            return frame.function.name, 0, True
    return library, 0, False


@functools.lru_cache(4096)
def _is_own_function(name: str) -> bool:
    return name.startswith(PYTHON_PREFIX) and is_own_code(name.removeprefix(PYTHON_PREFIX).partition(":")[2])


_is_own_program = functools.lru_cache(1024)(is_own_program)
