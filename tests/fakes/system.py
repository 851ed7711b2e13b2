"""A clock that is moved by hand, and a procfs of made-up processes."""

import itertools
import os
from dataclasses import dataclass, field

from hrrd.host.blocking_reads import BlockedError
from hrrd.host.procfs import TICK_NS, Credentials, Mapping, Procfs, Stat, ThreadUsage
from hrrd.host.system import Clock, System

SECOND = 10**9
FIRST_PID = 100_000_001  # no real process has such a pid, so a system call that gets one finds nothing


class FakeClock(Clock):
    def __init__(self):
        self.ns, self.cpu_ns = 1000 * SECOND, 0

    def now_ns(self):
        return self.ns

    def thread_cpu_ns(self):
        return self.cpu_ns


@dataclass(eq=False)
class FakeThread:
    """`load` is the share of a CPU that it uses as time passes, and `switch_rate` its context switches a second."""

    start_ns: int
    load: float = 0.0
    cpu_ns: int = 0
    switch_rate: float = 0
    switches: int = 0


@dataclass(eq=False)
class FakeProcess:
    pid: int
    comm: str
    start_ns: int
    parent: "FakeProcess | None" = None
    uid: int = 1000
    cgroup: str = "/"
    command_line: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    threads: dict[int, FakeThread] = field(default_factory=dict)
    mappings: list[Mapping] = field(default_factory=list)
    ended_threads_ns: int = 0
    reaped_ns: int = 0
    resident_bytes: int = 1 << 20
    blocks_reads: bool = False
    """Whether it holds its mmap lock."""

    @property
    def main(self):
        return self.threads[self.pid]

    @property
    def cpu_ns(self):
        return self.ended_threads_ns + sum(thread.cpu_ns for thread in self.threads.values())


class FakeProcfs(Procfs):
    """What is not overridden here reads files under `root`, and so finds nothing."""

    def __init__(self, root, clock):
        super().__init__(root)
        self.processes, self._clock = {}, clock
        self._pids, self._last_pid = itertools.count(FIRST_PID), 0
        self.ourselves = self.spawn("hrrd", pid=os.getpid())

    def spawn(self, comm, parent=None, *, pid=None, load=0.0, threads=1, **fields):
        inherited = {"uid": parent.uid, "cgroup": parent.cgroup, "environment": parent.environment} if parent else {}
        process = FakeProcess(pid or self._new_pid(), comm, self._clock.ns, parent, **inherited | fields)
        process.threads[process.pid] = FakeThread(self._clock.ns, load)
        for _ in range(threads - 1):
            self.spawn_thread(process)
        self.processes[process.pid] = process
        return process

    def spawn_thread(self, process, load=0.0):
        process.threads[tid := self._new_pid()] = FakeThread(self._clock.ns, load)
        return tid

    def end_thread(self, process, tid):
        process.ended_threads_ns += process.threads.pop(tid).cpu_ns

    def kill(self, process):
        """It is reaped at once."""
        del self.processes[process.pid]
        if process.parent:
            process.parent.reaped_ns += process.cpu_ns + process.reaped_ns

    def pass_time(self, ns):
        self._clock.ns += ns
        for process in self.processes.values():
            for thread in process.threads.values():
                thread.cpu_ns += int(thread.load * ns)
                thread.switches += int(thread.switch_rate * ns / SECOND)

    def _new_pid(self):
        self._last_pid = next(self._pids)
        return self._last_pid

    def last_pid(self):
        return self._last_pid

    def ticks_at(self, monotonic_ns):
        return monotonic_ns // TICK_NS

    def pids(self):
        return list(self.processes)

    def process_count(self):
        return len(self.processes)

    def cpu_ns(self, pid):
        return self.processes[pid].cpu_ns if pid in self.processes else None

    def cpu_ns_of_each(self, pids):
        return list(map(self.cpu_ns, pids))

    def tids(self, pid):
        return list(self.processes[pid].threads) if pid in self.processes else []

    def stat(self, pid, tid=None):
        if (process := self.processes.get(pid)) is None or (tid and tid not in process.threads):
            return None
        start_ticks = self.ticks_at(process.threads[tid].start_ns if tid else process.start_ns)
        parent_pid, count = process.parent.pid if process.parent else 1, len(process.threads)
        return Stat(tid or pid, process.comm, "S", parent_pid, False, 0, count, start_ticks, False, process.reaped_ns)

    def thread_usage(self, pid, tid):
        thread = self.processes[pid].threads.get(tid) if pid in self.processes else None
        return ThreadUsage(thread.cpu_ns, 0, thread.switches) if thread else None

    def effective_ids(self, pid):
        return (self.processes[pid].uid,) * 2 if pid in self.processes else None

    def credentials(self, pid):
        uid = self.processes[pid].uid if pid in self.processes else None
        return None if uid is None else Credentials(uid, may_change=uid == 0)

    def cgroups(self, pid):
        return {"": self.processes[pid].cgroup} if pid in self.processes else {}

    def command_line(self, pid):
        process = self.processes.get(pid)
        return process.command_line.encode() if process and not process.blocks_reads else None

    def read_memory_file(self, pid, name):
        if name != "environ" or pid not in self.processes:
            return b""
        if self.processes[pid].blocks_reads:
            raise BlockedError
        variables = {"PATH": "/bin", **self.processes[pid].environment}
        return "".join(f"{key}={value}\0" for key, value in variables.items()).encode()

    def resident_bytes(self, pid, tid):
        return self.processes[pid].resident_bytes if pid in self.processes else None

    def executable_mappings(self, pid):
        if pid in self.processes and self.processes[pid].blocks_reads:
            raise BlockedError
        return self.processes[pid].mappings if pid in self.processes else []


class FakeSystem(System):
    """Its cgroups and its CPUs are folders, which the real code reads."""

    def __init__(self, root, cpus=2):
        self._cgroup_root = root / "cgroup"
        for folder in ("proc/self", "cgroup", "sys/devices/system/cpu"):
            (root / folder).mkdir(parents=True)
        (root / "proc/self/mountinfo").write_text(f"1 1 0:1 / {self._cgroup_root} rw - cgroup2 cgroup2 rw\n")
        clock = FakeClock()
        super().__init__(clock, FakeProcfs(root / "proc", clock), root / "sys")
        self.set_cpus(cpus)

    def set_cpus(self, count):
        (self.sys_root / "devices/system/cpu/online").write_text(f"0-{count - 1}\n")

    def make_cgroup(self, path, files=None):
        (folder := self._cgroup_root / path.lstrip("/")).mkdir(parents=True, exist_ok=True)
        for name, text in {"cgroup.procs": "", **(files or {})}.items():
            (folder / name).write_text(str(text))
        return path
