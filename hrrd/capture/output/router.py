"""Decides where each process's batches go: to the sinks under its own name, or rolled up under an ancestor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.interfaces import Sink
from hrrd.capture.output.metadata import Describer
from hrrd.capture.output.ownership import OwnershipLedger
from hrrd.capture.output.rollups import Rollups
from hrrd.capture.strategies.table import StrategyTable
from hrrd.capture.strategies.unattributed import SHORT_LIVED
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.table import ProcessTable
from hrrd.host.costs import Cause, CostLedger
from hrrd.records import Batch, Note, SourceStatus

# With roll-ups, a child gets a folder once it has lived this long or crashed, while the allowance lasts. That
# comes to fewer folders in a day than the default budget keeps. Past it, only a much longer life earns one.
SHORT_LIFE_NS = 500_000_000
LONG_LIFE_NS = 60 * 10**9
FOLDER_BURST = 500
FOLDER_EVERY_NS = 10 * 10**9
FDS_FOR_A_FOLDER = 2
_OUT_OF_DATE = -1


class BatchRouter:
    """Opens and closes processes' folders, within the budgets, and hands their batches to the sinks."""

    def __init__(
        self,
        table: ProcessTable,
        strategies: StrategyTable,
        describer: Describer,
        owners: OwnershipLedger,
        fds: FdBudget,
        costs: CostLedger,
        sinks: Sequence[Sink],
        *,
        rolls_up: bool,
    ) -> None:
        self.folders_opened = self.samples = self.cpu_ns = 0
        self._table, self._strategies, self._describer, self._fds = table, strategies, describer, fds
        self._owners, self._costs, self._sinks, self._rolls_up = owners, costs, sinks, rolls_up
        self._max_folders: int | None = None
        self._host_statuses: list[SourceStatus] = []
        self._folders: dict[CapturedProcess, int] = {}
        """The processes that have a folder, and the revision of each that the sinks know."""
        self._rollups: dict[CapturedProcess, Rollups] = defaultdict(Rollups)
        self._allowance, self._allowance_ns = float(FOLDER_BURST), 0

    @property
    def open_folders(self) -> int:
        return len(self._folders)

    @property
    def has_room(self) -> bool:
        is_full = self._max_folders is not None and len(self._folders) >= self._max_folders
        return not is_full and self._fds.has_room(FDS_FOR_A_FOLDER)

    def has_folder(self, process: CapturedProcess) -> bool:
        return process in self._folders

    def can_open(self, process: CapturedProcess) -> bool:
        return all(sink.can_open(process.pid) for sink in self._sinks)

    def limit_folders(self, max_folders: int | None) -> None:
        self._max_folders = max_folders

    def set_host_statuses(self, statuses: list[SourceStatus], now_ns: int) -> None:
        """The states of the sources that all processes share. A change is noted in every folder."""
        if statuses == self._host_statuses:
            return
        notes = [Note(now_ns, "source", status._asdict()) for status in statuses if status not in self._host_statuses]
        self._host_statuses = statuses
        for process in self._table.by_pid.values():
            process.batch.notes.extend(notes)
        self._folders = dict.fromkeys(self._folders, _OUT_OF_DATE)

    def route(self, process: CapturedProcess, now_ns: int, end: Note | None = None, *, must: bool = False) -> None:
        """Hand over what the process has gathered. Call it for children before their parents.

        Unless it ends, or `must` is set, it may be left to gather more until it is known where that belongs.
        """
        if self._owners.check(process, now_ns) and process in self._folders:
            self._folders[process] = _OUT_OF_DATE
        if process not in self._folders:
            may_wait = not must and end is None
            ancestor = self._ancestor_with_folder(process)
            if process.is_unverified:
                batch = self._table.take_batch(process)
                if ancestor:
                    self._roll_up(process, SHORT_LIVED, batch, ancestor, has_ended=end is not None)
                return
            lived_until_ns = now_ns if process.threads else process.last_exit_ns or now_ns
            if ancestor and not self._deserves_folder(
                process, end.time_ns if end else lived_until_ns, now_ns, may_wait
            ):
                is_undecided = not self._rolls_up or now_ns - process.start_ns < SHORT_LIFE_NS
                if not (may_wait and is_undecided):
                    batch = self._table.take_batch(process)
                    self._roll_up(process, process.comm, batch, ancestor, has_ended=end is not None)
                return
            if may_wait and not self.can_open(process):
                return
        if self._folders.get(process) != process.revision:
            self.describe(process)
        self._write(process, now_ns)
        if end:
            self.close_folder(process, end)

    def describe(self, process: CapturedProcess) -> None:
        """Open the process's folder, or bring its description up to date."""
        is_alive = self._describer.refresh(process)
        info = self._describer.info(process, self._host_statuses, self._owners.of(process))
        if process not in self._folders:
            self.folders_opened += 1
            self._fds.add(FDS_FOR_A_FOLDER)
        self._folders[process] = process.revision
        for sink in self._sinks:
            sink.describe(process, info, is_alive=is_alive)

    def close_folder(self, process: CapturedProcess, end: Note) -> None:
        self._rollups.pop(process, None)
        if self._folders.pop(process, None) is not None:
            self._fds.give_back(FDS_FOR_A_FOLDER)
            for sink in self._sinks:
                sink.end(process, end)

    def flush(self) -> None:
        for sink in self._sinks:
            sink.flush()

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()

    def _roll_up(
        self, child: CapturedProcess, name: str, batch: Batch, ancestor: CapturedProcess, *, has_ended: bool
    ) -> None:
        self._rollups[ancestor].add(name, batch, ancestor.batch, has_ended=has_ended)
        if self._owners.note_rolled_up(child, ancestor) and ancestor in self._folders:
            self._folders[ancestor] = _OUT_OF_DATE

    def _write(self, process: CapturedProcess, now_ns: int) -> None:
        batch = self._table.take_batch(process)
        if rollups := self._rollups.get(process):
            rollups.complete(batch, now_ns)
        if batch:
            batch.capture = process.plan.info
            self.samples += len(batch.samples)
            self.cpu_ns += sum(counts.deltas[process.plan.cpu_time_index] for counts in batch.counts)
            for sink in self._sinks:
                sink.write(process, batch)
                self._costs.charge(process.pid, Cause.ARCHIVE, sink.take_cpu_ns(process))

    def _ancestor_with_folder(self, process: CapturedProcess) -> CapturedProcess | None:
        """The nearest that is measured in the same way, or else the pseudo-process of its cgroup."""
        ancestor = process.parent
        while ancestor and (ancestor not in self._folders or ancestor.plan is not process.plan):
            ancestor = ancestor.parent
        return ancestor or self._strategies.pseudo_process_of(process)

    def _deserves_folder(self, process: CapturedProcess, until_ns: int, now_ns: int, may_wait: bool) -> bool:
        if not self._rolls_up:
            return self.has_room or not may_wait
        age_ns = until_ns - process.start_ns
        if (age_ns < SHORT_LIFE_NS and not process.has_crashed) or not self.has_room:
            return False
        return age_ns >= LONG_LIFE_NS or process.uses_gpu or self._take_allowance(now_ns)

    def _take_allowance(self, now_ns: int) -> bool:
        self._allowance = min(FOLDER_BURST, self._allowance + (now_ns - self._allowance_ns) / FOLDER_EVERY_NS)
        self._allowance_ns = now_ns
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True
