"""The engine behind both `record` and `serve`. Call `step` a few times a second, and whenever a ring fills."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import defaultdict

from hrrd.archive.store import Store
from hrrd.capture.attacher import Attacher
from hrrd.capture.attachment import Attachment
from hrrd.capture.describe import Describer
from hrrd.capture.descriptors import Descriptors
from hrrd.capture.filing import Filing, Tally
from hrrd.capture.plan import Plan
from hrrd.capture.process import CapturedProcess
from hrrd.capture.rings import Rings
from hrrd.capture.tracker import Tracker
from hrrd.errors import PerfError
from hrrd.gpu.monitor import GpuMonitor
from hrrd.host.cpus import online_cpus
from hrrd.host.procfs import Stat
from hrrd.records import Note, SourceStatus, gap
from hrrd.stacks.kernel import kernel_names_visible
from hrrd.stacks.maps import Files
from hrrd.stacks.namer import Namer

log = logging.getLogger(__name__)

_RING_BYTES = 512 << 10
_FLUSH_NS = 900_000_000  # with a late step and the write itself, data is in the file within 2 s
_RECHECK_EVERY_FLUSHES = 30


class Recorder:
    def __init__(self, store: Store, gpu: GpuMonitor, describer: Describer, *, roll_up: bool) -> None:
        self._gpu, self._describer, self._procfs = gpu, describer, describer.procfs
        self._descriptors = Descriptors()
        self.rings = Rings(online_cpus(), _RING_BYTES)
        self._descriptors.used += len(self.rings.by_cpu)
        self._files = Files(kernel_names=kernel_names_visible())
        self._namer = Namer()
        self._tracker = Tracker(self._procfs, self._files, self._descriptors)
        self._attacher = Attacher(self._tracker, self._procfs, self._descriptors, self.drain)
        self._filing = Filing(store, describer, self._descriptors, roll_up=roll_up)
        self._attachments: list[Attachment] = []
        self._drained_ns = self._flushed_ns = time.monotonic_ns()
        self._flushes = 0
        self._records_were_lost = False
        self._note_host_sources(self._drained_ns)

    @property
    def processes(self) -> dict[int, CapturedProcess]:
        return self._tracker.processes

    @property
    def tally(self) -> Tally:
        return self._filing.tally

    @property
    def skipped_threads(self) -> int:
        return self._attacher.skipped_threads

    def attach(self, stat: Stat, plan: Plan, *, before_exec: bool = False) -> CapturedProcess:
        """Capture a process and its descendants, present and future. Raises PerfError if it is refused."""
        attachment = Attachment(plan, self.rings, self._descriptors, self._tracker.origins)
        self._attachments.append(attachment)
        if before_exec:
            return self._attacher.attach_before_exec(stat, attachment)
        root = self._attacher.attach(stat, attachment)
        self.open_folder(root)
        return root

    def open_folder(self, process: CapturedProcess) -> None:
        """Make a process's folder now, rather than with its first batch."""
        self.drain()
        self._filing.describe(process)
        self._filing.store.wake()

    def discard(self, process: CapturedProcess) -> None:
        """Forget a process that never ran, and so has no folder."""
        self._tracker.forget(process)

    def has_exited(self, process: CapturedProcess) -> bool:
        """Known a little earlier than the process's end is filed."""
        exited = all(ledger.exit_ns for ledger in process.threads.values())
        return exited and not (self._describer.is_still_there(process) and self._procfs.living_tids(process.pid))

    def drain(self) -> None:
        records, horizon_ns = self.rings.drain()
        self._tracker.dispatch(records)
        if self.rings.overflowed or self._tracker.saw_loss:
            self.rings.overflowed = self._tracker.saw_loss = False
            self._note_losses(horizon_ns)
        self._drained_ns = horizon_ns
        if self._files.unnamed:
            self._namer.submit(self._files.unnamed)
            self._files.unnamed = []

    def step(self) -> None:
        self.drain()
        self._attacher.settle()
        self._take_gpu_readings()
        if self._drained_ns - self._flushed_ns >= _FLUSH_NS:
            self._flush(self._drained_ns)

    def close(self) -> None:
        """Detach from everything, and hand the last batches to the store."""
        for attachment in self._attachments:
            attachment.stop()
        self._gpu.flush()
        self.drain()
        self._note_losses(self._drained_ns)
        self._take_gpu_readings()
        self._flush(time.monotonic_ns(), last=True)
        for attachment in self._attachments:
            attachment.close()
        self.rings.close()
        self._filing.store.close()
        self._namer.close()

    def _take_gpu_readings(self) -> None:
        for born in self._tracker.born:
            self._gpu.watch(born.pid)
        self._tracker.born = []
        update = self._gpu.take()
        for pid in update.by_pid.keys() | update.notes_by_pid.keys():
            if process := self.processes.get(pid):
                process.batch.readings += update.by_pid.get(pid, [])
                for note in update.notes_by_pid.get(pid, []):
                    if note.kind == "source":
                        process.set_source(note.time_ns, SourceStatus(**note.details))
                    else:
                        process.batch.notes.append(note)

    def _note_losses(self, now_ns: int) -> None:
        """The kernel counts lost records for a family, not a process; the one with most samples is charged."""
        families: dict[Attachment, list[CapturedProcess]] = defaultdict(list)
        for process in self.processes.values():
            families[process.attachment].append(process)
        for attachment in self._attachments:
            if lost := attachment.take_lost():
                self.tally.lost += lost
                self._records_were_lost = True
                busiest = max(families[attachment], key=lambda process: len(process.batch.samples), default=None)
                if busiest:
                    busiest.lost += lost
                    busiest.batch.notes.append(gap(self._drained_ns, now_ns, "a ring overflowed", lost))

    def _note_host_sources(self, now_ns: int) -> None:
        statuses = self._gpu.statuses()
        changed = [status for status in statuses if status not in self._filing.host_sources]
        for status in changed:
            if status.state != "working" or self._flushes:
                log.info("%s: %s", status.source, status.reason or status.state)
        if statuses != self._filing.host_sources:
            self._filing.host_sources = statuses
            for process in self.processes.values():
                process.batch.notes += [Note(now_ns, "source", status._asdict()) for status in changed]
                process.needs_describing = True

    def _flush(self, now_ns: int, *, last: bool = False) -> None:
        self._flushed_ns = now_ns
        self._flushes += 1
        self._note_host_sources(now_ns)
        doubtful, self._records_were_lost = self._records_were_lost, False
        replaced, self._tracker.replaced = self._tracker.replaced, []
        for process in [*reversed(self.processes.values()), *replaced]:
            if process.threads and (doubtful or (process.pid + self._flushes) % _RECHECK_EVERY_FLUSHES == 0):
                self._recheck(process, now_ns, records_were_lost=doubtful)
            process.account(now_ns, self._procfs, self._descriptors, last=last)
            if last or not process.threads:
                process.end = self._end_of(process, now_ns, may_reattach=not last and process not in replaced)
            self._filing.file(process, now_ns)
            if process.end:
                self._forget(process)
        for attachment in self._attachments:
            attachment.release_finished()
        self._attachments = [attachment for attachment in self._attachments if not attachment.is_over]
        self._filing.store.wake()

    def _recheck(self, process: CapturedProcess, now_ns: int, *, records_were_lost: bool) -> None:
        """Compare with procfs, for what no record tells: a move to another cgroup, or an exit whose record was lost."""
        living = set(self._procfs.tids(process.pid)) if self._describer.is_still_there(process) else set()
        stat = self._procfs.stat(process.pid)
        for tid, ledger in process.threads.items():
            if tid not in living or stat is None or stat.has_ended:
                ledger.exit_ns = ledger.exit_ns or now_ns
        process.needs_describing = True
        if living and stat and records_were_lost:
            process.comm = stat.comm
            self._tracker.read_maps(process, now_ns)
            for tid in living.difference(process.threads):
                if (thread := self._procfs.stat(process.pid, tid)) and not thread.is_exiting:
                    process.add_thread(tid, thread.comm, now_ns, 0)

    def _end_of(self, process: CapturedProcess, now_ns: int, *, may_reattach: bool) -> Note | None:
        if process.threads:
            return Note(now_ns, "end", {"reason": "detached"})
        end_ns = process.last_exit_ns or now_ns
        if self._describer.is_still_there(process) and self._procfs.living_tids(process.pid):
            # The kernel takes all events away at the exec of a set-uid program, and reports that as an exit.
            reason = "the kernel removed the events, as it does when a set-uid program starts"
            process.batch.notes.append(gap(end_ns, now_ns, reason))
            if may_reattach:
                with contextlib.suppress(PerfError):
                    self._attacher.reattach(process)
                    process.comm = (self._procfs.stat(process.pid) or process).comm
                    process.needs_describing = True
                    return None
            return Note(now_ns, "end", {"reason": "detached"})
        return Note(end_ns, "end", {"reason": "exited", **process.exit_details})

    def _forget(self, process: CapturedProcess) -> None:
        self._tracker.forget(process)
        if process.pid not in self.processes:
            self._gpu.unwatch(process.pid)
        while process.parent and process.parent.end:  # so that a long line of forks keeps no ancestors alive
            process.parent = process.parent.parent
