"""Leaves out of a process's data the time that another recorder has already written."""

from __future__ import annotations

from hrrd.archive.write.backlog import Backlog
from hrrd.records import Batch, Counts, Note, Reading, Wait

_STATE_NOTES = ("gpu", "source")
_MAX_STATE_NOTES = 64


def rows_after(batch: Batch, time_ns: int) -> Batch:
    """A row that spans `time_ns` keeps its share of its amounts. Notes that describe a state are kept."""
    return Batch(
        samples=[row for row in batch.samples if row.time_ns > time_ns],
        python_samples=[row for row in batch.python_samples if row.time_ns > time_ns],
        counts=[_cut_counts(row, row.time_ns - time_ns) for row in batch.counts if row.time_ns > time_ns],
        readings=[_cut_reading(row, row.time_ns - time_ns) for row in batch.readings if row.time_ns > time_ns],
        waits=[_cut_wait(row, row.time_ns - time_ns) for row in batch.waits if row.time_ns > time_ns],
        snapshots=[
            row._replace(span_ns=min(row.span_ns, row.time_ns - time_ns))
            for row in batch.snapshots
            if row.time_ns > time_ns
        ],
        notes=[_cut_note(note, time_ns) for note in batch.notes if note.time_ns > time_ns or note.kind in _STATE_NOTES],
        capture=batch.capture,
    )


def forget_until(backlog: Backlog, time_ns: int) -> None:
    """Free the waiting batches that lie wholly before a time."""
    kept = Batch()
    while (batch := backlog.take()) is not None:
        if batch and batch.time_range()[1] > time_ns:
            backlog.put_back(batch)
            break
        notes = kept.notes + rows_after(batch, time_ns).notes
        kept = Batch(notes=notes[-_MAX_STATE_NOTES:], capture=batch.capture or kept.capture)
    if kept or kept.capture:
        backlog.put_back(kept)


def _cut_counts(row: Counts, span_ns: int) -> Counts:
    if span_ns >= row.span_ns:
        return row
    enabled_ns, running_ns, *deltas = (
        n * span_ns // row.span_ns for n in (row.enabled_ns, row.running_ns, *row.deltas)
    )
    return Counts(row.time_ns, span_ns, row.thread, enabled_ns, running_ns, deltas)


def _cut_reading(row: Reading, span_ns: int) -> Reading:
    if span_ns >= row.span_ns:
        return row
    value = row.value * span_ns // row.span_ns if row.series.kind == "counter" else row.value
    return row._replace(span_ns=span_ns, value=value)


def _cut_wait(row: Wait, span_ns: int) -> Wait:
    if span_ns >= row.span_ns:
        return row
    return row._replace(span_ns=span_ns, weight_ns=row.weight_ns * span_ns // row.span_ns)


def _cut_note(note: Note, time_ns: int) -> Note:
    details = note.details
    if note.kind == "gap":
        details = {**details, "start_ns": max(details["start_ns"], time_ns)}
    return Note(max(note.time_ns, time_ns), note.kind, details)
