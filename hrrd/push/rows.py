"""Decodes the rows that profiles are made of, from single data records."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hrrd.archive.format.body import END_BITS, Load, MalformedError, Table, unpack
from hrrd.archive.format.definitions import Ints, ints
from hrrd.archive.format.framing import Packet
from hrrd.archive.format.head import Head
from hrrd.archive.format.window import Window
from hrrd.records import CPU_TIME

CPU, OFF_CPU = "cpu", "off_cpu"


class TimedRows(NamedTuple):
    """Samples or waits, each with the time that it stands for. `wall_ns` is since the epoch."""

    wall_ns: Ints
    thread: Ints
    node: Ints
    weight_ns: Ints


class NoCpuTimeError(Exception):
    """A record's samples were triggered by another event, and say nothing of time."""


def decode_rows(packet: Packet, head: Head, window: Window) -> dict[str, TimedRows]:
    """Those in a window, by kind. A wait across its edge is cut in proportion. Raises MalformedError too."""
    tables = {table: [*map(ints, columns)] for table, columns in unpack(packet, Load())[1].items()}
    since_ns, until_ns = window.bounds(head.wall_offset_ns)
    found = {}
    if samples := tables.get(Table.SAMPLES):
        steps, thread, stack, weight = _first(samples, 4)
        time_ns = packet.first_ns + steps.cumsum()
        weight = weight if head.capture.counters[0].is_time else _cpu_deltas(tables, head, len(weight))
        found[CPU] = (time_ns, thread, stack, weight * ((time_ns >= since_ns) & (time_ns < until_ns)))
    if waits := tables.get(Table.WAITS):
        steps, span_ns, thread, stack, weight = _first(waits, 5)
        time_ns = packet.first_ns + steps.cumsum()
        inside = np.maximum(0, np.minimum(time_ns, until_ns) - np.maximum(time_ns - span_ns, since_ns))
        cut = np.rint(weight * (inside / np.maximum(span_ns, 1))).astype(np.int64)
        found[OFF_CPU] = (np.minimum(time_ns, until_ns), thread, stack, np.where(inside < span_ns, cut, weight))
    return {
        kind: TimedRows(time_ns[kept] + head.wall_offset_ns, thread[kept], stack[kept] >> END_BITS, weight[kept])
        for kind, (time_ns, thread, stack, weight) in found.items()
        if (kept := weight > 0).any()
    }


def _first(columns: list[Ints], count: int) -> list[Ints]:
    if len(columns) < count:
        raise MalformedError("a table lacks columns")
    return columns[:count]


def _cpu_deltas(tables: dict[int, list[Ints]], head: Head, rows: int) -> Ints:
    for counter, deltas in zip(head.capture.counters, tables.get(Table.SAMPLE_COUNTERS, ()), strict=False):
        if counter.name == CPU_TIME and len(deltas) == rows:
            return deltas
    raise NoCpuTimeError
