"""Keeps the names of generated code true to the perf maps, which grow, come late and are written anew."""

from __future__ import annotations

import time
from dataclasses import dataclass

from hrrd.capture.sources.base import Source
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.table import ProcessTable
from hrrd.stacks.client.maps import AddressSpace
from hrrd.stacks.client.namer import Namer, PerfMapCheck
from hrrd.stacks.protocol import PerfMapCursor

_LOOK_FOR_MAP_EVERY_NS = 5 * 10**9
_END_PATIENCE_S = 5


@dataclass(slots=True)
class _FollowedPerfMap:
    """One program's perf map, as of `checked_ns`. It has no cursor while there is no map."""

    maps: AddressSpace
    cursor: PerfMapCursor | None = None
    checked_ns: int = 0
    check: PerfMapCheck | None = None
    asked_ns: int = 0


class PerfMapSource(Source):
    """For each process in whose generated code a frame was found, checks the map while it runs and after its end."""

    def __init__(self, table: ProcessTable, namer: Namer) -> None:
        self._table, self._namer = table, namer
        self._followed: dict[CapturedProcess, _FollowedPerfMap] = {}
        self._now_ns = 0

    def step(self, now_ns: int) -> None:
        self._now_ns = now_ns
        for process, followed in self._followed.items():
            if _receive(followed) and self._is_due(process, followed):
                self._ask(followed)

    def collect(self, process: CapturedProcess, now_ns: int) -> None:
        followed = self._followed.get(process)
        if process.maps.mappings.generated.frames and not (followed and followed.maps is process.maps):
            self._followed[process] = _FollowedPerfMap(process.maps)

    def is_pending(self, process: CapturedProcess) -> bool:
        followed, exit_ns = self._followed.get(process), process.last_exit_ns
        is_recent = self._now_ns - exit_ns < _END_PATIENCE_S * 10**9
        return followed is not None and followed.checked_ns <= exit_ns and is_recent

    def stop(self, process: CapturedProcess) -> None:
        self._followed.pop(process, None)

    def flush(self, now_ns: int) -> None:
        for process in self._table.all():
            self.collect(process, now_ns)
        for followed in self._followed.values():
            self._ask(followed)
        until_s = time.monotonic() + _END_PATIENCE_S
        for followed in self._followed.values():
            _receive(followed, until_s - time.monotonic())

    def _is_due(self, process: CapturedProcess, followed: _FollowedPerfMap) -> bool:
        if process.all_threads_exited:
            exits = (thread.exit_ns or 0 for thread in process.threads.values())
            return followed.checked_ns <= max(exits, default=process.last_exit_ns)
        # All that have no map are looked at together, so that the worker wakes once.
        is_time = self._now_ns // _LOOK_FOR_MAP_EVERY_NS > followed.checked_ns // _LOOK_FOR_MAP_EVERY_NS
        return process.plan.samples and process.clock.has_run and (followed.cursor is not None or is_time)

    def _ask(self, followed: _FollowedPerfMap) -> None:
        followed.check = PerfMapCheck(followed.maps.mappings.generated, followed.cursor)
        followed.asked_ns = self._now_ns
        self._namer.check_perf_map(followed.check)


def _receive(followed: _FollowedPerfMap, wait_s: float = 0) -> bool:
    """False while a check is under way."""
    if (check := followed.check) and check.done.wait(wait_s):
        followed.cursor, followed.checked_ns, followed.check = check.cursor, followed.asked_ns, None
        followed.maps.forget_generated(check.renamed)
    return followed.check is None
