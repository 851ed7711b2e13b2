"""Decodes the next processes' segments on other CPUs, which is most of the work of reading a long job."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from hrrd.archive.format.segment import Segment
from hrrd.archive.format.window import Window
from hrrd.archive.read.listing import Entry, open_root
from hrrd.archive.read.process_reader import ProcessReader

_SHORTEST_LIFE_NS = 300 * 10**9
_FEWEST_BYTES, _MOST_BYTES = 512 << 10, 16 << 20  # a smaller one is not worth a fork, and a larger one not its memory


class SegmentPrefetcher:
    """Forks a child for each of the next few processes. Whatever goes amiss there is left to the usual reading."""

    def __init__(self, entries: Sequence[Entry], window: Window, children: int) -> None:
        self._window, self._children = window, children
        self._waiting = deque(filter(self._is_worth_it, entries) if children > 1 and len(entries) > 1 else ())
        self._under_way: dict[int, tuple[BaseProcess, Connection]] = {}

    def take(self, entry: Entry) -> list[Segment] | None:
        """Call it for each entry, in order. None if the caller must read it."""
        self._start_more()
        if not (started := self._under_way.pop(id(entry), None)):
            return None
        try:
            segments: list[Segment] = started[1].recv()
        except (EOFError, OSError):
            return None
        finally:
            _stop(*started)
        self._start_more()
        return segments

    def close(self) -> None:
        while self._under_way:
            _stop(*self._under_way.popitem()[1])

    def _is_worth_it(self, entry: Entry) -> bool:
        is_long = entry.summary is not None and entry.summary.last_ns - entry.summary.first_ns >= _SHORTEST_LIFE_NS
        return is_long and _FEWEST_BYTES <= ProcessReader(entry).stored_bytes(self._window) <= _MOST_BYTES

    def _start_more(self) -> None:
        context = multiprocessing.get_context("fork")
        while self._waiting and len(self._under_way) < self._children:
            entry = self._waiting.popleft()
            with contextlib.suppress(OSError):
                ours, theirs = context.Pipe(duplex=False)
                with theirs:
                    child = context.Process(target=_decode, args=(entry, self._window, ours, theirs), daemon=True)
                    child.start()
                self._under_way[id(entry)] = child, ours


def _stop(child: BaseProcess, connection: Connection) -> None:
    connection.close()
    child.kill()
    child.join()


def _decode(entry: Entry, window: Window, parents_end: Connection, own_end: Connection) -> None:
    """The archive is opened anew, since a packed file's position would be shared."""
    parents_end.close()
    with contextlib.suppress(Exception, KeyboardInterrupt):
        reader = ProcessReader(replace(entry, root=open_root(entry.root.path)))
        segments = list(reader.segments(window))
        if not (reader.problems or reader.was_pruned):
            own_end.send(segments)
