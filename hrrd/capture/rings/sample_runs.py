"""Reads small samples by column, which at high rates costs a third of reading them one by one."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter

from hrrd.capture.rings.record_format import SAMPLE, RawRecord

_ID, _TASK, TIME = 1, 3, 4  # words of a sample


class SampleRun:
    """Samples that follow each other in one CPU's ring. `bounds` has the word at which each starts, and the end."""

    def __init__(self, cpu: int, data: bytes, bounds: list[int]) -> None:
        self.cpu, self._data, self._bounds = cpu, data, bounds
        self._words = memoryview(data).cast("Q")
        self._pick = itemgetter(*bounds[:-1]) if len(bounds) > 2 else lambda words: [words[at] for at in bounds[:-1]]

    @classmethod
    def of(cls, cpu: int, data: bytes) -> SampleRun | None:
        """None if a record of another type is among them."""
        view, at, end, bounds = memoryview(data), 0, len(data) >> 3, [0]
        sizes, append = view.cast("H")[3::4], bounds.append
        while at < end:
            append(at := at + (sizes[at] >> 3 or end))
        samples = cls(cpu, data, bounds)
        return samples if at == end and set(samples._pick(view.cast("I")[::2])) <= {SAMPLE} else None

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def part(self, first: int, last: int | None = None) -> SampleRun:
        return SampleRun(self.cpu, self._data, self._bounds[first : None if last is None else last + 1])

    def column(self, word: int) -> Sequence[int]:
        column: Sequence[int] = self._pick(self._words[word:])
        return column

    def tails(self, word: int) -> list[bytes]:
        """Each sample from that word to its end."""
        data, bounds, skipped = self._data, self._bounds, 8 * word
        return [data[8 * start + skipped : 8 * end] for start, end in pairwise(bounds)]

    def records(self) -> list[RawRecord]:
        return [
            (time_ns, self.cpu, SAMPLE, data) for time_ns, data in zip(self.column(TIME), self.tails(0), strict=True)
        ]

    def split(self, time_ns: int) -> tuple[SampleRun, SampleRun]:
        cut = bisect.bisect_left(self._bounds, time_ns, hi=len(self), key=lambda at: self._words[at + TIME])
        return self.part(0, cut), self.part(cut)

    def runs(self) -> Iterator[SampleRun]:
        """Those of one thread and one event."""
        first = 0
        for _, run in groupby(zip(self.column(_ID), self.column(_TASK), strict=True)):
            last = first + len(list(run))
            yield self.part(first, last)
            first = last
