"""Adds short-lived children up by name, in the batch of an ancestor."""

from __future__ import annotations

from collections import Counter

from hrrd.records import ROLLUP_TID, Batch, Counts, Note, Thread, is_of_a_gpu_process

MAX_NAMES = 200
_OTHER_NAMES = "[other]"


class Rollups:
    """The children that are rolled up under one process. Each name becomes one of that process's threads."""

    def __init__(self) -> None:
        self._threads: dict[str, Thread] = {}
        self._ended: Counter[str] = Counter()

    def add(self, comm: str, child: Batch, into: Batch, *, has_ended: bool) -> None:
        name = comm if comm in self._threads or len(self._threads) < MAX_NAMES else _OTHER_NAMES
        thread = self._threads.setdefault(name, Thread(ROLLUP_TID, name))
        into.samples += [sample._replace(thread=thread) for sample in child.samples]
        into.python_samples += [sample._replace(thread=thread) for sample in child.python_samples]
        into.waits += [wait._replace(thread=thread) for wait in child.waits]
        into.counts += [counts._replace(thread=thread) for counts in child.counts]
        into.readings += [
            reading._replace(series=reading.series._replace(labels=(*reading.series.labels, ("child", name))))
            for reading in child.readings
            if is_of_a_gpu_process(reading.series.name)
        ]
        into.notes += [note for note in child.notes if note.kind == "gap" and note.details["lost"]]
        if has_ended:
            self._ended[name] += 1

    def complete(self, batch: Batch, now_ns: int) -> None:
        """Before the batch is written: say how many have ended, and leave one row of counts for each thread."""
        batch.notes += [Note(now_ns, "rollup", {"comm": name, "count": count}) for name, count in self._ended.items()]
        self._ended.clear()
        merged: dict[Thread, Counts] = {}
        for row in batch.counts:
            merged[row.thread] = merged[row.thread].merged(row) if row.thread in merged else row
        batch.counts = list(merged.values())
