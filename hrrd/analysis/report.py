"""The report on one process, as the JSON that docs/report.md describes."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from hrrd.analysis.curves import Steps
from hrrd.analysis.hip import summarise_calls
from hrrd.analysis.history import History, last_minutes
from hrrd.analysis.profile import Profile
from hrrd.analysis.query import SECOND_NS, Query, of_threads
from hrrd.analysis.readings import ReadingTable
from hrrd.archive.format.segment import Segment
from hrrd.archive.format.window import Window
from hrrd.archive.read.arrays import join_readings
from hrrd.archive.read.process_reader import ProcessReader
from hrrd.records import SHORT_THREADS, CaptureInfo, Note

SCHEMA_VERSION = 1
MAX_GAPS = 1000
MAX_ROLLUPS = 500
_MAX_SOURCES = 100
_MAX_CAPTURES = 20
_TIMELINE_STEPS = 60


def report(query: Query) -> Iterator[dict[str, Any]]:
    """Each process, and after it one entry with pid 0 for each roll-up of its short-lived children."""
    for source, segments in query.read():
        yield from _report_process(query, source, segments)


def _report_process(query: Query, source: ProcessReader, segments: Iterator[Segment]) -> Iterator[dict[str, Any]]:
    identity = _identity(source, query.window)
    start_ns, end_ns = identity.get("start_ns", 0), identity.get("end_ns", 0)
    steps = Steps(start_ns, end_ns, SECOND_NS // 4, _TIMELINE_STEPS)
    story, readings, history = _HeadsAndNotes(), ReadingTable(), History(steps)
    profiles: dict[str | None, Profile] = defaultdict(lambda: Profile(query.names()))
    for segment in segments:
        story.add(segment)
        readings.add(by_series := join_readings([segment]))
        for owner, part in _by_owner(segment):
            profiles[owner if owner in profiles or len(profiles) < MAX_ROLLUPS else "[other]"].add(part)
            if owner is None and steps.count > 1:
                history.add(part, by_series)
    common = identity | story.capture_json()
    process = common | profiles[None].as_json() | story.as_json()
    series = readings.as_json()
    process["gpu"] = [row for row in series if row["name"].startswith("gpu_")]
    process["resources"] = [row for row in series if not row["name"].startswith("gpu_")]
    process["absent_counters"] |= story.capture.absent_counters if story.capture else {}
    if (summary := source.entry.summary) and not source.entry.is_being_written:
        process["end"] = summary.end or (process["end"] if end_ns == summary.last_ns else None)
        process["last_seen_ns"] = summary.last_ns
        if end_ns == summary.last_ns and steps.count >= 4 and (query.window.since or not _ended_well(process["end"])):
            process["last_minutes"] = last_minutes(query, source.entry, start_ns, end_ns)
    if steps.count > 1:
        process["timeline"] = history.as_json()
    if verdicts := source.verdicts():
        process["iket"] = verdicts
    with source.hrr_file() as file:
        if file and file.version:
            process["hip"] = summarise_calls(file.calls(*source.bounds(query.window)))
    hrr_alone_complete = source.entry.route is None and bool(file and file.closed)
    state = {"complete": source.complete or hrr_alone_complete, "problems": source.problems}
    if not process["threads"] and any(status["source"] == SHORT_THREADS for status in process["sources"]):
        process["counters"] = {}  # unknown, which is not zero
        process.pop("unsampled_ns", None)
    if process["threads"] or not query.chooses_threads:
        yield process | state
    common.pop("command_line", None)
    for name, profile in profiles.items():
        if name is not None and (rollup := profile.as_json())["threads"]:
            whose = {"pid": 0, "parent_pid": source.entry.pid, "comm": name, "rolled_up": story.rolled_up[name]}
            empty = {"lost": 0, "threads": [], "gaps": [], "sources": [], "gpu": [], "resources": []}
            yield common | rollup | whose | state | empty


def _ended_well(end: dict[str, Any] | None) -> bool:
    return (
        end is not None
        and end["reason"] != "interrupted"
        and not any(map(end.get, ("exit_code", "signal", "oom_kill")))
    )


def _by_owner(segment: Segment) -> Iterator[tuple[str | None, Segment]]:
    """The process's own rows under None, and each roll-up's under its name."""
    rollups: dict[str, list[int]] = defaultdict(list)
    for number, thread in segment.definitions.threads.items():
        if thread.tid == 0:
            rollups[thread.name if thread.name in rollups or len(rollups) < MAX_ROLLUPS else "[other]"].append(number)
    others = [number for numbers in rollups.values() for number in numbers]
    yield None, of_threads(segment, others, invert=True) if others else segment
    rest = of_threads(segment, others) if others else segment
    for name, numbers in rollups.items():
        yield name, of_threads(rest, numbers)


def _identity(source: ProcessReader, window: Window) -> dict[str, Any]:
    result: dict[str, Any] = {"pid": source.entry.pid, "comm": "[unknown]", "running": source.entry.is_being_written}
    if summary := source.entry.summary:
        process = summary.process
        since_ns, until_ns = source.bounds(window)
        result |= {
            "comm": process.comm,
            "parent_pid": process.parent_pid,
            "host": process.host,
            "uid": process.uid,
            "labels": process.labels,
            "start_ns": max(summary.first_ns, since_ns),
            "end_ns": min(summary.last_ns, until_ns),
            "wall_offset_ns": summary.wall_offset_ns,
        }
        if process.command_line and (blob := source.blob(process.command_line)):
            result["command_line"] = shlex.join(blob.decode("utf-8", "backslashreplace").rstrip("\0").split("\0"))
    return result


class _HeadsAndNotes:
    """What the heads and the notes tell."""

    def __init__(self) -> None:
        self.capture: CaptureInfo | None = None
        self.rolled_up: Counter[str] = Counter()
        self._captures: list[dict[str, Any]] = []
        self._lost = 0
        self._gaps: list[dict[str, Any]] = []
        self._sources: dict[str, dict[str, str]] = {}
        self._end: dict[str, Any] | None = None

    def add(self, segment: Segment) -> None:
        self.capture = segment.head.capture
        if (capture := _describe_capture(self.capture)) in self._captures:
            self._captures.remove(capture)
        self._captures = [*self._captures[-_MAX_CAPTURES:], capture]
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
        return {"capture": self._captures[-1], "earlier_captures": self._captures[:-1]} if self._captures else {}

    def as_json(self) -> dict[str, Any]:
        return {"lost": self._lost, "gaps": self._gaps, "sources": list(self._sources.values()), "end": self._end}


def _describe_capture(capture: CaptureInfo) -> dict[str, Any]:
    rate = {"frequency_hz": capture.frequency_hz} if capture.frequency_hz else {"period": capture.period}
    return {"strategy": capture.strategy, "trigger": capture.counters[0].name, "stacks": capture.stacks} | rate
