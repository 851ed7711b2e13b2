"""Stand-ins for perf events and rings, and the bytes of the records that the kernel would write to them."""

import itertools
import os
import struct
from dataclasses import dataclass

from hrrd.capture.events.counters import Counter
from hrrd.capture.events.plan import KernelSupport, Plan
from hrrd.capture.rings.ring_set import Drained
from hrrd.capture.strategies.table import KINDS
from hrrd.perf import Count, GroupCount, RecordType, parse_event
from hrrd.perf.abi import Misc, OpenFlag
from hrrd.records import CounterInfo
from hrrd.stacks.protocol import USER

_COUNTERS = [
    Counter(CounterInfo(name, is_time=name == "task-clock"), (parse_event(name),))
    for name in ("task-clock", "page-faults", "context-switches")
]


def fake_plan(options, may_lower_rate=False, **support):
    """What `make_plan` gives on a kernel that has everything, except what `support` takes away."""
    layout = KINDS["group-read" if options.strategy == "auto" else options.strategy].layout
    counters = _COUNTERS if layout.uses_perf else [Counter(counter.info, ()) for counter in _COUNTERS]
    return Plan(options, layout, counters, options.period or 10**9 // options.frequency_hz, KernelSupport(**support))


class FakeKernel:
    """Opens events that count what the made-up procfs says. It writes no record by itself."""

    def __init__(self, procfs):
        self.events, self.refusal, self.lost = [], None, 0
        self._procfs, self._ids = procfs, itertools.count(1)
        self.silent, self._writer = os.pipe()
        self.hung_up, closed = os.pipe()
        os.close(closed)

    def close(self):
        for fd in (self.silent, self._writer, self.hung_up):
            os.close(fd)

    def open_event(self, attr, target, cpu=-1, *, leader=None, flags=0, name=""):
        if self.refusal:
            raise self.refusal
        owner = None if flags & OpenFlag.PID_CGROUP else self._process_of(target)
        self.events.append(event := FakeEvent(self, next(self._ids), attr, owner, cpu, leader))
        return event

    def open_thread_group(self, specs, tid, **_):
        return FakeThreadGroup(self._process_of(tid).threads[tid])

    def _process_of(self, tid):
        return next(process for process in self._procfs.processes.values() if tid in process.threads)

    def family_of(self, root):
        """The living ones that have inherited its events."""

        def descends(process):
            return process is root or (process is not None and descends(process.parent))

        return list(filter(descends, self._procfs.processes.values()))

    def reaching(self, process, cpu=0):
        """The open events that a process's records on a CPU would come from."""
        on_cpu = [event for event in self.events if event.cpu == cpu]
        ancestors = []
        while process:
            ancestors, process = [*ancestors, process], process.parent
        return [event for event in on_cpu if event.owner is None or event.owner in ancestors]


@dataclass(eq=False)
class FakeEvent:
    kernel: FakeKernel
    id: int
    attr: object
    owner: object
    cpu: int
    leader: object
    is_enabled: bool = False

    def enable(self):
        self.is_enabled = True

    def disable(self):
        self.is_enabled = False

    def fileno(self):
        return self.kernel.silent if self.kernel.family_of(self.owner) else self.kernel.hung_up

    def read(self):
        lost = self.kernel.lost if self is self.kernel.events[0] else 0
        counted_ns = self.owner.cpu_ns + self.owner.reaped_ns if self.owner and self.cpu == 0 else 0
        return GroupCount((Count(counted_ns, lost=lost), Count(0), Count(0)))

    def close(self):
        self.kernel.events.remove(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class FakeThreadGroup:
    def __init__(self, thread):
        self._thread, self._start_ns, self._first_switch = thread, thread.cpu_ns, thread.switches

    def read(self):
        cpu_ns, switches = self._thread.cpu_ns - self._start_ns, self._thread.switches - self._first_switch
        return GroupCount((Count(cpu_ns), Count(0), Count(switches)))

    def close(self):
        pass


class ReplayRings:
    """Takes the place of a RingSet. A drain hands out the records that a test has put into `records`."""

    shortage, locked_bytes, smallest_bytes = None, 0, 1 << 20

    def __init__(self, clock):
        self.by_cpu, self.for_waits, self.for_exits = {}, {}, {}
        self.records, self.flags, self._clock = [], {}, clock

    def __len__(self):
        return len(self.by_cpu)

    def open(self, cpus, *, for_waits=False):
        self.by_cpu |= dict.fromkeys(cpus, self)
        self.for_waits |= dict.fromkeys(cpus if for_waits else (), self)

    def drain(self, dispatch, dispatch_run):
        records, flags, self.records, self.flags = self.records, self.flags, [], {}
        dispatch(records)
        return Drained(self._clock.now_ns(), **flags)

    def _nothing(self, *_):
        return False

    connect = open_for_exits = replace_stalled = renew = wait_for_unannounced = close = _nothing


class Records:
    """Makes one process's records, at the present time and on CPU 0, as the events that it has now would write them."""

    def __init__(self, kernel, clock, process):
        self._clock, self._process, events = clock, process, kernel.reaching(process)
        self._leader = next(event for event in events if event.attr.task)
        self._group = [self._leader, *(event for event in events if event.leader is self._leader)]
        self._switches = next((event for event in events if event.attr.context_switch), None)

    def fork(self, tid=None):
        """Its birth or, with a tid, that of one of its threads."""
        parent = self._process if tid else self._process.parent
        return self._task(RecordType.FORK, tid, parent.pid)

    def exit(self, tid=None):
        return self._task(RecordType.EXIT, tid, self._process.pid)

    def exec(self, comm):
        return self.comm(comm, Misc.COMM_EXEC)

    def comm(self, comm, misc=0):
        return self._record(RecordType.COMM, self._ids() + _padded(comm), misc=misc)

    def mmap(self, path, address, inode=77):
        fields = struct.pack("QQQIIQQII", address, 0x1000, 0, 8, 1, inode, 0, 5, 2)
        return self._record(RecordType.MMAP2, self._ids() + fields + _padded(path))

    def exit_counts(self, cpu_ns, tid=None):
        return self._record(RecordType.READ, self._ids(tid) + self._values(cpu_ns), tid)

    def lost(self, count):
        return self._record(RecordType.LOST, struct.pack("QQ", self._leader.id, count))

    def switch(self, *, out):
        return self._record(RecordType.SWITCH, b"", misc=Misc.SWITCH_OUT if out else 0, event=self._switches)

    def sample(self, address, cpu_ns=0, tid=None):
        """`cpu_ns` is the thread's total so far."""
        head = struct.pack("QQ", self._leader.id, address) + self._ids(tid) + struct.pack("Q", self._clock.ns)
        values = self._values(cpu_ns) if self._leader.attr.sample_type & 0x10 else b""  # PERF_SAMPLE_READ
        return self._framed(RecordType.SAMPLE, 0, head + values + struct.pack("Q8sQ", 2, USER, address))

    def _values(self, cpu_ns):
        members = (struct.pack("QQQ", cpu_ns if event is self._leader else 0, event.id, 0) for event in self._group)
        return struct.pack("QQQ", len(self._group), cpu_ns, cpu_ns) + b"".join(members)

    def _ids(self, tid=None):
        return struct.pack("II", self._process.pid, tid or self._process.pid)

    def _task(self, kind, tid, parent_pid):
        pid = self._process.pid
        return self._record(kind, struct.pack("IIIIQ", pid, parent_pid, tid or pid, parent_pid, self._clock.ns), tid)

    def _record(self, kind, body, tid=None, misc=0, event=None):
        trailer = self._ids(tid) + struct.pack("QQ", self._clock.ns, (event or self._leader).id)
        return self._framed(kind, misc, body + trailer)

    def _framed(self, kind, misc, body):
        return self._clock.ns, 0, int(kind), struct.pack("IHH", kind, misc, 8 + len(body)) + body


def _padded(text):
    return text.encode().ljust(len(text) // 8 * 8 + 8, b"\0")
