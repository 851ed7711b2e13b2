"""The engine behind both `record` and `serve`. Call `step` a few times a second, and whenever a ring fills."""

from __future__ import annotations

import errno
import functools
import logging
import time
from collections.abc import Callable, Iterable

from hrrd.archive.write.store import Store
from hrrd.capture.attacher import Attacher, FindDescendants
from hrrd.capture.events.event_set import Attachment, Wiring
from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.events.host_mappings import HostMappingCache
from hrrd.capture.events.plan import Plan
from hrrd.capture.output.metadata import Describer
from hrrd.capture.output.router import Filing
from hrrd.capture.rings.ring_set import RingSet
from hrrd.capture.sources import off_cpu
from hrrd.capture.sources.gpu import GpuFeed
from hrrd.capture.sources.python import PySpy
from hrrd.capture.sources.samples import Sampler
from hrrd.capture.strategies.cgroup import CgroupAttachment
from hrrd.capture.strategies.stand_ins import StandIns
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.tracker import Tracker
from hrrd.capture.upkeep import Upkeep
from hrrd.discovery.family import descendants
from hrrd.errors import PerfError
from hrrd.gpu.monitor import GpuMonitor
from hrrd.host.cgroups import UNIFIED, Cgroup
from hrrd.host.cpus import cpu_generations
from hrrd.host.procfs import Stat, process_cpu_ns
from hrrd.records import Note, gap
from hrrd.stacks.client.maps import MappedFiles
from hrrd.stacks.client.namer import Namer
from hrrd.stacks.kernel import kernel_names_visible

log = logging.getLogger(__name__)

_FLUSH_NS = 900_000_000  # with a late step and the write itself, data is in the file within 2 s
_SLOW_CHORES_EVERY_FLUSHES = 4
_DESCRIPTORS_FOR_A_RING = 2  # its event's, and the copy that Python's mmap keeps
_NOTICEABLE_NS = 100_000_000
_MOVE_PATIENCE_S, _CLOSE_PATIENCE_S = 0.2, 20


