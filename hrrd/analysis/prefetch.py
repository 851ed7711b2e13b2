"""Decodes the next processes' segments on other CPUs, which is most of the work of reading a long job."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Sequence

from hrrd.analysis.forked import forked_map
from hrrd.archive.format.segment import Segment
from hrrd.archive.format.window import Window
from hrrd.archive.read.listing import Entry
from hrrd.archive.read.process_reader import ProcessReader

_MOST_CHILDREN = 3  # the caller keeps no more of them busy
_SHORTEST_LIFE_NS = 300 * 10**9
_FEWEST_BYTES, _MOST_BYTES = 512 << 10, 16 << 20  # a smaller one is not worth a fork, and a larger one not its memory


def prefetched(entries: Sequence[Entry], window: Window, children: int) -> Generator[list[Segment] | None, None, None]:
    """Each entry's segments, or None if the caller must read them. Whatever goes amiss is left to that reading."""

    def decode(entry: Entry) -> list[Segment] | None:
        reader = ProcessReader(entry)
        segments = list(reader.segments(window))
        return None if reader.problems or reader.was_pruned else segments

    is_ahead = [children > 1 and len(entries) > 1 and _is_worth_it(entry, window) for entry in entries]
    ahead = [entry for entry, wanted in zip(entries, is_ahead, strict=True) if wanted]
    with contextlib.closing(forked_map(decode, ahead, min(children, _MOST_CHILDREN))) as decoded:
        for wanted in is_ahead:
            yield next(decoded) if wanted else None


def _is_worth_it(entry: Entry, window: Window) -> bool:
    is_long = entry.summary is not None and entry.summary.last_ns - entry.summary.first_ns >= _SHORTEST_LIFE_NS
    return is_long and _FEWEST_BYTES <= ProcessReader(entry).stored_bytes(window) <= _MOST_BYTES
