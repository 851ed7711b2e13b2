"""One page that needs no network. Its markup, style and scripts are in the folder `page`."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from importlib import resources
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

from hrrd import __version__
from hrrd.analysis.curves import Steps
from hrrd.analysis.gpu_idle.explain import explain_job
from hrrd.analysis.gpu_idle.results import JobIdleResult, gpu_name
from hrrd.analysis.gpu_idle.use import Use, find_uses
from hrrd.analysis.gpu_idle.verdict import describe_straggler
from hrrd.analysis.hosts import describe_joining
from hrrd.analysis.jobs import find_jobs
from hrrd.analysis.names import Role, abbreviate
from hrrd.analysis.query import OFF_CPU, SAMPLES, Query, StackRows, is_time, stacks_of, unknown_weight
from hrrd.analysis.tree import CallTree
from hrrd.analysis.wording import PYTHON_MISSING, describe_end
from hrrd.archive.format.segment import Segment
from hrrd.archive.read.process_reader import ProcessReader
from hrrd.errors import ArchiveError
from hrrd.export.page_lanes import Lanes
from hrrd.export.page_stacks import BUSY, IDLE, PageStacks
from hrrd.printable import printable
from hrrd.records import RUN_LABEL, ProcessId, with_script

_SCRIPTS = ("format.js", "data.js", "timeline.js", "flame.js", "table.js", "main.js")
_MOST_STEPS = 4096
_SHORTEST_STEP_NS = 5_000_000
_MAX_NAME_LENGTH = 600
_MAX_NOTES = 12
_MAX_GAPS = 500


def write(query: Query, file: IO[bytes], weight: str | None = None) -> list[str]:
    """`weight` is the one that the page shows first."""
    if not (spans := query.spans()):
        raise ArchiveError(
            f"{query.selected.where} holds only HRR's calls; hrrd report and --format perfetto show those"
        )
    page = _Page(query, Steps(min(s for s, _ in spans), max(e for _, e in spans), _SHORTEST_STEP_NS, _MOST_STEPS))
    for source, segments in query.read():
        for segment in segments:
            page.add(segment)
        page.end_process(source)
    arrays = _Arrays()
    document = page.as_json(arrays)
    known = [found["name"] for found in document["weights"]]
    if weight and weight not in known:
        raise unknown_weight(weight, known)
    file.write(_assemble(document | {"weight": weight}, arrays.encoded()))
    return []


class _Arrays:
    """Columns of numbers, which the page gets in one compressed block."""

    def __init__(self) -> None:
        self._compressor, self._size = zlib.compressobj(4), 0
        self._parts: list[bytes] = []

    def add(self, values: ArrayLike, kind: str) -> list[Any]:
        """Gives what the page needs to find it again. Bytes are stored in planes, which compress far better."""
        column = np.asarray(values).astype(f"<{kind}")
        self._parts.append(self._compressor.compress(column.view(np.uint8).reshape(-1, column.itemsize).T.tobytes()))
        self._size += column.nbytes
        return [kind, self._size - column.nbytes, len(column)]

    def encoded(self) -> str:
        return base64.b64encode(b"".join([*self._parts, self._compressor.flush()])).decode()


class _Page:
    """Collects the data that the page's scripts get as JSON."""

    def __init__(self, query: Query, steps: Steps) -> None:
        self._query, self._steps, self._names = query, steps, query.names()
        self._lanes = Lanes(steps, with_host=query.selected.has_several_hosts)
        self._stacks: dict[str, PageStacks] = defaultdict(lambda: PageStacks(self._names))
        self._estimated: set[str] = set()
        self._notes: dict[str, None] = {}
        self._gaps: list[list[Any]] = []
        self._lost = 0
        self._uses: dict[ProcessId, list[Use]] = defaultdict(list)
        self._idle_ns = self._observed_ns = 0
        jobs = [job for job in find_uses(query) if job.uses]
        self._verdicts = [line for job in jobs for line in _verdicts(explain_job(query, job))]
        for use in (use for job in jobs for use in job.uses):
            summary = use.members[0].entry.summary
            self._lanes.add_use(use, summary.wall_offset_ns if summary else 0)
            self._idle_ns += use.activity.idle_ns
            self._observed_ns += use.activity.observed_ns
            self._notes |= dict.fromkeys(use.remarks)
            for member in use.members:
                self._uses[member.process.id].append(use)

    def add(self, segment: Segment) -> None:
        self._lanes.add(segment)
        offset_ns = segment.head.wall_offset_ns
        for note in segment.notes:
            if note.kind == "gap":
                self._lost += note.details["lost"]
                times = np.array([note.details["start_ns"], note.time_ns]) + offset_ns
                if len(self._gaps) < _MAX_GAPS:
                    self._gaps.append([*self._steps.place(times).tolist(), printable(note.details["reason"])])
        for rows in stacks_of(segment):
            self._add_stacks(segment, rows)

    def _add_stacks(self, segment: Segment, rows: StackRows) -> None:
        stacks = self._stacks[rows.kind]
        self._estimated.update(list(rows.weights)[1:-1])
        splits = [use.activity.split(rows.time_ns, rows.span_ns) for use in self._uses.get(segment.head.process.id, ())]
        idle, busy = np.mean(splits, axis=0) if splits else np.zeros((2, len(rows.stack)))
        places = {
            "time": rows.time_ns + segment.head.wall_offset_ns,
            "span": rows.span_ns,
            "thread": self._lanes.thread_numbers(segment, rows.thread),
            "node": stacks.tree.add(segment.definitions, rows.stack),
        }
        stacks.add(places, rows.weights, {IDLE: idle, BUSY: busy} if self._uses else {})

    def end_process(self, source: ProcessReader) -> None:
        self._lanes.end_process()
        self._notes |= dict.fromkeys(f"Damage: {problem}" for problem in source.problems)
        if not (summary := source.entry.summary):
            return
        if (end := summary.end or {}).get("oom_kill") or end.get("signal"):
            self._notes[f"{summary.process.comm} (pid {source.entry.pid}) was {describe_end(end)}."] = None
        with source.hrr_file() as file:
            if file:
                self._lanes.add_hip_calls(file.calls(*source.bounds(self._query.window)), summary.wall_offset_ns)

    def as_json(self, arrays: _Arrays) -> dict[str, Any]:
        steps, busy = self._steps, self._lanes.gpu_busy()
        profiles = {kind: self._profile(kind, stacks, arrays) for kind, stacks in self._stacks.items()}
        processes = [entry.summary.process for entry in self._query.entries if entry.summary]
        shared = set.intersection(*(set(process.labels.items()) for process in processes))
        names = [printable(callee.name)[:_MAX_NAME_LENGTH] for callee in self._names.callees]
        return {
            "title": printable(with_script(processes[0].comm, processes[0].script)),
            "labels": [printable(f"{key}={value}") for key, value in sorted(shared) if key != RUN_LABEL],
            "processes": len(processes),
            "startMs": steps.start_ns / 1e6,
            "stepNs": steps.step_ns,
            "steps": steps.count,
            "notes": [printable(note) for note in self._all_notes()],
            "verdicts": [printable(line) for line in self._verdicts],
            "gaps": self._gaps,
            "gpu": None
            if busy is None
            else {"idle": self._idle_ns / self._observed_ns, "busy": arrays.add(busy, "f4")},
            "lanes": [
                {key: printable(getattr(lane, key)) for key in ("group", "name", "detail", "unit")}
                | {"threads": lane.threads, "values": arrays.add(lane.values, "f4")}
                for lane in self._lanes.finish()
            ],
            "functions": {
                "name": names,
                "short": [short if (short := abbreviate(name)) != name else 0 for name in names],
                "module": [printable(callee.module) for callee in self._names.callees],
                "kind": [_kind(callee.role) if callee.is_named else "unnamed" for callee in self._names.callees],
            },
            "profiles": profiles,
            "weights": [
                {
                    "name": printable(name),
                    "profile": kind,
                    "isTime": is_time(name),
                    "isEstimate": name in self._estimated,
                }
                for kind in sorted(self._stacks, key=lambda kind: kind != SAMPLES)
                for name in self._stacks[kind].values
            ],
        }

    def _all_notes(self) -> list[str]:
        notes = [f"{self._lost:,} records were lost; the timeline shows where."] if self._lost else []
        if any(stacks.is_thinned for stacks in self._stacks.values()):
            notes.append(
                "Samples were merged to keep this page small, so a short range or one thread is approximate. "
                "For full detail, export less: --since, --until, --pid."
            )
        if any(stacks.is_pruned for stacks in self._stacks.values()):
            notes.append("The rarest stacks have [rare callers] in place of their middle.")
        if self._names.has_interpreter and not self._names.has_python:
            notes.append(PYTHON_MISSING)
        if self._query.selected.has_several_hosts:
            notes += dict.fromkeys(
                line for job in find_jobs(self._query.entries) for line in describe_joining(job).remarks
            )
        return notes + list(self._notes)[:_MAX_NOTES]

    def _profile(self, kind: str, stacks: PageStacks, arrays: _Arrays) -> dict[str, Any]:
        stacks.finish()
        places = stacks.places
        end = self._steps.place(places["time"])
        return _tree(stacks.tree, kind, arrays) | {
            "end": arrays.add(end, "f4"),
            "span": arrays.add(end - self._steps.place(places["time"] - places["span"]), "f4")
            if kind == OFF_CPU
            else None,
            "thread": arrays.add(places["thread"], "u2"),
            "node": arrays.add(places["node"], "u4"),
            "shares": {key: arrays.add((column * 255).round(), "u1") for key, column in stacks.shares.items()},
            "values": [[printable(name), arrays.add(column, "f4")] for name, column in stacks.values.items()],
        }


