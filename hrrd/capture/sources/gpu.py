"""Brings the GPU monitor's readings into the processes' batches."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from hrrd.capture.sources.base import Source
from hrrd.capture.tasks.process import CapturedProcess, State
from hrrd.capture.tasks.table import ProcessTable
from hrrd.gpu.monitor import GpuMonitor
from hrrd.records import SourceStatus, is_of_a_gpu_process

_LAST_READ_PATIENCE_STEPS = 4


@dataclass
class _LastRead:
    """The read of the GPUs that a process which has exited waits for."""

    done: list[threading.Event]
    steps_left: int = _LAST_READ_PATIENCE_STEPS


class GpuSource(Source):
    """Tells the GPU monitor which processes to watch, and takes what its threads have read."""

    def __init__(self, table: ProcessTable, monitor: GpuMonitor) -> None:
        self._table, self._monitor = table, monitor
        self._last_reads: dict[CapturedProcess, _LastRead] = {}

    def start(self, process: CapturedProcess) -> None:
        self._monitor.watch(process.pid)

    def step(self, now_ns: int) -> None:
        for read in self._last_reads.values():
            read.steps_left = 0 if all(done.is_set() for done in read.done) else read.steps_left - 1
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

    def is_pending(self, process: CapturedProcess) -> bool:
        """NVML is read once a second, and the XID that has killed a process belongs in its archive."""
        if process.uses_gpu and process not in self._last_reads:
            self._last_reads[process] = _LastRead(self._monitor.request_read())
        return process in self._last_reads and self._last_reads[process].steps_left > 0

    def stop(self, process: CapturedProcess) -> None:
        """An ignored process stays watched, since a rule may want it once it uses a GPU."""
        self._last_reads.pop(process, None)
        if process.state is State.ENDED and process.pid not in self._table.by_pid:
            self._monitor.unwatch(process.pid)

    def host_statuses(self) -> list[SourceStatus]:
        return self._monitor.statuses()

    def flush(self, now_ns: int) -> None:
        self._monitor.flush()
        self.step(now_ns)
