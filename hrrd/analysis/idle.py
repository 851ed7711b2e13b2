"""What a job's threads did while its GPU was idle, beside what they did while it was busy."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hrrd.analysis.activity import Activity
from hrrd.analysis.functions import FunctionTable
from hrrd.analysis.gpu_use import Job, Use, find_uses
from hrrd.analysis.jobs import Member
from hrrd.analysis.names import Callee, Names
from hrrd.analysis.query import CPU_TIME, OFF_CPU, PYTHON, SAMPLES, Query, StackRows, sample_times, stacks_of
from hrrd.analysis.tree import sum_by
from hrrd.archive.format.segment import Ints, Segment

_KEYS = {SAMPLES: "functions", OFF_CPU: "waits", PYTHON: "python_functions"}
_FEWEST_SAMPLES = 20
_FEWEST_READINGS = 10
_STRAGGLER_MARGIN = 0.05
_SAMPLED_ENOUGH = 0.8
_BUSY_ENOUGH = 0.02
_MAX_PROCESS_NAMES = 100
_STACKS_KEPT = 100
_CALLERS_KEPT = 12


def explain_idle_time(query: Query, gpus: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """One object for each job, as docs/gpu-idle.md describes."""
    for job in find_uses(query, gpus):
        if job.uses:
            yield _explain_job(query, job)


def _explain_job(query: Query, job: Job) -> dict[str, Any]:
    tallies = [_GpuIdleSums(query, use) for use in job.uses]
    by_member: dict[Member, list[_GpuIdleSums]] = defaultdict(list)
    for use, tally in zip(job.uses, tallies, strict=True):
        for member in use.members:
            by_member[member].append(tally)
    sources = replace(query, entries=[member.entry for member in by_member]).read()
    for (member, theirs), (_, segments) in zip(by_member.items(), sources, strict=True):
        for segment in segments:
            for tally in theirs:
                tally.add(member.process.comm, segment)
    rows, first = [tally.as_json() for tally in tallies], job.members[0]
    return {
        "pid": first.process.id.pid,
        "comm": first.process.comm,
        "labels": {key: value for key, value in first.process.labels.items() if not key.endswith("rank")},
        "processes": len(job.members),
        "wall_offset_ns": first.entry.summary.wall_offset_ns if first.entry.summary else 0,
        "gpus": rows,
        "straggler": _straggler(rows),
    }


def _straggler(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The others wait for it inside a collective, which is a kernel that runs, so its GPU is the idlest."""
    # A rank that touches its peers' GPUs is judged by the one that it uses most.
    by_busy_time = sorted(rows, key=lambda row: row["observed_ns"] - row["idle_ns"])
    rivals = sorted(
        {row["rank"] or row["pci_bdf"]: row for row in by_busy_time}.values(), key=lambda r: r["idle_share"]
    )
    if len(rivals) < 2:
        return None
    *others, idlest = rivals
    usual = statistics.median(row["idle_share"] for row in others)
    if idlest["idle_share"] - usual < _STRAGGLER_MARGIN:
        return None
    return {key: idlest[key] for key in ("rank", "pci_bdf", "idle_share")} | {"others_idle_share": usual}


