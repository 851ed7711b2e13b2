"""The report on one process, as the JSON that docs/report.md describes."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from hrrd.analysis.hip import summarise_calls
from hrrd.analysis.profile import Profile
from hrrd.analysis.readings import ReadingTable
from hrrd.archive.segment import Ints, Segment
from hrrd.archive.source import Source
from hrrd.archive.window import Window
from hrrd.records import CaptureInfo, Note

SCHEMA_VERSION = 1
MAX_GAPS = 1000
MAX_ROLLUPS = 500
_MAX_SOURCES = 100


def report_process(source: Source, window: Window) -> Iterator[dict[str, Any]]:
    """The process, and then one entry with pid 0 for each roll-up of its short-lived children."""
    story = _Story()
    profiles: dict[str | None, Profile] = defaultdict(Profile, {None: Profile()})
    readings = ReadingTable()
    for segment in source.segments(window):
        story.add(segment)
        readings.add(segment)
        samples, counts = (_by_owner(segment, rows.thread) for rows in (segment.samples, segment.counts))
        nothing = np.zeros(0, np.int64)
        for owner in dict.fromkeys([None, *counts, *samples]):
            name = owner if owner in profiles or len(profiles) < MAX_ROLLUPS else "[other]"
            profiles[name].add(segment, samples.get(owner, nothing), counts.get(owner, nothing))
    common = _identity(source, window) | story.capture_json()
    process = common | profiles.pop(None).as_json() | story.as_json()
    process["gpu"] = readings.as_json("gpu_")
    process["absent_counters"] |= story.capture.absent_counters if story.capture else {}
    with source.hrr_file() as file:
        if file and file.version:
            process["hip"] = summarise_calls(file.calls(*source.bounds(window)))
    hrr_alone_complete = source.entry.route is None and bool(file and file.closed)
    state = {"complete": source.complete or hrr_alone_complete, "problems": source.problems}
    yield process | state
    for name, profile in profiles.items():
        count = story.rolled_up[name or ""]
        identity = {"pid": 0, "parent_pid": source.entry.pid, "comm": name, "rolled_up": count, "lost": 0}
        common.pop("command_line", None)
        yield common | profile.as_json() | identity | state | {"threads": [], "gaps": [], "sources": [], "gpu": []}


def _by_owner(segment: Segment, threads: Ints) -> dict[str | None, Ints]:
    """Row numbers: the process's own under None, and each roll-up's under its name."""
    rollups = {number: thread.name for number, thread in segment.definitions.threads.items() if thread.tid == 0}
    if not rollups:
        return {None: np.arange(len(threads))}
    keys = np.where(np.isin(threads, list(rollups)), threads, -1)
    order = np.argsort(keys, kind="stable")
    numbers, starts = np.unique(keys[order], return_index=True)
    parts: dict[str | None, list[Ints]] = defaultdict(list)
    for number, rows in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
        parts[rollups.get(number)].append(rows)
    return {name: np.concatenate(rows) for name, rows in parts.items()}


def _identity(source: Source, window: Window) -> dict[str, Any]:
    result: dict[str, Any] = {"pid": source.entry.pid, "comm": "[unknown]", "running": source.entry.is_being_written}
    if summary := source.entry.summary:
        process = summary.process
        since_ns, until_ns = source.bounds(window)
        result |= {
            "comm": process.comm,
            "parent_pid": process.parent_pid,
            "uid": process.uid,
            "labels": process.labels,
            "start_ns": max(summary.first_ns, since_ns),
            "end_ns": min(summary.last_ns, until_ns),
            "wall_offset_ns": summary.wall_offset_ns,
        }
        if process.command_line and (blob := source.blob(process.command_line)):
            result["command_line"] = shlex.join(blob.decode("utf-8", "backslashreplace").rstrip("\0").split("\0"))
    return result


class _Story:
    """What the heads and the notes tell."""

    def __init__(self) -> None:
        self.capture: CaptureInfo | None = None
        self.rolled_up: Counter[str] = Counter()
        self._lost = 0
        self._gaps: list[dict[str, Any]] = []
        self._sources: dict[str, dict[str, str]] = {}
        self._end: dict[str, Any] | None = None

    def add(self, segment: Segment) -> None:
        self.capture = segment.head.capture
        for status in segment.head.process.sources:
            self._add_source(status._asdict())
        self._end = None  # an end before this segment was a pause
        for note in segment.notes:
            self._add_note(note)

    def _add_note(self, note: Note) -> None:
        details = note.details
        if note.kind == "gap":
            self._lost += details["lost"]
            if len(self._gaps) < MAX_GAPS:
                self._gaps.append(
                    {key: details[key] for key in ("start_ns", "reason", "lost")} | {"end_ns": note.time_ns}
                )
        elif note.kind == "source" and details["state"] != "working":
            self._add_source(details)
        elif note.kind == "rollup" and (details["comm"] in self.rolled_up or len(self.rolled_up) < MAX_ROLLUPS):
            self.rolled_up[details["comm"]] += details["count"]
        elif note.kind == "end":
            self._end = details

    def _add_source(self, status: dict[str, str]) -> None:
        if len(self._sources) < _MAX_SOURCES:
            self._sources[status["source"]] = {key: status[key] for key in ("source", "state", "reason")}

    def capture_json(self) -> dict[str, Any]:
        if self.capture is None:
            return {}
        capture = self.capture
        rate = {"frequency_hz": capture.frequency_hz} if capture.frequency_hz else {"period": capture.period}
        return {
            "capture": {"strategy": capture.strategy, "trigger": capture.counters[0].name, "stacks": capture.stacks}
            | rate
        }

    def as_json(self) -> dict[str, Any]:
        return {"lost": self._lost, "gaps": self._gaps, "sources": list(self._sources.values()), "end": self._end}