class Recorder:
    def __init__(self, store: Store, gpu: GpuMonitor, describer: Describer, rings: RingSet, *, roll_up: bool) -> None:
        self._gpu, self._describer, self._procfs = gpu, describer, describer.procfs
        self.descriptors = FdBudget()
        self.rings = rings
        self.cpus = cpu_generations()
        self.attachments: list[Attachment] = []
        self.after_drain: Callable[[], None] = lambda: None
        """Runs in each step, once the kernel's records have been taken in."""
        self._wiring = Wiring(self.rings, self.descriptors)
        self._files = MappedFiles(kernel_names=kernel_names_visible())
        self._sampler = Sampler()
        self._namer = Namer(self._sampler.unwinder.worker)
        self._pyspy = PySpy(self._procfs)
        self._tracker = Tracker(self._procfs, self._files, self._wiring, self._sampler)
        self._attacher = Attacher(self._tracker, self._procfs, self.descriptors, self.drain)
        self.filing = Filing(store, describer, self.descriptors, roll_up=roll_up)
        self._stand_ins = StandIns(self._files, describer, self.filing)
        self.upkeep = Upkeep(self._tracker, self._attacher, self.filing, describer, self.descriptors)
        self.processes = self._tracker.processes
        self.tally = self.filing.tally
        self._gpu_feed = GpuFeed(gpu, self._tracker, self.filing)
        self._drained_ns = self._flushed_ns = time.monotonic_ns()
        self._flushes = 0
        self._records_were_lost = False

    @property
    def records(self) -> int:
        return self._tracker.records

    @property
    def skipped_threads(self) -> int:
        return self._attacher.skipped_threads

    def follow_bystanders(self) -> HostMappingCache:
        """Start to remember every process's new mappings. Raises PerfError."""
        self._open_rings()
        bystanders = HostMappingCache(self.descriptors)
        try:
            bystanders.open(self.rings)
        except PerfError:
            bystanders.close()
            raise
        self._tracker.bystanders = bystanders
        return bystanders

    def new_attachment(self, plan: Plan, cgroup: Cgroup | None = None, *, whole: bool = False) -> Attachment:
        """For processes to be attached or moved to. With `whole`, all that runs in the cgroup joins it by itself."""
        if plan.samples:
            self._open_rings(for_waits=plan.has_wait_stacks, for_exits=plan.has_one_exit_record)
        attachment = CgroupAttachment(plan, self._wiring, cgroup) if cgroup else Attachment(plan, self._wiring)
        self.attachments.append(attachment)
        if whole and isinstance(attachment, CgroupAttachment):
            self._stand_ins.add_to(attachment)
        return attachment

    def attach(
        self, stat: Stat, attachment: Attachment, find: FindDescendants | None = None, *, before_exec: bool = False
    ) -> CapturedProcess:
        """Capture a process and its descendants, present and future. Raises PerfError if it is refused."""
        if before_exec:
            return self._attacher.attach_before_exec(stat, attachment)
        return self._attacher.attach(stat, attachment, find or functools.partial(descendants, self._procfs))

    def open_folder(self, process: CapturedProcess) -> None:
        """Make a process's folder now, rather than with its first batch."""
        self.drain()
        if process.plan.options.until_exec:
            process.open_meters(self._drained_ns, self._procfs, self.descriptors)
        self.upkeep.open_folder(process)
        self.filing.wake()

    def move(self, processes: Iterable[CapturedProcess], attachment: Attachment) -> None:
        """Give processes other events, in the same archives. An attachment that they leave empty is closed."""
        moving = dict.fromkeys(processes)
        emptied = {p.attachment for p in moving if p.attachment.members.keys() <= moving.keys()}
        emptied = {old for old in emptied if not (isinstance(old, CgroupAttachment) and old.host and not old.is_closed)}
        for old in emptied:
            old.stop()
        self.drain()
        self._collect(_MOVE_PATIENCE_S)
        self._note_losses(self._drained_ns)
        moving |= dict.fromkeys(process for old in emptied for process in old.members)  # born meanwhile
        family = [process for process in moving if self.processes.get(process.pid) is process]
        start_ns = time.monotonic_ns()
        self.upkeep.suspend(family, start_ns)
        for old in emptied:
            old.close()
        for process in family:
            process.join(attachment)
        for process in family:
            self._cover_again(process, start_ns)
        self._attacher.begin_settling(attachment)

    def release(self, attachment: Attachment) -> None:
        """Close an attachment whose processes are no longer wanted, or have been moved."""
        for process in list(attachment.members):
            self.upkeep.forget(process)
            self._gpu.unwatch(process.pid)
        attachment.close()

    def discard(self, process: CapturedProcess) -> None:
        """Forget a process that never ran, and so has no folder."""
        self._tracker.forget(process)

    def has_exited(self, process: CapturedProcess) -> bool:
        """Known a little earlier than the process's end is filed."""
        return process.is_leaving and not (
            self._describer.is_still_there(process) and self._procfs.living_tids(process.pid)
        )

    def drain(self) -> None:
        horizon_ns = self.rings.drain(self._tracker.dispatch, self._tracker.dispatch_run)
        if self.rings.overflowed or self._tracker.saw_loss:
            self.rings.overflowed = self._tracker.saw_loss = False
            self._records_were_lost = True
            self._note_losses(horizon_ns, "a ring overflowed")
        if self.rings.spoilt:
            self.rings.spoilt = False
            self._note_to_all(gap(horizon_ns, horizon_ns, "the kernel wrote two records to one place in a ring"))
        self._drained_ns = horizon_ns
        for attachment in self.attachments:
            if attachment.switch_records:
                off_cpu.police(attachment, horizon_ns)
        self._collect()

    def _collect(self, wait_s: float = 0) -> None:
        self._sampler.collect(wait_s)
        if self._files.unnamed:
            self._namer.submit(self._files.unnamed)
            self._files.unnamed = []

    def step(self) -> None:
        self.drain()
        if self.rings.replace_stalled():
            why = "a ring that the kernel had stalled was being replaced"
            self._note_to_all(gap(self._drained_ns, time.monotonic_ns(), why))
        self.rings.renew()
        self._sampler.unwinder.flush()
        self.after_drain()
        self._attacher.settle()
        wanting = [p for a in self.attachments if a.plan.options.python and a.plan.samples for p in a.members]
        self._pyspy.step(wanting, self._drained_ns)
        self._gpu_feed.take_readings()
        if self._drained_ns - self._flushed_ns >= _FLUSH_NS:
            self._flush(self._drained_ns)
            return
        for attachment in self.attachments:
            if attachment.births and (attachment.plan.strategy == "fallback" or attachment.plan.loses_exits):
                for process in attachment.members:
                    process.give_meters(self._drained_ns, self._procfs, self.descriptors)

    def close(self) -> None:
        """Detach from everything, and hand the last batches to the store."""
        for attachment in self.attachments:
            attachment.stop()
        self._gpu.flush()
        self.drain()
        if self.rings.wait_for_unannounced():
            self.drain()
        self._pyspy.close()
        self._collect(_CLOSE_PATIENCE_S)
        self.after_drain()
        self._note_losses(self._drained_ns)
        self._gpu_feed.take_readings()
        self._flush(time.monotonic_ns(), last=True)
        if self._tracker.bystanders:
            self._tracker.bystanders.close()
        self.filing.store.close()
        self._namer.close()
        self._sampler.unwinder.close()
        self.rings.close()

    def _open_rings(self, *, for_waits: bool = False, for_exits: bool = False) -> None:
        before = len(self.rings)
        self.rings.open(self.cpus, for_waits=for_waits)
        if for_exits:
            self.rings.open_for_exits()
        self.descriptors.used += _DESCRIPTORS_FOR_A_RING * (len(self.rings) - before)

    def _cover_again(self, process: CapturedProcess, since_ns: int) -> None:
        try:
            if self._describer.is_still_there(process):
                self._attacher.reattach(process)
        except PerfError as error:
            if error.errno != errno.ESRCH:
                log.warning("Process %d cannot be captured any more: %s", process.pid, error.reason)
        if (now_ns := time.monotonic_ns()) - since_ns > _NOTICEABLE_NS:
            process.batch.notes.append(gap(since_ns, now_ns, "its events were being replaced"))

    def _note_to_all(self, loss: Note) -> None:
        """For records of which it is not known whose they were."""
        self._records_were_lost = True
        for process in self.processes.values():
            if process.has_run or process_cpu_ns(process.pid) != process.cpu_ns:
                process.batch.notes.append(loss)

    def _note_losses(self, now_ns: int, why: str = "the kernel dropped samples, although its ring had room") -> None:
        """The kernel counts lost records for a family, not a process; the one with most samples is charged."""
        for attachment in self.attachments:
            if lost := attachment.take_lost():
                self.tally.lost += lost
                self._records_were_lost = True
                wanted = (process for process in attachment.members if not process.is_ignored)
                busiest = max(wanted, key=lambda process: len(process.batch.samples), default=None)
                if charged := busiest or (isinstance(attachment, CgroupAttachment) and attachment.host):
                    charged.batch.notes.append(gap(self._drained_ns, now_ns, why, lost))

    def _flush(self, now_ns: int, *, last: bool = False) -> None:
        self._flushed_ns = now_ns
        self._flushes += 1
        if self.processes or not last:
            self._gpu_feed.note_sources(now_ns)
        lost, self._records_were_lost = self._records_were_lost, False
        for process in self.upkeep.run(now_ns, records_were_lost=lost, last=last):
            if process.pid not in self.processes:
                self._gpu.unwatch(process.pid)
        is_slow_turn = self._flushes % _SLOW_CHORES_EVERY_FLUSHES == 0
        for attachment in self.attachments:
            attachment.release_finished()
            if attachment.members and all(process.is_past_exec for process in attachment.members):
                attachment.stop()
            is_over = last or attachment.is_over
            self._stand_ins.file(attachment, now_ns, is_over=is_over, with_remainder=is_slow_turn)
            if is_over:
                attachment.close()
        self.attachments = [a for a in self.attachments if a.members or not a.is_closed]
        self._wiring.forget_retired(self._drained_ns)
        if self._tracker.bystanders:
            self._tracker.bystanders.sweep(records_were_lost=lost)
        if is_slow_turn and not last:
            self._describer.cgroups.return_unused(p.cgroups.get(UNIFIED, "") for p in self.processes.values())
            self._follow_cpus()
        self.filing.wake()

    def _follow_cpus(self) -> None:
        """A CPU that has come online needs events, and one that was away has lost those of cgroups."""
        before, self.cpus = self.cpus, cpu_generations()
        if not self.rings.by_cpu or self.cpus.items() <= before.items():
            return
        log.info("A CPU has come online, so the events are opened anew")
        try:
            self._open_rings()
            if self._tracker.bystanders:
                self._tracker.bystanders.open(self.rings)
            for old in [attachment for attachment in self.attachments if attachment.plan.samples]:
                self.reopen(old, old.plan)
        except PerfError as error:
            log.warning("Not every CPU is sampled: %s", error)

    def reopen(self, old: Attachment, plan: Plan) -> Attachment:
        """Replace an attachment by one with another plan of the same strategy, such as a lower rate."""
        new = self.new_attachment(plan, old.cgroup if isinstance(old, CgroupAttachment) else None)
        host = None
        if isinstance(old, CgroupAttachment):
            host, old.host = old.host, None
        self.move(old.members, new)
        old.close()
        old.successor, new.max_events = new, old.max_events
        if host and isinstance(new, CgroupAttachment):
            self._stand_ins.hand_over(host, new)
        return new
