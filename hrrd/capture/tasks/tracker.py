"""Follows the kernel's records, and hands each to the process and thread that it is about."""

from __future__ import annotations

import os
import struct

from hrrd.capture.events.event_set import Attachment, Wiring
from hrrd.capture.events.host_mappings import HostMappingCache
from hrrd.capture.rings.sample_runs import SAMPLE, Raw, SampleRun
from hrrd.capture.sources.samples import Sampler
from hrrd.capture.strategies.cgroup import CgroupAttachment
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.host.files import to_text
from hrrd.host.procfs import TICK_NS, Mapping, Procfs, Stat, ticks_at
from hrrd.perf import Comm, Exit, Fork, Lost, Mmap, Read, Record, RecordType, Throttle
from hrrd.perf.abi import Misc
from hrrd.records import Note, SourceStatus, Thread
from hrrd.stacks.client.maps import AddressSpace, MappedFiles

# A clone copies the events first and writes its FORK record last. One that ends this soon after its
# parent was attached may have begun before.
_CLONE_MARGIN_NS = 20_000_000
_SAME_START_TICKS = 10**9 // TICK_NS
_SAME_EXEC_NS = 100_000
_sample_head = struct.Struct("8xQ8xII").unpack_from
_trailer = struct.Struct("II8xQ").unpack_from
_SHORTEST_RUN = 8
_SWITCHES = (RecordType.SWITCH.value, RecordType.SWITCH_CPU_WIDE.value)
_OUT, _PREEMPTED = Misc.SWITCH_OUT >> 8, Misc.SWITCH_OUT_PREEMPT >> 8


def _add_mapping(process: CapturedProcess, record: Mmap) -> None:
    end = record.address + record.length
    mapping = Mapping(record.address, end, record.file_offset, record.device or 0, record.inode or 0, record.path)
    process.maps.add(mapping, record.inode_generation or 0)


def _takes_all(attachment: Attachment, pid: int) -> bool:
    """Whether a process that turns up in a cgroup is captured for that alone. Outside our pid namespace it has none."""
    return isinstance(attachment, CgroupAttachment) and attachment.host is not None and pid not in (0, os.getpid())


