"""Keeps the names of generated code true to the perf maps, which grow, come late and are written anew."""

from __future__ import annotations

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


class PerfMapSource(Source):
    """For each process in whose generated code a frame was found, checks the map while it runs and after its end."""

    def __init__(self, table: ProcessTable, namer: Namer) -> None:
        self._table, self._namer = table, namer
        self._followed: dict[CapturedProcess, _FollowedPerfMap] = {}
        self._check: PerfMapCheck | None = None
        self._being_checked: list[_FollowedPerfMap] = []
        self._now_ns = self._asked_ns = 0

    def step(self, now_ns: int) -> None:
        self._now_ns = now_ns
        if self._receive():
            self._ask([followed for process, followed in self._followed.items() if self._is_due(process, followed)])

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
        self._ask(list(self._followed.values()))
        self._receive(_END_PATIENCE_S)

    def _is_due(self, process: CapturedProcess, followed: _FollowedPerfMap) -> bool:
        if process.all_threads_exited:
            exits = (thread.exit_ns or 0 for thread in process.threads.values())
            return followed.checked_ns <= max(exits, default=process.last_exit_ns)
        # All that have no map are looked at together, as one request costs much less than many.
        is_time = self._now_ns // _LOOK_FOR_MAP_EVERY_NS > followed.checked_ns // _LOOK_FOR_MAP_EVERY_NS
        return process.clock.has_run and (followed.cursor is not None or is_time)

    def _ask(self, due: list[_FollowedPerfMap]) -> None:
        if due:
            self._check = PerfMapCheck({followed.maps.mappings.generated: followed.cursor for followed in due})
            self._being_checked, self._asked_ns = due, self._now_ns
            self._namer.check_perf_maps(self._check)

    def _receive(self, wait_s: float = 0) -> bool:
        """False while a check is under way."""
        if self._check and self._check.done.wait(wait_s):
            for followed in self._being_checked:
                generated = followed.maps.mappings.generated
                followed.cursor, followed.checked_ns = self._check.cursors[generated], self._asked_ns
                followed.maps.forget_generated(self._check.renamed.get(generated, []))
            self._check, self._being_checked = None, []
        return self._check is None
