"""What is done for every captured process about once a second: account, notice its end, and file its batch."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator

from hrrd.capture.attacher import Attacher
from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.output.metadata import Describer
from hrrd.capture.output.router import Filing
from hrrd.capture.sources import off_cpu
from hrrd.capture.sources.exit_status import Endings
from hrrd.capture.sources.memory import Vitals
from hrrd.capture.sources.waits import Waits
from hrrd.capture.strategies.inherited import charge_unmetered
from hrrd.capture.strategies.polled import Polling
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.tracker import Tracker
from hrrd.discovery.netlink import ThreadExit
from hrrd.errors import PerfError
from hrrd.records import Batch, Note, gap

log = logging.getLogger(__name__)

_RECHECK_EVERY_ROUNDS = 30


class Upkeep:
    """`wants` is asked about a process that is new, has changed its name or program, or has not been for a while."""

    def __init__(
        self, tracker: Tracker, attacher: Attacher, filing: Filing, describer: Describer, descriptors: FdBudget
    ) -> None:
        self.wants: Callable[[CapturedProcess], bool] = lambda process: True
        self.failures = 0
        self._tracker, self._attacher, self._filing = tracker, attacher, filing
        self._describer, self._procfs, self._descriptors = describer, describer.procfs, descriptors
        self._vitals = Vitals(self._procfs, describer.cgroups)
        self._endings = Endings(self._procfs, descriptors, self._vitals)
        self._polling = Polling(tracker, self._procfs, attacher.skip)
        self._round = 0

    def run(self, now_ns: int, *, records_were_lost: bool, last: bool) -> list[CapturedProcess]:
        """Gives the processes that are no longer followed."""
        self._round += 1
        replaced, self._tracker.replaced = self._tracker.replaced, []
        processes = [*replaced, *self._tracker.processes.values()]
        for process in reversed(processes):  # a child's end must be known before its parent's sums are read
            with self._guard(process, now_ns):
                if process.threads and (records_were_lost or (process.pid + self._round) % _RECHECK_EVERY_ROUNDS == 0):
                    self._recheck(process, now_ns, records_were_lost=records_were_lost)
                self._account(process, now_ns, last=last)
                if not process.threads and process.plan.is_polled:
                    self._polling.note_exit(process)
        for process in processes:
            with self._guard(process, now_ns):
                if process.needs_judging:
                    self._judge(process, now_ns)
                if not (last or process.threads) and (
                    process.awaited or (process.waits and process.waits.awaits_stacks)
                ):
                    if process in replaced:
                        self._tracker.replaced.append(process)
                elif last or not process.threads:
                    process.end = self._end_of(process, now_ns, may_wait=not last and process not in replaced)
        exited = [process for process in processes if process.end and process.end.details["reason"] == "exited"]
        self._endings.find_victims(exited, [p for p in processes if not p.end and p.is_leaving], now_ns)
        for process in exited:
            assert process.end
            process.end.details.update(process.exit_details)
        for attachment in {process.attachment for process in processes if process.plan.loses_exits}:
            charge_unmetered(attachment, now_ns)
        for process in reversed(processes):
            with self._guard(process, now_ns):
                self._file(process, now_ns)
        ended = [process for process in reversed(processes) if process.end]
        for process in ended:
            self.forget(process)
        return ended

    def open_folder(self, process: CapturedProcess) -> None:
        if not self._filing.is_closing(process.pid):
            self._filing.describe(process)
            self._endings.watch(process)
            self._vitals.read(process, time.monotonic_ns())

    def ignore(self, process: CapturedProcess, now_ns: int) -> None:
        """End a process's archive, although it may go on to inherit events."""
        if process.outlet and not process.is_ignored:
            process.end = Note(now_ns, "end", {"reason": "detached"})
            self._filing.file(process, now_ns)
            process.end = process.outlet = None
        process.is_ignored = True
        if process.waits:  # they are never gathered again, and its end would wait for them
            process.waits = Waits(process.plan.wait_period_ns)

    def note_exit(self, ended: ThreadExit) -> None:
        if process := self._tracker.processes.get(ended.pid):
            process.heard_exit = (time.monotonic_ns(), ended.status)
            if ended.usage and not process.plan.inherits and (ledger := process.threads.get(ended.tid)):
                ledger.note_final_usage(ended.usage)

    def suspend(self, processes: Iterable[CapturedProcess], now_ns: int) -> None:
        """Close the books of processes whose events are about to be replaced."""
        for process in reversed(list(processes)):
            with self._guard(process, now_ns):
                self._account(process, now_ns, last=True)
                for tid in list(process.threads):
                    process.retire(tid, now_ns, self._descriptors)
                if not process.is_ignored:
                    self._filing.file(process, now_ns, must=True)
            self._polling.forget(process)

    def forget(self, process: CapturedProcess) -> None:
        for part in (self._polling, self._endings, self._vitals, self._tracker):
            part.forget(process)
        while process.parent and process.parent.end:  # so that a long line of forks keeps no ancestors alive
            process.parent = process.parent.parent

    @contextlib.contextmanager
    def _guard(self, process: CapturedProcess, now_ns: int) -> Iterator[None]:
        """A fault in one capture ends that capture, and no other."""
        try:
            yield
        except Exception as error:
            self.failures += 1
            log.error("The capture of process %d ends: internal error: %r", process.pid, error)
            log.debug("It happened here", exc_info=True)
            process.batch, process.end = Batch(), Note(now_ns, "end", {"reason": "detached"})
            process.needs_describing = False
            if process.outlet and not process.outlet.is_closed:
                self._filing.close(process, process.end)
            process.is_ignored = True

    def _account(self, process: CapturedProcess, now_ns: int, *, last: bool) -> None:
        stat = self._polling.before_account(process, now_ns) if process.plan.is_polled else None
        if process.plan.options.off_cpu and not process.is_ignored:
            off_cpu.gather(process, self._procfs, now_ns, last=last)
        process.account(now_ns, self._procfs, self._descriptors, last=last)
        if stat and not process.is_ignored:
            self._polling.after_account(process, stat, now_ns, last=last)

    def _judge(self, process: CapturedProcess, now_ns: int) -> None:
        process.needs_judging = False
        if process.is_past_exec or not self.wants(process):
            process.batch = _before(process.batch, process.exec_ns)
            self.ignore(process, now_ns)
        elif process.is_ignored:
            process.is_ignored, process.start_ns, process.needs_describing = False, now_ns, True
            for ledger in process.threads.values():  # what they used meanwhile is not ours to count
                ledger.take(now_ns)

    def _file(self, process: CapturedProcess, now_ns: int) -> None:
        if process.is_ignored:
            process.batch = Batch()
            return
        if process.outlet:
            self._vitals.read(process, now_ns, last=process.end is not None)
        had_folder = process.outlet is not None
        self._filing.file(process, now_ns)
        if process.outlet and not had_folder and not process.end:
            self._endings.watch(process)
            self._vitals.read(process, now_ns)

    def _recheck(self, process: CapturedProcess, now_ns: int, *, records_were_lost: bool) -> None:
        """Compare with procfs, for what no record tells: a move to another cgroup, or an exit whose record was lost."""
        living = set(self._procfs.tids(process.pid)) if self._describer.is_still_there(process) else set()
        stat = self._procfs.stat(process.pid)
        for tid, ledger in process.threads.items():
            if tid not in living or stat is None or stat.has_ended:
                ledger.exit_ns = ledger.exit_ns or now_ns
        if records_were_lost and process.waits:
            process.waits.forget()
        process.needs_describing = process.needs_judging = True
        if living and stat and (records_were_lost or (process.plan.is_polled and process.has_run)):
            renamed, process.comm = process.comm != stat.comm, stat.comm
            self._tracker.read_maps(process, now_ns, anew=renamed)
            for tid in living.difference(process.threads):
                if (thread := self._procfs.stat(process.pid, tid)) and not thread.is_exiting:
                    process.meet_thread(tid, self._procfs, now_ns, 0)

    def _end_of(self, process: CapturedProcess, now_ns: int, *, may_wait: bool) -> Note | None:
        if process.threads or process.detached_ns:
            return Note(process.detached_ns or now_ns, "end", {"reason": "detached"})
        end_ns = process.last_exit_ns or now_ns
        if self._describer.is_still_there(process) and self._procfs.living_tids(process.pid):
            # The kernel takes all events away at the exec of a set-uid program, and reports that as an exit.
            reason = "the kernel removed the events, as it does when a set-uid program starts"
            process.batch.notes.append(gap(end_ns, now_ns, reason))
            if may_wait:
                with contextlib.suppress(PerfError):
                    self._attacher.reattach(process)
                    process.comm = (self._procfs.stat(process.pid) or process).comm
                    process.needs_describing = process.needs_judging = True
                    return None
            return Note(now_ns, "end", {"reason": "detached"})
        if not self._endings.look_for_status(process, now_ns) and may_wait:
            return None
        return Note(end_ns, "end", {"reason": "exited"})


def _before(batch: Batch, exec_ns: int) -> Batch:
    """The batch without the stacks of a program that turned out not to be wanted."""
    if exec_ns:
        batch.samples = [sample for sample in batch.samples if sample.time_ns < exec_ns]
        batch.python_samples = [sample for sample in batch.python_samples if sample.time_ns < exec_ns]
        batch.waits = [wait for wait in batch.waits if wait.time_ns < exec_ns]
    return batch
