"""Follows the kernel's records, and hands each to the process and thread that it is about."""

from __future__ import annotations

import os
import struct
from operator import sub

from hrrd.capture.attachment import Attachment, Wiring
from hrrd.capture.bystanders import Bystanders
from hrrd.capture.cgroup_attachment import CgroupAttachment
from hrrd.capture.process import CapturedProcess
from hrrd.capture.rings import Raw
from hrrd.host.files import to_text
from hrrd.host.procfs import TICK_NS, Mapping, Procfs, Stat, ticks_at
from hrrd.perf import Comm, Exit, Fork, Lost, Mmap, Read, Record, RecordType, Throttle
from hrrd.records import Note, Sample, SourceStatus, Thread
from hrrd.stacks.maps import AddressSpace, Files

# A clone copies the events first and writes its FORK record last. One that ends this soon after its
# parent was attached may have begun before.
_CLONE_MARGIN_NS = 20_000_000
_SAME_START_TICKS = 10**9 // TICK_NS
_SAME_EXEC_NS = 100_000
_sample_head = struct.Struct("8xQ8xII").unpack_from
_word = struct.Struct("Q").unpack_from
_SAMPLE_BODY = 40
_WORDS = [struct.Struct(f"{count}Q").unpack_from for count in range(64)]


def _add_mapping(process: CapturedProcess, record: Mmap) -> None:
    end = record.address + record.length
    mapping = Mapping(record.address, end, record.file_offset, record.device or 0, record.inode or 0, record.path)
    process.maps.add(mapping, record.inode_generation or 0)


def _takes_all(attachment: Attachment, pid: int) -> bool:
    """Whether a process that turns up in a cgroup is captured for that alone. Outside our pid namespace it has none."""
    return isinstance(attachment, CgroupAttachment) and attachment.host is not None and pid not in (0, os.getpid())


class Tracker:
    def __init__(self, procfs: Procfs, files: Files, wiring: Wiring) -> None:
        self.processes: dict[int, CapturedProcess] = {}
        self.origins = wiring.origins
        self.bystanders: Bystanders | None = None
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
        sample = RecordType.SAMPLE.value
        for time_ns, cpu, kind, data in records:
            if kind == sample:
                self._on_sample(time_ns, cpu, data)
            elif origin := self.origins.get(_word(data, len(data) - 8)[0]):
                self._on_side_band(time_ns, cpu, origin.attachment, origin.attachment.plan.decoder.decode(data))
            elif self.bystanders and _word(data, len(data) - 8)[0] in self.bystanders.ids:
                self.saw_loss |= kind == RecordType.LOST
                self.bystanders.on_record(kind, data)

    def _on_sample(self, time_ns: int, cpu: int, data: bytes) -> None:
        # The hot path: it reads the few fields that it needs in place, not through the general decoder.
        leader, pid, tid = _sample_head(data)
        origin = self.origins.get(leader)
        if origin is None:
            return
        process = self.processes.get(pid) or self._stranger(pid, origin.attachment, time_ns)
        if process is None:
            origin.attachment.strays += origin.attachment.plan.inherits
            return
        if (plan := process.plan) is not origin.attachment.plan or process.is_ignored:
            return
        ledger = process.threads.get(tid) or process.meet_thread(tid, self._procfs, time_ns, None)
        stream = ledger.streams.get(cpu)
        if stream and stream[0] != leader:
            return  # the thread was both attached and had inherited; one group for each CPU is enough
        offset, weight = _SAMPLE_BODY, plan.period
        if weight is None:
            weight, offset = _word(data, offset)[0], offset + 8
        values: tuple[int, ...] | list[int] = ()
        deltas: list[int] | tuple[()] = ()
        if plan.group_reads:
            layout, places = plan.read_layout, origin.places
            if _word(data, offset)[0] != len(places):
                return  # inherited from a group that was not yet whole; the thread gets one of its own
            offset += 8 * layout.head_words
            values = _WORDS[len(places) * layout.member_words](data, offset)[:: layout.member_words]
            offset += 8 * len(places) * layout.member_words
            if len(places) != len(plan.counters):
                by_place = dict(zip(places, values, strict=True))
                values = [by_place.get(place, 0) for place in range(len(plan.counters))]
            deltas = list(map(sub, values, stream[1]) if stream else values)
            if min(deltas) < 0:  # a new thread has the tid, and the records that said so were lost
                deltas = list(values)
            if plan.period is None:
                weight = deltas[0]
        ledger.streams[cpu] = (leader, values)
        ledger.weight += weight
        # Without a callchain, the instruction pointer is a chain of one.
        chain = (plan.has_callchains and data[offset + 8 :]) or data[16:24]
        process.batch.samples.append(Sample(time_ns, ledger.thread, process.maps.stack(chain), weight, deltas))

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
            process.sources = {name: status for name, status in parent.sources.items() if name == "mappings"}
        self._register(process, time_ns)
        return process

    def _on_comm(self, time_ns: int, process: CapturedProcess, tid: int, record: Comm) -> None:
        name = to_text(record.comm)
        if record.is_exec and time_ns - process.exec_ns > _SAME_EXEC_NS:
            process.exec_ns = time_ns
            process.maps = AddressSpace(self._files, process.pid)
            process.sources.pop("mappings", None)
            process.batch.notes.append(Note(time_ns, "exec", {"comm": name}))
            self._hand_over_pid(process, time_ns)
        if ledger := process.threads.get(tid):
            ledger.thread.name = name
        if tid == process.pid:
            process.comm = name
            process.needs_describing = process.needs_judging = True

    def _hand_over_pid(self, process: CapturedProcess, time_ns: int) -> None:
        """A thread other than the main one that calls exec takes over the pid, and keeps its events."""
        survivors = [tid for tid, ledger in process.threads.items() if ledger.exit_ns is None]
        if len(survivors) == 1 and survivors[0] != process.pid:
            if process.pid in process.threads:
                process.retire(process.pid, time_ns, self._descriptors)
            ledger = process.threads[process.pid] = process.threads.pop(survivors[0])
            ledger.thread = Thread(process.pid, ledger.thread.name)