class Tracker:
    def __init__(self, procfs: Procfs, files: MappedFiles, wiring: Wiring, sampler: Sampler) -> None:
        self.records = 0
        self._sampler = sampler
        self.processes: dict[int, CapturedProcess] = {}
        self.origins = wiring.origins
        self.bystanders: HostMappingCache | None = None
        self.born: list[CapturedProcess] = []
        self.replaced: list[CapturedProcess] = []
        """Processes whose pid another has taken before they were finished."""
        self.saw_loss = False
        self._procfs, self._files, self._descriptors = procfs, files, wiring.descriptors

    def adopt(self, stat: Stat, attachment: Attachment, now_ns: int) -> CapturedProcess:
        """Start to follow a process whose birth we did not see."""
        maps = AddressSpace(self._files, stat.pid)
        process = CapturedProcess(stat.pid, stat.parent_pid, stat.start_ticks, stat.comm, attachment, maps, now_ns)
        self._register(process, now_ns)
        return process

    def forget(self, process: CapturedProcess) -> None:
        for ledger in process.threads.values():
            ledger.close(self._descriptors)
        if self.processes.get(process.pid) is process:
            del self.processes[process.pid]
        process.attachment.members.pop(process, None)
        if process in self.born:
            self.born.remove(process)

    def read_maps(self, process: CapturedProcess, now_ns: int, *, anew: bool = False) -> None:
        """The kernel reports only the mappings that are made after events are enabled."""
        if not process.plan.samples:
            return
        try:
            mappings = self._procfs.executable_mappings(process.pid)
            if anew and mappings:
                process.maps = AddressSpace(self._files, process.pid)
            for mapping in mappings:
                process.maps.add(mapping)
        except PermissionError:
            if records := self.bystanders.mappings(process.pid) if self.bystanders else None:
                for record in records:
                    _add_mapping(process, record)
                return
            reason = "code that was mapped before hrrd looked has no names; another user's need CAP_SYS_PTRACE"
            process.set_source(now_ns, SourceStatus("mappings", "failed", reason))

    def _register(self, process: CapturedProcess, time_ns: int) -> None:
        if earlier := self.processes.pop(process.pid, None):
            for tid in list(earlier.threads):
                earlier.retire(tid, time_ns, self._descriptors)
            self.replaced.append(earlier)
        self.processes[process.pid] = process
        self.born.append(process)

    def dispatch(self, records: list[Raw]) -> None:
        self.records += len(records)
        origins, processes, on_sample = self.origins, self.processes, self._sampler.on_sample
        for time_ns, cpu, kind, data in records:
            if kind == SAMPLE:
                event_id, pid, tid = _sample_head(data)
            elif kind in _SWITCHES:
                pid, tid, event_id = _trailer(data, len(data) - 24)
            else:
                self._on_other(time_ns, cpu, kind, bytes(data))
                continue
            if (origin := origins.get(event_id)) is None:
                continue
            attachment = origin.attachment
            attachment.switch_records += kind != SAMPLE
            if (process := processes.get(pid)) is None:
                if not origin.places:
                    continue
                if (process := self._stranger(pid, attachment, time_ns)) is None:
                    attachment.strays += attachment.plan.inherits
                    continue
            if process.plan is not attachment.plan or process.is_ignored:
                continue
            ledger = process.threads.get(tid)
            if origin.places:
                ledger = ledger or process.meet_thread(tid, self._procfs, time_ns, None)
                on_sample(process, ledger, origin, time_ns, cpu, data)
            elif ledger and (waits := process.waits) and not attachment.is_resting:
                if kind == SAMPLE:
                    waits.on_stack(ledger, self._sampler.on_wait(process, data))
                elif data[5] & _OUT:
                    waits.on_out(ledger, time_ns, data[5] & _PREEMPTED > 0)
                else:
                    waits.on_in(ledger, time_ns)

    def dispatch_run(self, run: SampleRun) -> None:
        """The first sample goes the usual way. If it is kept, so are the others."""
        if len(run) < _SHORTEST_RUN:
            self.dispatch(run.records())
            return
        [first], rest = run.part(0, 1).records(), run.part(1)
        _, pid, tid = _sample_head(first[3])
        process = self.processes.get(pid)
        kept = len(process.batch.samples) if process else 0
        self.dispatch([first])
        if process and len(process.batch.samples) > kept and self._sampler.on_run(process, process.threads[tid], rest):
            self.records += len(rest)
        else:
            self.dispatch(rest.records())

    def _on_other(self, time_ns: int, cpu: int, kind: int, data: bytes) -> None:
        event_id = _trailer(data, len(data) - 24)[2]
        if origin := self.origins.get(event_id):
            if origin.places:  # the stacks of waits may overflow; that is how their rate is limited
                self._on_side_band(time_ns, cpu, origin.attachment, origin.attachment.plan.decoder.decode(data))
        elif self.bystanders and event_id in self.bystanders.ids:
            self.saw_loss |= kind == RecordType.LOST
            self.bystanders.on_record(kind, data)

    def _stranger(self, pid: int, attachment: Attachment, time_ns: int) -> CapturedProcess | None:
        """A process whose FORK record was lost, or that was moved into a cgroup."""
        if not attachment.plan.inherits and not _takes_all(attachment, pid):
            return None
        stat = self._procfs.stat(pid) if pid else None
        if stat is None or stat.has_ended or stat.start_ticks > ticks_at(time_ns):
            return None
        process = self.adopt(stat, attachment, time_ns)
        process.parent = self.processes.get(stat.parent_pid)
        process.claim = process.parent.claim if process.parent else None
        self.read_maps(process, time_ns)
        for tid in self._procfs.living_tids(pid):
            process.meet_thread(tid, self._procfs, time_ns, None)
        return process

    def _on_side_band(self, time_ns: int, cpu: int, attachment: Attachment, record: Record) -> None:
        if isinstance(record, Lost):
            attachment.lost_in_records += record.lost
            self.saw_loss = True
            return
        pid, tid = record.pid or 0, record.tid or 0
        if isinstance(record, Fork):
            if not attachment.plan.is_polled:
                self._on_fork(time_ns, attachment, record, pid, tid)
            return
        process = self.processes.get(pid)
        if process is None and isinstance(record, Comm) and record.is_exec and _takes_all(attachment, pid):
            # It was born outside the cgroup and moved in. The exec says all that is needed, even if it is gone.
            stat = self._procfs.stat(pid)
            process = self._new_process(time_ns, attachment, pid, stat.parent_pid if stat else 0, None)
            process.start_ticks = stat.start_ticks if stat else process.start_ticks
            process.meet_thread(tid, self._procfs, time_ns, 0)
        if process is None or process.plan is not attachment.plan:
            return
        if isinstance(record, Mmap):
            _add_mapping(process, record)
        elif isinstance(record, Comm):
            self._on_comm(time_ns, process, tid, record)
        elif isinstance(record, Throttle):
            reason = "the kernel throttled sampling, so some time went unsampled; choose a lower rate"
            process.set_source(time_ns, SourceStatus("sampling rate", "failed", reason))
        elif isinstance(record, Exit | Read):
            ledger = process.threads.get(tid)
            if ledger is None and isinstance(record, Exit):
                ledger = process.meet_thread(tid, self._procfs, time_ns, None)
            if ledger is None:
                return
            ledger.exit_ns = ledger.exit_ns or time_ns
            if isinstance(record, Read):
                origins = ((self.origins.get(count.id or 0), count.value) for count in record.read.counts)
                values = {origin.place: value for origin, value in origins if origin}
                ledger.note_exit_record(cpu, values, record.read.time_enabled or 0, record.read.time_running or 0)

    def _on_fork(self, time_ns: int, attachment: Attachment, record: Fork, pid: int, tid: int) -> None:
        if pid != record.parent_pid and not attachment.plan.options.children:
            return
        parent = self.processes.get(record.parent_pid) or self._stranger(record.parent_pid, attachment, time_ns)
        if parent is not None and parent.plan is not attachment.plan:
            return
        if parent is None and not attachment.plan.inherits and not _takes_all(attachment, record.parent_pid):
            return
        attachment = parent.attachment if parent and not parent.plan.inherits else attachment
        process = self.processes.get(pid)
        known = process.threads.get(tid) if process else None
        if pid != record.parent_pid:
            start_ticks = ticks_at(time_ns)
            is_same = process and abs(process.start_ticks - start_ticks) <= _SAME_START_TICKS
            if not (is_same and known and known.exit_ns is None):
                process, known = self._new_process(time_ns, attachment, pid, record.parent_pid, parent), None
        if process is None:
            return
        if known and known.exit_ns is None and known.start_ns > time_ns - _CLONE_MARGIN_NS:
            attachment.counts_others = True
            return  # a second group reports the same birth, or the attach found the thread first
        if known:
            process.retire(tid, time_ns, self._descriptors)
        creator = parent.threads.get(record.parent_tid) if parent else None
        covered = (
            creator is not None and creator.covered_ns is not None and time_ns > creator.covered_ns + _CLONE_MARGIN_NS
        )
        ledger = process.add_thread(
            tid, creator.thread.name if creator else process.comm, time_ns, 0 if covered else None
        )
        attachment.births += 1
        if tid == pid:
            process.comm = ledger.thread.name

    def _new_process(
        self, time_ns: int, attachment: Attachment, pid: int, parent_pid: int, parent: CapturedProcess | None
    ) -> CapturedProcess:
        maps = parent.maps.fork(pid) if parent else AddressSpace(self._files, pid)
        comm = parent.comm if parent else "[unknown]"
        process = CapturedProcess(pid, parent_pid, ticks_at(time_ns), comm, attachment, maps, time_ns, parent)
        if model := parent or (attachment.host if isinstance(attachment, CgroupAttachment) else None):
            process.uid, process.cgroups, process.labels = model.uid, model.cgroups, model.labels
        if parent:
            process.workload, process.claim = parent.workload, parent.claim
            process.is_ignored = process.is_past_exec = parent.is_past_exec
            process.sources = {name: status for name, status in parent.sources.items() if name == "mappings"}
        self._register(process, time_ns)
        return process

    def _on_comm(self, time_ns: int, process: CapturedProcess, tid: int, record: Comm) -> None:
        name = to_text(record.comm)
        if record.is_exec and time_ns - process.exec_ns > _SAME_EXEC_NS:
            if process.plan.options.until_exec and not process.is_before_exec and not process.is_past_exec:
                process = self._leave_at_exec(process, tid, time_ns)
            process.exec_ns, process.is_before_exec = time_ns, False
            process.maps = AddressSpace(self._files, process.pid)
            process.sources.pop("mappings", None)
            process.batch.notes.append(Note(time_ns, "exec", {"comm": name}))
            self._hand_over_pid(process, time_ns)
        if ledger := process.threads.get(tid):
            ledger.thread.name = name
        if tid == process.pid:
            process.comm = name
            process.needs_describing = process.needs_judging = True

    def _leave_at_exec(self, process: CapturedProcess, tid: int, time_ns: int) -> CapturedProcess:
        """End a capture. The next program still has the events, so it is followed, but only to be ignored."""
        process.detached_ns = time_ns
        following = self._new_process(time_ns, process.attachment, process.pid, process.parent_pid, process)
        following.start_ticks, following.parent = process.start_ticks, process.parent
        following.is_ignored = following.is_past_exec = True
        following.add_thread(tid, process.comm, time_ns, 0)
        return following

    def _hand_over_pid(self, process: CapturedProcess, time_ns: int) -> None:
        """A thread other than the main one that calls exec takes over the pid, and keeps its events."""
        survivors = [tid for tid, ledger in process.threads.items() if ledger.exit_ns is None]
        if len(survivors) == 1 and survivors[0] != process.pid:
            if process.pid in process.threads:
                process.retire(process.pid, time_ns, self._descriptors)
            ledger = process.threads[process.pid] = process.threads.pop(survivors[0])
            ledger.thread = Thread(process.pid, ledger.thread.name)
