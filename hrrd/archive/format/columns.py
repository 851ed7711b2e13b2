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

    def add(self, table: int, first_ns: int, rows: int, offsets: list[int]) -> None:
        """One table of the present record. It must have the same number of columns in all records."""
        self._places[table].fromlist([len(self._raw), first_ns, rows, *offsets])

    def end_record(self, raw: bytes) -> None:
        self._raw += raw

    def has(self, table: int) -> bool:
        return table in self._places

    def columns(self, table: int, count: int, *, has_times: bool) -> list[Ints]:
        """With `has_times`, the first has steps in time, which are added up from each record's start."""
        if not self.has(table):
            return [np.zeros(0, np.int64) for _ in range(count)]
        starts, first_ns, rows, *offsets = np.frombuffer(self._places[table], np.int64).reshape(-1, 3 + count).T
        columns = [self._decoded(starts + each, rows) for each in offsets]
        if has_times:
            running = np.cumsum(columns[0])
            before = np.concatenate(([0], running[np.cumsum(rows)[:-1] - 1]))
            columns[0] = running + np.repeat(first_ns - before, rows)
        return columns

    def _decoded(self, offsets: Ints, rows: Ints) -> Ints:
        raw, total = np.frombuffer(self._raw, np.uint8), int(rows.sum())
        at = np.repeat(offsets + 1 - (np.cumsum(rows) - rows), rows) + np.arange(total)
        planes = np.zeros((total, 8), np.uint8)
        widths, strides = np.repeat(raw[offsets], rows), np.repeat(rows, rows)
        for plane in range(int(widths.max())):
            planes[:, plane] = raw.take(at, mode="clip") * (widths > plane)
            at += strides
        return planes.view("<i8").ravel()
