"""What running processes are doing, from the last seconds in their archives."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from typing import NamedTuple

from hrrd.analysis.functions import FunctionTable
from hrrd.analysis.query import OFF_CPU, PYTHON, SAMPLES, SECOND_NS, Query, stacks_of
from hrrd.analysis.selection import Selected
from hrrd.archive.format import layout
from hrrd.archive.format.segment import of_threads
from hrrd.archive.format.window import Window
from hrrd.archive.read.listing import find_entries, open_root
from hrrd.errors import ArchiveError
from hrrd.printable import printable
from hrrd.records import ROLLUP_TID

RECENT_S = 10
_FRESH_S = 3


class Hottest(NamedTuple):
    """A function, its share of the time, and the script that its process runs."""

    function: str
    share: float
    script: str | None


class HottestFunctions:
    """Tells `hrrd top` which function each running process has lately spent most time in."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._answers: dict[int, tuple[float, Hottest | None]] = {}

    def problem(self) -> str | None:
        """Why the archive cannot be read."""
        try:
            with os.scandir(self.path):
                return None
        except OSError as error:
            return f"{self.path}: {error.strerror}"

    def of(self, pid: int, comm: str) -> Hottest | None:
        """The function with the most own time, and its share. Native code counts as the Python that called it."""
        now = time.monotonic()
        self._answers = {known: answer for known, answer in self._answers.items() if now - answer[0] < _FRESH_S}
        if pid not in self._answers:
            try:
                self._answers[pid] = (now, self._read(pid, comm))
            except (ArchiveError, OSError):
                return None
        return self._answers[pid][1]

    def _read(self, pid: int, comm: str) -> Hottest | None:
        with contextlib.closing(open_root(os.path.join(self.path, layout.process_folder(pid)))) as root:
            entry = next(iter(find_entries(root, [])), None)
            if not entry or not entry.is_being_written or not entry.summary:
                return None
            if printable(entry.summary.process.comm) != printable(comm):
                return None  # an archive of another daemon, or of an earlier owner of the pid
            query = Query(Selected([root], [entry], Window(entry.summary.last_ns - RECENT_S * SECOND_NS), total=1))
            table = FunctionTable(query.names())
            for segment in query.segments():
                own = [number for number, thread in segment.definitions.threads.items() if thread.tid != ROLLUP_TID]
                for rows in stacks_of(of_threads(segment, own)):
                    if rows.kind != OFF_CPU:
                        table.add(segment.definitions, rows.stack, {rows.kind: next(iter(rows.weights.values()))})
        kind = PYTHON if PYTHON in table.columns else SAMPLES
        weights = Counter({row.callee: row.own[kind] for row in table.rows()})
        script = entry.summary.process.script
        return next(
            (Hottest(callee.name, n / weights.total(), script) for callee, n in weights.most_common(1) if n), None
        )