class _IdleFunctions:
    """One kind of stack in the processes of one name."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._functions = FunctionTable(names)
        self._stacks: Counter[tuple[int, ...]] = Counter()

    def add(self, segment: Segment, rows: StackRows, columns: dict[str, Ints]) -> None:
        if rows.kind == OFF_CPU:
            slept_ns = np.where(segment.waits.preempted, 0, columns["idle_ns"])
            tree, nodes = self._functions.add_waits(segment.definitions, rows.stack, columns, slept_ns)
        else:
            tree, nodes = self._functions.add(segment.definitions, rows.stack, columns)
        idle_ns = sum_by(nodes, columns["idle_ns"], len(tree))
        for node in np.argsort(-idle_ns)[: min(_STACKS_KEPT, np.count_nonzero(idle_ns))].tolist():
            self._stacks[tuple(tree.path(node)[: _CALLERS_KEPT + 1])] += int(idle_ns[node])

    def as_json(self, comm: str, activity: Activity) -> Iterator[dict[str, Any]]:
        callees = self._names.callees
        callers: dict[Callee, list[str]] = {}
        for (leaf, *above), _ in self._stacks.most_common():
            callers.setdefault(callees[leaf], [callees[function].name for function in above])
        ratio = activity.idle_ns / activity.busy_ns if activity.busy_ns > _BUSY_ENOUGH * activity.observed_ns else 0
        for callee, own, total, call, _ in self._functions.rows():
            yield {
                "name": callee.name,
                "module": callee.module,
                "comm": comm,
                **own,
                "excess_ns": own["idle_ns"] - round(own["busy_ns"] * ratio),
                **{f"total_{key}": value for key, value in total.items()},
                "callers": callers.get(callee, []),
                **({"call": call} if call else {}),
            }


class _GpuIdleSums:
    def __init__(self, query: Query, use: Use) -> None:
        self._use, self._names = use, query.names()
        self._tables: dict[tuple[str, str], _IdleFunctions] = defaultdict(lambda: _IdleFunctions(self._names))
        self._idle_samples = 0.0
        self._lost = self._counted_ns = self._sampled_ns = 0
        self._has_untimed_samples = False

    def add(self, comm: str, segment: Segment) -> None:
        self._lost += sum(note.details["lost"] for note in segment.notes if note.kind == "gap")
        for counter, deltas in zip(segment.head.capture.counters, segment.counts.deltas, strict=True):
            self._counted_ns += int(deltas.sum()) if counter.name == CPU_TIME else 0
        for rows in stacks_of(segment):
            times = sample_times(segment) if rows.kind == SAMPLES else rows.weights[rows.kind]
            if times is None:
                self._has_untimed_samples = True
                continue
            idle, busy = self._use.activity.split(rows.time_ns, rows.span_ns)
            if rows.kind == SAMPLES:
                self._sampled_ns += int(times.sum())
            if rows.kind != OFF_CPU:
                self._idle_samples += float(idle.sum())
            columns = {"idle_ns": (idle * times).astype(np.int64), "busy_ns": (busy * times).astype(np.int64)}
            has_room = (rows.kind, comm) in self._tables or len(self._tables) < _MAX_PROCESS_NAMES
            self._tables[rows.kind, comm if has_room else "[other]"].add(segment, rows, columns)

    def as_json(self) -> dict[str, Any]:
        use, activity = self._use, self._use.activity
        starts, ends = activity.stalls()
        lengths = ends - starts
        tables: dict[str, list[dict[str, Any]]] = {"functions": []}
        for (kind, comm), table in self._tables.items():
            tables.setdefault(_KEYS[kind], []).extend(table.as_json(comm, activity))
        for rows in tables.values():
            rows.sort(key=lambda row: (-row["excess_ns"], -row["total_idle_ns"], row["name"]))
        doubts = list(self._doubts(tables))
        return {
            "rank": use.rank,
            "pci_bdf": use.pci_bdf,
            "pids": [member.process.id.pid for member in use.members],
            "figure": "process" if use.is_own else "device",
            "start_ns": int(activity.edges[0]),
            "end_ns": int(activity.edges[-1]),
            "interval_ns": activity.interval_ns,
            "observed_ns": activity.observed_ns,
            "idle_ns": activity.idle_ns,
            "idle_share": round(activity.idle_ns / activity.observed_ns, 4),
            "stalls": len(lengths),
            "stalled_ns": int(lengths.sum()),
            "median_stall_ns": int(np.median(lengths)) if len(lengths) else None,
            "longest_stall_ns": int(lengths.max()) if len(lengths) else None,
            "longest_stall_start_ns": int(starts[lengths.argmax()]) if len(lengths) else None,
            "idle_samples": round(self._idle_samples),
            "python_frames_missing": self._names.has_interpreter and not self._names.has_python,
            "too_thin": doubts,
            "remarks": [*use.remarks, *self._shortfalls()],
        } | tables

    def _shortfalls(self) -> Iterator[str]:
        if self._lost:
            yield f"{self._lost:,} records were lost, so functions are undercounted."
        if self._sampled_ns < _SAMPLED_ENOUGH * self._counted_ns and not self._has_untimed_samples:
            share = self._sampled_ns / self._counted_ns
            yield f"Only {share:.0%} of the CPU time was sampled, so functions are undercounted; hrrd report says why."

    def _doubts(self, tables: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
        """Why the data cannot tell what filled the idle time."""
        activity = self._use.activity
        if (readings := np.count_nonzero(activity.spans)) < _FEWEST_READINGS:
            yield f"there are only {readings} GPU readings; record for longer"
            return
        if activity.idle_ns < _BUSY_ENOUGH * activity.observed_ns:
            return
        if activity.busy_ns <= _BUSY_ENOUGH * activity.observed_ns:
            yield "the GPU was hardly ever busy, so there is nothing to compare the idle time with"
        # The share of the variance between idle and busy that the readings resolve: 1 if each is one or the other.
        mean = activity.busy_ns / activity.observed_ns
        variance = np.nansum((activity.busy - mean) ** 2 * activity.spans) / activity.observed_ns
        if mean > _BUSY_ENOUGH and variance < 0.1 * mean * (1 - mean):
            interval_ms = activity.interval_ns / 1e6
            advice = "; try --gpu-interval 10ms when recording" if interval_ms > 15 else ""
            yield f"the pauses are shorter than the {interval_ms:.0f} ms between GPU readings{advice}"
        waited = any(row["excess_ns"] > 0.1 * activity.idle_ns for row in tables.get("waits", ()))
        if self._has_untimed_samples and not tables["functions"]:
            yield "the samples were not taken on a clock; record without -e"
        elif self._idle_samples < _FEWEST_SAMPLES and not waited:
            advice = (
                "record for longer, or raise -F"
                if "waits" in tables
                else "the job may have been waiting: add --off-cpu"
            )
            yield f"only {round(self._idle_samples)} samples fell in the idle time; {advice}"
