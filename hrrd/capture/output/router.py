"""Sends each process's batches to the archive: to a folder of its own, or rolled up under an ancestor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hrrd.archive.write.process_queue import ProcessQueue
from hrrd.archive.write.store import Store
from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.output.metadata import Describer
from hrrd.capture.strategies.cgroup import CgroupAttachment
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.records import Batch, Counts, Note, SourceStatus, Thread

# With roll-ups, a child gets a folder once it has lived this long, while the allowance lasts. That comes
# to fewer folders in a day than the default budget keeps. Past it, only a much longer life earns one.
_SHORT_LIFE_NS = 500_000_000
_LONG_LIFE_NS = 60 * 10**9
_FOLDER_BURST = 500
_FOLDER_EVERY_NS = 10 * 10**9
_MAX_ROLLUP_NAMES = 200
_OTHER_NAMES = "[other]"
DESCRIPTORS_FOR_A_FOLDER = 2


@dataclass
class Tally:
    """All that has been captured. `processes` counts those that got a folder, and `open` those that have it now."""

    processes: int = 0
    open: int = 0
    samples: int = 0
    lost: int = 0
    cpu_ns: int = 0


class Filing:
    """`on_batch` sees each batch that goes to a folder, with the rows that were rolled up into it."""

    def __init__(self, store: Store, describer: Describer, descriptors: FdBudget, *, roll_up: bool) -> None:
        self.store = store
        self.tally = Tally()
        self.host_sources: list[SourceStatus] = []
        self.max_open: int | None = None
        self.on_batch: Callable[[CapturedProcess, Batch], None] = lambda process, batch: None
        self._describer, self._descriptors, self._roll_up = describer, descriptors, roll_up
        self._allowance, self._allowance_ns = float(_FOLDER_BURST), 0
        self._closing: dict[int, ProcessQueue] = {}

    @property
    def has_room(self) -> bool:
        is_full = self.max_open is not None and self.tally.open >= self.max_open
        return not is_full and self._descriptors.has_room(DESCRIPTORS_FOR_A_FOLDER)

    def file(self, process: CapturedProcess, now_ns: int, *, must: bool = False) -> None:
        """Hand over what the process has gathered. Call it for children before their parents.

        Unless it has ended, or `must` is set, it may be left to gather more until it is known where that belongs.
        """
        must = must or process.end is not None
        host = None if process.outlet else self._host(process, now_ns, must)
        if host is process or (not must and not host and not process.outlet and self.is_closing(process.pid)):
            return
        batch, process.batch = process.batch, Batch()
        if host:
            _roll_up(batch, process, host)
            return
        if process.outlet is None or process.needs_describing:
            self.describe(process)
        assert process.outlet
        self.tally.samples += len(batch.samples)
        self.tally.cpu_ns += sum(counts.deltas[process.plan.cpu_time_index] for counts in batch.counts)
        if process.rollups:
            batch.notes += [Note(now_ns, "rollup", {"comm": c, "count": n}) for c, n in process.rolled_up.items()]
            process.rolled_up.clear()
            batch.counts = _merged(batch.counts)
        if batch or process.end:
            self.on_batch(process, batch)
        if batch:
            batch.capture = process.plan.info
            self.store.put(process.outlet, batch)
        if process.end:
            self.close(process, process.end)

    def close(self, process: CapturedProcess, end: Note) -> None:
        assert process.outlet
        self.store.finish(process.outlet, end)
        self._closing[process.pid] = process.outlet
        self._descriptors.give_back(DESCRIPTORS_FOR_A_FOLDER)
        self.tally.open -= 1

    def wake(self) -> None:
        self._closing = {pid: outlet for pid, outlet in self._closing.items() if not outlet.is_done}
        self.store.wake()

    def describe(self, process: CapturedProcess) -> None:
        """Open the process's folder, or bring its description up to date."""
        hrr = self._describer.refresh(process)
        info = self._describer.info(process, self.host_sources)
        if process.outlet is None:
            process.outlet = self.store.open(info, process.plan.info, process.start_ns)
            self.tally.processes += 1
            self.tally.open += 1
            self._descriptors.used += DESCRIPTORS_FOR_A_FOLDER
        process.outlet.process, process.outlet.hrr = info, hrr or process.outlet.hrr
        if process.plan.options.command_line and process.threads:
            process.outlet.put_command_line(self._describer.procfs.command_line(process.pid) or b"")
        process.needs_describing = False

    def is_closing(self, pid: int) -> bool:
        """Whether the pid's folder is still held for its last owner."""
        return pid in self._closing and not self._closing[pid].is_done

    def _host(self, process: CapturedProcess, now_ns: int, must: bool) -> CapturedProcess | None:
        """The process under which this one is rolled up; itself, to wait; None, for a folder of its own."""
        host = process.parent
        while host and (host.outlet is None or host.outlet.is_closed or host.plan is not process.plan):
            host = host.parent
        if host is None and isinstance(process.attachment, CgroupAttachment) and process.attachment.host is not process:
            host = process.attachment.host
        if host is None:
            return None
        if not self._roll_up:
            return None if self.has_room or must else process
        age_ns = (process.end.time_ns if process.end else now_ns) - process.start_ns
        if age_ns < _SHORT_LIFE_NS:
            return host if must else process
        deserves = self.has_room and (age_ns >= _LONG_LIFE_NS or process.uses_gpu or self._take_allowance(now_ns))
        return None if deserves else host

    def _take_allowance(self, now_ns: int) -> bool:
        self._allowance = min(_FOLDER_BURST, self._allowance + (now_ns - self._allowance_ns) / _FOLDER_EVERY_NS)
        self._allowance_ns = now_ns
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True


def _roll_up(batch: Batch, child: CapturedProcess, host: CapturedProcess) -> None:
    name = child.comm if child.comm in host.rollups or len(host.rollups) < _MAX_ROLLUP_NAMES else _OTHER_NAMES
    thread = host.rollups.setdefault(name, Thread(0, name))
    host.batch.samples += [sample._replace(thread=thread) for sample in batch.samples]
    host.batch.python_samples += [sample._replace(thread=thread) for sample in batch.python_samples]
    host.batch.waits += [wait._replace(thread=thread) for wait in batch.waits]
    host.batch.counts += [counts._replace(thread=thread) for counts in batch.counts]
    host.batch.readings += [
        reading._replace(series=reading.series._replace(labels=(*reading.series.labels, ("child", name))))
        for reading in batch.readings
        if reading.series.name.startswith("gpu_process_")
    ]
    host.batch.notes += [note for note in batch.notes if note.kind == "gap" and note.details["lost"]]
    if child.end:
        host.rolled_up[name] += 1


def _merged(rows: list[Counts]) -> list[Counts]:
    """One row for each thread or roll-up."""
    merged: dict[Thread, Counts] = {}
    for row in rows:
        merged[row.thread] = merged[row.thread].merged(row) if row.thread in merged else row
    return list(merged.values())
