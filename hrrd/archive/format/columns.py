"""Joins the data tables of a segment's records into whole columns."""

from __future__ import annotations

from array import array
from collections import defaultdict

import numpy as np

from hrrd.archive.format.definitions import Ints


class ColumnJoiner:
    """A record has a second's few rows, so decoding each by itself would be most of a reader's work.

    This only notes where their columns lie, and later decodes one column of all records at once.
    """

    def __init__(self) -> None:
        self._raw = bytearray()
        self._places: dict[int, array[int]] = defaultdict(lambda: array("q"))
        """For each table and record: where the record starts, its first time, its rows, and its columns' offsets."""
        self._widths: dict[int, int] = {}

    def add(self, raw: bytes, first_ns: int, tables: dict[int, tuple[int, list[int]]]) -> None:
        """Each table must have the same number of columns in all records."""
        for table, (rows, offsets) in tables.items():
            self._places[table].extend((len(self._raw), first_ns, rows, *offsets))
            self._widths[table] = len(offsets)
        self._raw += raw

    def has(self, table: int) -> bool:
        return table in self._widths

    def columns(self, table: int, count: int) -> list[Ints]:
        if not self.has(table):
            return [np.zeros(0, np.int64) for _ in range(count)]
        starts, _, rows, *offsets = self._by_record(table)
        return [self._decoded(starts + each, rows) for each in offsets[:count]]

    def times(self, table: int, steps: Ints) -> Ints:
        """Adds a table's steps in time up, from each record's start."""
        if not self.has(table):
            return steps
        _, first_ns, rows, *_ = self._by_record(table)
        running = np.cumsum(steps)
        before = np.concatenate(([0], running[np.cumsum(rows)[:-1] - 1]))
        return running + np.repeat(first_ns - before, rows)

    def _by_record(self, table: int) -> list[Ints]:
        return list(np.frombuffer(self._places[table], np.int64).reshape(-1, 3 + self._widths[table]).T)

    def _decoded(self, offsets: Ints, rows: Ints) -> Ints:
        raw, total = np.frombuffer(self._raw, np.uint8), int(rows.sum())
        widths = raw[offsets]
        at = np.repeat(offsets + 1 - (np.cumsum(rows) - rows), rows) + np.arange(total)
        planes = np.zeros((total, 8), np.uint8)
        for plane in range(int(widths.max())):
            planes[:, plane] = raw.take(at, mode="clip") * np.repeat(widths > plane, rows)
            at += np.repeat(rows, rows)
        return planes.view("<i8").ravel()
