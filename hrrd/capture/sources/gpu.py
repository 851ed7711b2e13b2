"""Brings the GPU monitor's readings, and the states of its sources, into the processes' batches."""

from __future__ import annotations

import logging

from hrrd.capture.output.router import Filing
from hrrd.capture.tasks.tracker import Tracker
from hrrd.gpu.monitor import GpuMonitor
from hrrd.records import Note, SourceStatus

log = logging.getLogger(__name__)


class GpuFeed:
    def __init__(self, gpu: GpuMonitor, tracker: Tracker, filing: Filing) -> None:
        self._gpu, self._tracker, self._filing = gpu, tracker, filing
        self._logged: list[SourceStatus] | None = None
        filing.host_sources = gpu.statuses()

    def take_readings(self) -> None:
        for born in self._tracker.born:
            self._gpu.watch(born.pid)
        self._tracker.born = []
        update = self._gpu.take()
        for pid in update.by_pid.keys() | update.notes_by_pid.keys():
            if process := self._tracker.processes.get(pid):
                readings = update.by_pid.get(pid, [])
                process.batch.readings += readings
                process.uses_gpu = process.uses_gpu or any(r.series.name.startswith("gpu_process_") for r in readings)
                for note in update.notes_by_pid.get(pid, []):
                    if note.kind == "source":
                        process.set_source(note.time_ns, SourceStatus(**note.details))
                    else:
                        process.batch.notes.append(note)

    def note_sources(self, now_ns: int) -> None:
        statuses = self._gpu.statuses()
        for status in statuses:
            if status not in (self._logged or ()) and (status.state != "working" or self._logged is not None):
                log.info("%s: %s", status.source, status.reason or status.state)
        self._logged = statuses
        if statuses != self._filing.host_sources:
            changed = [status for status in statuses if status not in self._filing.host_sources]
            self._filing.host_sources = statuses
            for process in self._tracker.processes.values():
                process.batch.notes += [Note(now_ns, "source", status._asdict()) for status in changed]
                process.needs_describing = True