def _verdicts(job: JobIdleResult) -> Iterator[str]:
    """As the report has them: the straggler, and what filled each GPU's idle time, the idlest first."""
    if job["straggler"]:
        yield describe_straggler(job["straggler"])
    for gpu in sorted(job["gpus"], key=lambda gpu: -gpu["idle_share"]):
        yield " ".join([f"{gpu_name(gpu)} was idle for {gpu['idle_share']:.1%} of the time.", *gpu["verdict"]])


def _tree(tree: CallTree, kind: str, arrays: _Arrays) -> dict[str, Any]:
    is_outermost = np.zeros(len(tree), bool)
    is_outermost[tree.layout().outermost(np.array(tree.functions))] = True
    return {
        "parent": arrays.add(tree.parents, "u4"),
        "function": arrays.add(tree.functions, "u4"),
        "outermost": arrays.add(is_outermost, "u1"),
        "waiter": arrays.add(tree.waiters()[0], "u4") if kind == OFF_CPU else None,
    }


def _kind(role: Role) -> str:
    if role >= Role.SYSTEM:
        return "system"
    return "native" if role == Role.PLAIN else role.name.lower()


def _assemble(document: dict[str, Any], arrays: str) -> bytes:
    folder = resources.files(__package__) / "page"
    script = "".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    parts = {
        "title": html.escape(document["title"]),
        "version": __version__,
        "style": (folder / "style.css").read_text("utf-8"),
        "script": script,
        "hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "document": json.dumps(document, separators=(",", ":")).replace("<", "\\u003c"),
        "arrays": arrays,
    }
    return re.sub(r"{{(\w+)}}", lambda match: parts[match[1]], (folder / "index.html").read_text("utf-8")).encode()
