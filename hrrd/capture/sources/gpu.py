"""Brings the GPU monitor's readings into the processes' batches."""

from __future__ import annotations

from hrrd.capture.sources.base import Source
from hrrd.capture.tasks.process import CapturedProcess, State
from hrrd.capture.tasks.table import ProcessTable
from hrrd.gpu.monitor import GpuMonitor
from hrrd.records import SourceStatus, is_of_a_gpu_process


class GpuSource(Source):
    """Tells the GPU monitor which processes to watch, and takes what its threads have read."""

    def __init__(self, table: ProcessTable, monitor: GpuMonitor) -> None:
        self._table, self._monitor = table, monitor

    def start(self, process: CapturedProcess) -> None:
        self._monitor.watch(process.pid)

    def step(self, now_ns: int) -> None:
        update = self._monitor.take()
        for pid in update.by_pid.keys() | update.notes_by_pid.keys():
            if (process := self._table.by_pid.get(pid)) is None:
                continue
            readings = update.by_pid.get(pid, [])
            process.batch.readings += readings
            if not process.uses_gpu and any(is_of_a_gpu_process(reading.series.name) for reading in readings):
                self._table.note_gpu_use(process)
            for note in update.notes_by_pid.get(pid, []):
                if note.kind == "source":
                    self._table.set_status(process, note.time_ns, SourceStatus(**note.details))
                else:
                    process.batch.notes.append(note)

    def stop(self, process: CapturedProcess) -> None:
        """An ignored process stays watched, since a rule may want it once it uses a GPU."""
        if process.state is State.ENDED and process.pid not in self._table.by_pid:
            self._monitor.unwatch(process.pid)

    def host_statuses(self) -> list[SourceStatus]:
        return self._monitor.statuses()

    def flush(self, now_ns: int) -> None:
        self._monitor.flush()
        self.step(now_ns)
