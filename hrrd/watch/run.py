"""One run of `hrrd watch`: a recording whose samples are triggered by hardware breakpoints, at every access."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hrrd.discovery.targets import find_process
from hrrd.errors import UsageError
from hrrd.host.procfs import Procfs
from hrrd.record.run import Outcome, RecordSettings, planner_for, record_launch, record_process
from hrrd.watch.launch import LoadedLaunch
from hrrd.watch.places import Place, PlaceResolver
from hrrd.watch.symbols import Demangle

log = logging.getLogger(__name__)

MAX_WATCHPOINTS = 4
_WATCHED = {"w": "writes to", "rw": "reads and writes of", "x": "every execution of"}


@dataclass(frozen=True)
class WatchCommand:
    """What `hrrd watch` was asked for. It resolves the places, for a command or for a running process."""

    places: Sequence[Place]
    access: str | None
    demangle: Demangle

    def __post_init__(self) -> None:
        if len(self.places) > MAX_WATCHPOINTS:
            limit = f"a thread has {MAX_WATCHPOINTS} hardware breakpoints; watch the others in another run"
            raise UsageError(f"{len(self.places)} watchpoints are too many: {limit}")
        if len({place.title for place in self.places}) < len(self.places):
            raise UsageError("--at names the same place twice")

    def command(self, command: Sequence[str], settings: RecordSettings) -> Outcome:
        launch = LoadedLaunch(command)
        try:
            settings = self._aim(launch.pid, settings, is_starting=True)
            return record_launch(launch, planner_for(settings), settings, before_exec=False)
        finally:
            launch.abandon()

    def process(self, pid: int, seconds: float | None, settings: RecordSettings) -> Outcome:
        find_process(Procfs(), pid)
        return record_process(pid, seconds, self._aim(pid, settings, is_starting=False))

    def _aim(self, pid: int, settings: RecordSettings, *, is_starting: bool) -> RecordSettings:
        resolver = PlaceResolver(pid, self.demangle, is_starting=is_starting)
        watchpoints = [resolver.resolve(place, self.access) for place in self.places]
        for point in watchpoints:
            size = "1 byte" if point.length == 1 else f"{point.length} bytes"
            extent = "" if point.access == "x" else f"{size} "
            file = f" in {point.file}" if point.file else ""
            log.info("Watching %s %s (%sat %#x%s)", _WATCHED[point.access], point.title, extent, point.address, file)
        # In a forked child the address is another copy's, and after an exec it is anything's.
        events = tuple(point.event for point in watchpoints)
        capture = replace(settings.capture, events=events, period=1, children=False, until_exec=True)
        return replace(settings, capture=capture)
