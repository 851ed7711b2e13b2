"""Perfetto's trace.proto. Timestamps are nanoseconds since the epoch."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import IO

import numpy as np

from hrrd.analysis.demangle import demangle
from hrrd.analysis.names import Callee
from hrrd.analysis.query import Query, grouped, is_time
from hrrd.analysis.tree import CallTree
from hrrd.archive.format.head import wall_offset_ns
from hrrd.archive.format.segment import Segment
from hrrd.archive.read.arrays import Readings, join_readings
from hrrd.archive.read.process_reader import ProcessReader
from hrrd.export.protobuf import double, message, number, text
from hrrd.records import CPU_TIME, ROLLUP_TID, Series, is_of_a_gpu_process

# The fields of TracePacket.
_CLOCKS, _TIMESTAMP, _SEQUENCE, _EVENT, _INTERNED, _FLAGS, _TRACK, _SAMPLE = 6, 8, 10, 11, 12, 13, 60, 66
_STATE_CLEARED, _NEEDS_STATE = number(_FLAGS, 1), number(_FLAGS, 2)
_BEGIN, _END, _INSTANT, _COUNTER = (number(9, kind) for kind in range(1, 5))
_REALTIME, _BOOTTIME = 1, 6
_FIRST_MADE_UP_ID = 2**30
_MAX_NAME_LENGTH = 1000


def write(query: Query, file: IO[bytes]) -> list[str]:
    trace = _Trace(query, file)
    for source, segments in query.read():
        trace.start(source)
        for segment in segments:
            trace.add(segment)
        trace.add_hip_calls(source)
    return []


class _Trace:
    """Writes the packets of one Perfetto trace."""

    def __init__(self, query: Query, file: IO[bytes]) -> None:
        self._query, self._write = query, file.write
        self._uuids, self._made_up_ids = itertools.count(1), itertools.count(_FIRST_MADE_UP_ID)
        self._device_tracks: dict[Hashable, int] = {}
        self._device_ends: dict[Hashable, int] = {}
        self._tracks: dict[Hashable, int] = {}
        self._threads: dict[Hashable, tuple[int, int, int]] = {}
        self._slice_ends: dict[int, int] = {}
        self._pid = self._real_pid = self._process = self._offset_ns = 0
        self._host: str | None = None
        self._hosts_of_ids: dict[int, str | None] = {}
        start_ns = min((start for start, _ in query.spans()), default=0)
        clocks = (message(1, number(1, clock), number(2, start_ns)) for clock in (_BOOTTIME, _REALTIME))
        self._packet(message(_CLOCKS, *clocks))

    def start(self, source: ProcessReader) -> None:
        summary = source.entry.summary
        self._host = summary.process.host if summary and self._query.selected.has_several_hosts else None
        self._tracks, self._threads, self._slice_ends, self._pid = {}, {}, {}, self._unique(source.entry.pid)
        self._real_pid = source.entry.pid
        self._offset_ns = summary.wall_offset_ns if summary else wall_offset_ns()
        labels = [f"{key}={value}" for key, value in summary.process.labels.items()] if summary else []
        labels += [f"host={self._host}", f"pid={self._real_pid}"] if self._host else []
        name = self._with_host(summary.process.comm if summary else "[unknown]")
        self._process = self._add_process(self._pid, name, labels)

    def _unique(self, real_id: int) -> int:
        """Perfetto would take two hosts' tasks of one number for one, so the later host's gets a made-up number."""
        return real_id if self._hosts_of_ids.setdefault(real_id, self._host) == self._host else next(self._made_up_ids)

    def _with_host(self, name: str) -> str:
        return f"{name} on {self._host}" if self._host else name

    def add(self, segment: Segment) -> None:
        self._offset_ns = segment.head.wall_offset_ns
        self._add_samples(segment)
        self._add_waits(segment)
        self._add_python(segment)
        self._add_counts(segment)
        for series, readings in join_readings([segment]).items():
            self._add_readings(segment, series, readings)
        for note in segment.notes:
            details = {key: str(value) for key, value in note.details.items()}
            self._event(
                note.time_ns, self._track("events", self._process, "events"), _INSTANT, _named(note.kind, details)
            )

    def add_hip_calls(self, source: ProcessReader) -> None:
        with source.hrr_file() as file:
            for call in file.calls(*source.bounds(self._query.window)) if file else ():
                track = self._track(("hip", call.tid), self._process, f"HIP calls {call.tid}")
                details = {"api": call.api} | ({} if call.size is None else {"bytes": str(call.size)})
                self._event(call.time_ns, track, _INSTANT, _named(demangle(call.kernel or call.api), details))

    def _packet(self, *fields: bytes) -> None:
        self._write(message(1, number(_SEQUENCE, 1), *fields))

    def _event(self, time_ns: int, track: int, kind: bytes, fields: bytes = b"") -> None:
        self._packet(number(_TIMESTAMP, time_ns + self._offset_ns), message(_EVENT, kind, number(11, track), fields))

    def _add_track(self, *fields: bytes) -> int:
        self._packet(message(_TRACK, number(1, uuid := next(self._uuids)), *fields))
        return uuid

    def _add_process(self, pid: int, name: str, labels: list[str]) -> int:
        return self._add_track(message(3, number(1, pid), text(6, name), *(text(8, label) for label in labels)))

    def _track(self, key: Hashable, parent: int, name: str, counter_unit: str | None = None) -> int:
        tracks = self._tracks if parent else self._device_tracks
        if key not in tracks:
            counter = b"" if counter_unit is None else message(8, text(6, counter_unit))
            tracks[key] = self._add_track(text(2, name), number(5, parent) if parent else b"", counter)
        return tracks[key]

    def _thread(self, segment: Segment, thread_number: int) -> tuple[int, int, int]:
        """Its pid, tid and track. What has no id of its own gets one above any real one."""
        thread = segment.definitions.thread(thread_number)
        if (key := thread.tid if thread.tid > 0 else (thread.tid, thread.name)) not in self._threads:
            if thread.tid == self._real_pid:
                tid = self._pid
            else:
                tid = self._unique(thread.tid) if thread.tid > 0 else next(self._made_up_ids)
            pid = self._pid if thread.tid != ROLLUP_TID else tid
            if not thread.tid:
                self._add_process(pid, thread.name, [f"short-lived children of {self._pid}"])
            track = self._add_track(message(4, number(1, pid), number(2, tid), text(5, thread.name)))
            self._threads[key] = (pid, tid, track)
        return self._threads[key]

    def _add_samples(self, segment: Segment) -> None:
        if not len((rows := segment.samples).time_ns):
            return
        tree = CallTree(self._query.names())
        nodes = tree.add(segment.definitions, rows.stack)
        self._packet(_STATE_CLEARED, message(_INTERNED, *_interned_frames(tree.names.callees)))
        frames = [number(2, function + 1) for function in range(len(tree.names.callees))]
        for node in np.unique(nodes).tolist():
            stack = message(7, number(1, node), *map(frames.__getitem__, reversed(tree.path(node))))
            self._packet(_NEEDS_STATE, message(_INTERNED, stack))
        whose = {}
        for thread in np.unique(rows.thread).tolist():
            pid, tid, _ = self._thread(segment, thread)
            whose[thread] = number(1, 0) + number(2, pid) + number(3, tid)
        times = (rows.time_ns + self._offset_ns).tolist()
        for time_ns, thread, node in zip(times, rows.thread.tolist(), nodes.tolist(), strict=True):
            self._packet(_NEEDS_STATE, number(_TIMESTAMP, time_ns), message(_SAMPLE, whose[thread], number(4, node)))

    def _add_waits(self, segment: Segment) -> None:
        rows, tree = segment.waits, CallTree(self._query.names())
        if not len(rows.time_ns):
            return
        nodes, (waiters, _) = tree.add(segment.definitions, rows.stack), tree.waiters()
        fields: dict[tuple[int, bool], bytes] = {}
        columns = (column.tolist() for column in (rows.time_ns, rows.span_ns, rows.thread, nodes, rows.preempted))
        for end_ns, span_ns, thread, node, preempted in zip(*columns, strict=True):
            if (node, preempted) not in fields:
                path = [tree.names.callees[function].name for function in tree.path(waiters[node])]
                name = f"{'preempted' if preempted else 'asleep'} in {path[0]}"
                fields[node, preempted] = _named(name, {"stack": " < ".join(path)})
            track = self._thread(segment, thread)[2]
            start_ns = max(end_ns - span_ns, self._slice_ends.get(track, 0))
            if start_ns < end_ns:
                self._event(start_ns, track, _BEGIN, fields[node, preempted])
                self._event(end_ns, track, _END)
                self._slice_ends[track] = end_ns

    def _add_python(self, segment: Segment) -> None:
        """A flame chart: a function's slice lasts for as long as one sample after another holds it."""
        rows, tree = segment.python_samples, CallTree(self._query.names())
        if not len(rows.time_ns):
            return
        nodes = tree.add(segment.definitions, rows.stack)
        fields = [_named(callee.name, {"file": callee.path}) for callee in tree.names.callees]
        for thread, chosen in grouped(rows.thread):
            tid = self._thread(segment, thread)[1]
            track = self._track(("python", tid), self._process, f"Python {tid}")
            open_calls: list[int] = []
            end_ns = self._slice_ends.get(track, 0)
            chosen = chosen[np.argsort(rows.time_ns[chosen], kind="stable")]
            for time_ns, span_ns, node in zip(
                *(c[chosen].tolist() for c in (rows.time_ns, rows.weight, nodes)), strict=True
            ):
                path = tree.path(node)[::-1]
                follows = time_ns - end_ns < 2 * span_ns
                kept = sum(itertools.takewhile(bool, map(int.__eq__, open_calls, path))) if follows else 0
                for _ in open_calls[kept:]:
                    self._event(end_ns, track, _END)
                for function in path[kept:]:
                    self._event(end_ns if follows else time_ns - span_ns, track, _BEGIN, fields[function])
                open_calls, end_ns = path, max(end_ns, time_ns)
            for _ in open_calls:
                self._event(end_ns, track, _END)
            self._slice_ends[track] = end_ns

    def _add_counts(self, segment: Segment) -> None:
        """The process's rate of each counter, in the intervals between the times at which threads were read."""
        rows = segment.counts
        if not len(rows.time_ns):
            return
        end_ms = -(-rows.time_ns // 10**6)
        start_ms = np.minimum((rows.time_ns - rows.span_ns) // 10**6, end_ms - 1)
        start_ms = np.where(rows.span_ns > 10**7, -((rows.span_ns - rows.time_ns) // 10**6), start_ms)
        edges, at = np.unique(np.append(start_ms, end_ms), return_inverse=True)
        for counter, deltas in zip(segment.head.capture.counters, rows.deltas, strict=True):
            if counter.multiplexable and not rows.running_ns.any():
                continue
            rates = deltas / (end_ms - start_ms) * (1e-6 if is_time(counter.name) else 1e3)
            levels = np.bincount(at, np.append(rates, -rates)).cumsum().clip(0).round(6)
            name, unit = ("CPUs" if counter.name == CPU_TIME else counter.name), "" if is_time(counter.name) else "/s"
            track = self._track(("counter", name), self._process, name, unit)
            for time_ms, level in zip(edges.tolist(), levels.tolist(), strict=True):
                self._event(time_ms * 10**6, track, _COUNTER, double(44, level))

    def _add_readings(self, segment: Segment, series: Series, readings: Readings) -> None:
        is_device = series.name.startswith("gpu_") and not is_of_a_gpu_process(series.name)
        key = (segment.head.process.id.boot_id, series)
        values, unit = readings.value.astype(float), series.unit
        if series.kind == "counter":
            values = values / np.maximum(readings.span_ns, 1) * (100 if unit == "ns" else 1e9)
            unit = "%" if unit == "ns" else f"{unit}/s"
        name = " ".join([series.name, *(value for label, value in series.labels if label != "capacity")])
        track = self._track(key, 0 if is_device else self._process, self._with_host(name) if is_device else name, unit)
        starts = readings.time_ns - readings.span_ns
        if is_device:
            # Every process's archive has these. Processes come oldest first, so only what is later is new.
            is_new = starts >= self._device_ends.get(key, 0)
            self._device_ends[key] = max(self._device_ends.get(key, 0), int(readings.time_ns.max()))
            starts, values = starts[is_new], values[is_new]
        for start_ns, value in zip(starts.tolist(), values.tolist(), strict=True):
            self._event(start_ns, track, _COUNTER, double(44, value))


def _named(name: str, details: dict[str, str]) -> bytes:
    annotations = (message(4, text(10, key), text(6, value[:_MAX_NAME_LENGTH])) for key, value in details.items())
    return text(23, name[:_MAX_NAME_LENGTH]) + b"".join(annotations)


def _raw_build_id(in_hex: str | None) -> bytes:
    """Perfetto spells the bytes in hex itself. An archive may hold any text here."""
    try:
        return bytes.fromhex(in_hex or "")
    except ValueError:
        return b""


def _interned_frames(callees: list[Callee]) -> list[bytes]:
    mappings: dict[tuple[str, str | None], int] = {}
    parts = []
    for frame, callee in enumerate(callees, 1):
        if (key := (callee.path, callee.build_id)) not in mappings:
            mappings[key] = mapping = len(mappings) + 1
            parts.append(message(17, number(1, mapping), text(2, callee.path.lstrip("/"))))
            parts.append(message(16, number(1, mapping), message(2, _raw_build_id(callee.build_id))))
            parts.append(message(19, number(1, mapping), number(2, mapping), number(7, mapping)))
        parts.append(message(5, number(1, frame), text(2, callee.name)))
        parts.append(message(6, number(1, frame), number(2, frame), number(3, mappings[key]), number(4, 0)))
    return parts
