"""Finds what an archive says of each thread at a moment, from its snapshots, waits and samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hrrd.analysis.query import SECOND_NS, Query, grouped
from hrrd.archive.format.segment import Ints, Segment
from hrrd.archive.format.window import FOREVER, Window
from hrrd.archive.read.listing import Entry
from hrrd.records import (
    CRASH_STACKS,
    NO_STACK,
    PYTHON_FRAMES,
    SLEEPING_THREADS,
    SNAPSHOT_EVERY_NS,
    STILL_SNAPSHOT_EVERY_NS,
    ProcessDump,
    RunState,
    Thread,
    ThreadSnapshot,
)

_REACH_NS = SNAPSHOT_EVERY_NS + 5 * SECOND_NS
_STILL_REACH_NS = STILL_SNAPSHOT_EVERY_NS + 5 * SECOND_NS
_CAPTURE_START_NS = 200_000_000
_STACK_SOURCES = (SLEEPING_THREADS, PYTHON_FRAMES, CRASH_STACKS, "waits")


@dataclass
class _ThreadRows:
    """The rows of one thread that may come nearest to the moment. A wait's rows are joined, and a sample is a row."""

    thread: Thread | None = None
    first_ns: int = FOREVER
    last_counted_ns: int = 0
    snapshots: list[ThreadSnapshot] = field(default_factory=list)
    waits: list[ThreadSnapshot] = field(default_factory=list)
    samples: list[ThreadSnapshot] = field(default_factory=list)

    def add_wait(self, wait: ThreadSnapshot) -> None:
        last = self.waits[-1] if self.waits else None
        if last and last.time_ns == _start(wait) and last.state == wait.state:  # a segment has ended within it
            stack = wait.stack if wait.stack.frames else last.stack
            self.waits[-1] = wait._replace(span_ns=last.span_ns + wait.span_ns, stack=stack)
        else:
            self.waits.append(wait)

    def prolong_sleep(self, until_ns: int) -> None:
        """A sleep is confirmed only now and then, but its end would have been written at once, with the counts."""
        last = max(self.snapshots, key=lambda row: row.time_ns, default=None)
        if last and last.span_ns and self.last_counted_ns <= last.time_ns < until_ns:
            self.snapshots.append(last._replace(time_ns=until_ns, span_ns=until_ns - _start(last)))


def dump_process(query: Query, entry: Entry, moment_ns: int | None) -> ProcessDump | None:
    """Without a moment, each thread as it was last seen. None if the archive does not say whose it is."""
    if not (summary := entry.summary):
        return None
    is_past_the_last_row = moment_ns and moment_ns > summary.last_ns
    known_from_ns = max(0, (moment_ns or summary.last_ns) - (_STILL_REACH_NS if is_past_the_last_row else _REACH_NS))
    window = Window(known_from_ns, moment_ns and moment_ns + _REACH_NS)
    threads: dict[int, _ThreadRows] = defaultdict(_ThreadRows)
    problems = {status.source: status.reason for status in summary.process.sources}
    for segment in query.narrowed([entry], window).segments():
        _add_rows(threads, segment, moment_ns or FOREVER)
        for note in segment.notes:
            if note.kind == "source" and note.details["state"] != "working":
                problems[note.details["source"]] = note.details["reason"]
            elif note.kind == "gap" and moment_ns and note.details["start_ns"] <= moment_ns <= note.time_ns:
                problems["gap"] = note.details["reason"]
    if entry.running_at_ns and entry.running_at_ns < window.bounds(0)[1]:
        for each in threads.values():
            each.prolong_sleep(entry.running_at_ns)
    rows = (row for each in threads.values() for row in (*each.snapshots, *each.waits, *each.samples))
    time_ns = moment_ns or max((row.time_ns for row in rows), default=summary.last_ns)
    known_from_ns = max(known_from_ns, summary.first_ns + _CAPTURE_START_NS)
    seen = (_nearest(threads[tid], time_ns, known_from_ns) for tid in sorted(threads) if tid > 0)
    process = summary.process
    return ProcessDump(
        *(entry.pid, process.parent_pid, process.comm, process.script, process.labels),
        time_ns,
        summary.wall_offset_ns,
        [snapshot for snapshot in seen if snapshot],
        [f"{source}: {reason}" for source, reason in problems.items() if source in (*_STACK_SOURCES, "gap")],
    )


def _add_rows(threads: dict[int, _ThreadRows], segment: Segment, moment_ns: int) -> None:
    definitions, counts, waits, samples = segment.definitions, segment.counts, segment.waits, segment.samples

    def of(number: int, first_ns: int) -> _ThreadRows:
        thread = definitions.thread(number)
        found = threads[thread.tid]
        found.thread, found.first_ns = thread, min(found.first_ns, first_ns)
        return found

    has_counted = np.vstack(counts.deltas).sum(axis=0) > 0
    for number, rows in grouped(counts.thread):
        counted = of(number, int((counts.time_ns - counts.span_ns)[rows].min()))
        counted.last_counted_ns = int(counts.time_ns[rows[has_counted[rows]]].max(initial=counted.last_counted_ns))
    for number, rows in grouped(segment.snapshots.thread):
        snapshots = segment.thread_snapshots(rows)
        of(number, min(map(_start, snapshots))).snapshots += snapshots
    for number, rows in _by_thread(samples.thread, samples.time_ns, definitions.innermost_user[samples.stack] > 0):
        for row in rows[_around(samples.time_ns[rows], moment_ns)]:
            stack = definitions.stack(int(samples.stack[row]), int(samples.end[row]))
            sample = ThreadSnapshot(int(samples.time_ns[row]), 0, definitions.thread(number), stack, RunState.RUNNING)
            of(number, int(samples.time_ns[rows[0]])).samples.append(sample)
    is_of_use = (waits.stack == 0) | (definitions.innermost_user[waits.stack] > 0)
    for number, rows in _by_thread(waits.thread, waits.time_ns, is_of_use):
        ends, starts = waits.time_ns[rows], (waits.time_ns - waits.span_ns)[rows]
        firsts = np.flatnonzero(np.append(True, starts[1:] != ends[:-1]))
        lasts = np.append(firsts[1:], len(rows)) - 1
        for at in sorted({0, *_around(ends[lasts], moment_ns), len(lasts) - 1}):
            parts = rows[firsts[at] : lasts[at] + 1]
            row = parts[np.flatnonzero(waits.stack[parts])[-1] if waits.stack[parts].any() else 0]
            stack = definitions.stack(int(waits.stack[row]), int(waits.end[row]))
            state = RunState.RUNNING if waits.preempted[row] else RunState.SLEEPING
            end_ns, start_ns = int(ends[lasts[at]]), int(starts[firsts[at]])
            wait = ThreadSnapshot(end_ns, end_ns - start_ns, definitions.thread(number), stack, state)
            of(number, start_ns).add_wait(wait)


def _by_thread(threads: Ints, times: Ints, is_wanted: NDArray[np.bool_]) -> Iterator[tuple[int, Ints]]:
    """Each thread's number, and its wanted rows in order of time."""
    wanted = np.flatnonzero(is_wanted)
    for number, places in grouped(threads[wanted]):
        rows = wanted[places]
        yield number, rows[np.argsort(times[rows])]


def _around(times: Ints, moment_ns: int) -> list[int]:
    """The places of the last time before the moment and of the first after it."""
    after = int(np.searchsorted(times, moment_ns))
    return [at for at in (after - 1, after) if 0 <= at < len(times)]


def _start(row: ThreadSnapshot) -> int:
    return row.time_ns - row.span_ns


def _nearest(seen: _ThreadRows, moment_ns: int, known_from_ns: int) -> ThreadSnapshot | None:
    """None if the thread did not exist then."""
    past = [row for row in seen.snapshots if row.time_ns <= moment_ns]
    if crash := next((row for row in past if row.state is RunState.CRASHED), None):
        return crash
    if not seen.thread or seen.first_ns > moment_ns or any(row.state is RunState.EXITED for row in past):
        return None
    snapshots = [row for row in seen.snapshots if row.state not in (RunState.CRASHED, RunState.EXITED)]
    rows = [*snapshots, *(_with_since(wait, snapshots, known_from_ns) for wait in seen.waits), *seen.samples]
    last_ns = max((row.time_ns for row in rows), default=0)

    def distance(row: ThreadSnapshot) -> tuple[int, bool]:
        """A sleep that is known to be over, or not to have begun, tells less than a sample beside it."""
        outside_ns = max(0, _start(row) - moment_ns, moment_ns - row.time_ns)
        is_other_sleep = outside_ns and row.time_ns != last_ns
        return outside_ns + (min(SECOND_NS, row.span_ns // 2) if is_other_sleep else 0), not row.stack.frames

    unknown = ThreadSnapshot(moment_ns, 0, seen.thread, NO_STACK, RunState.UNKNOWN)
    nearest = min(rows, key=distance, default=unknown)
    since_ns = nearest.since_ns if nearest.since_ns <= moment_ns else 0
    time_ns = max(_start(nearest), min(nearest.time_ns, moment_ns))
    return nearest._replace(time_ns=time_ns, thread=seen.thread, since_ns=since_ns)


def _with_since(wait: ThreadSnapshot, snapshots: list[ThreadSnapshot], known_from_ns: int) -> ThreadSnapshot:
    """A wait whose rows begin with the capture, or with what was read of it, may be older."""
    if wait.state is RunState.RUNNING:
        return wait
    for snapshot in reversed(snapshots):
        if _start(wait) < snapshot.time_ns <= wait.time_ns:
            stack = snapshot.stack if snapshot.stack.frames else wait.stack
            return snapshot._replace(time_ns=wait.time_ns, span_ns=wait.span_ns, stack=stack)
    return wait._replace(since_ns=_start(wait) if _start(wait) > known_from_ns else 0)
