"""Processes and threads, as procfs shows them. A task may vanish at any moment: that gives None."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, TypeVar

from hrrd.host.blocking_reads import BlockedError, BlockingReads
from hrrd.host.files import PROC_ROOT, read_bytes, read_text, to_text

T = TypeVar("T")

TICK_NS = 1_000_000_000 // os.sysconf("SC_CLK_TCK")
DELETED = b" (deleted)"
"""What procfs adds to the path of a file that has no name any more."""
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PF_EXITING, _PF_KTHREAD = 0x4, 0x00200000
_CAP_SETUID = 7
_MAX_THREADS_TRIED = 8
_LINKS_WITH_ONE_THREAD = 3  # of /proc/PID/task


class Stat(NamedTuple):
    """The fields of `/proc/PID/stat` that hrrd uses."""

    pid: int
    comm: str
    state: str
    parent_pid: int
    is_kernel_thread: bool
    faults: int
    thread_count: int
    start_ticks: int
    is_exiting: bool = False
    reaped_cpu_ns: int = 0
    reaped_faults: int = 0
    cpu: int = 0
    """The one on which it ran last."""

    @property
    def has_ended(self) -> bool:
        """A main thread that exits first shows as a zombie while the other threads run on."""
        return self.state in "ZX" and self.thread_count <= 1


class Mapping(NamedTuple):
    """One line of `/proc/PID/maps`."""

    start: int
    end: int
    file_offset: int
    device: int
    inode: int
    path: bytes
    is_shared: bool = False


class ThreadUsage(NamedTuple):
    """What a thread has used since it was born. `cpu_ns` is None on kernels without scheduler statistics."""

    cpu_ns: int | None
    faults: int
    context_switches: int


def parse_stat(raw: bytes) -> Stat:
    # The name may hold anything, spaces and ")" included, so the fields start after the last ")".
    opening, closing = raw.index(b"("), raw.rindex(b")")
    fields = raw[closing + 2 :].split(b" ", 37)
    return Stat(
        pid=int(raw[:opening]),
        comm=to_text(raw[opening + 1 : closing]),
        state=fields[0].decode(),
        parent_pid=int(fields[1]),
        is_kernel_thread=bool(int(fields[6]) & _PF_KTHREAD),
        faults=int(fields[7]) + int(fields[9]),
        thread_count=int(fields[17]),
        start_ticks=int(fields[19]),
        is_exiting=bool(int(fields[6]) & _PF_EXITING),
        reaped_cpu_ns=(int(fields[13]) + int(fields[14])) * TICK_NS,
        reaped_faults=int(fields[8]) + int(fields[10]),
        cpu=int(fields[36]),
    )


def parse_status(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.split("\n"))
    return {key: value.strip() for key, _, value in pairs}


def parse_mappings(raw: bytes, permission: bytes) -> list[Mapping]:
    """The mappings that have a permission, such as `x`."""
    mappings = []
    for line in raw.split(b"\n"):
        fields = line.split(None, 5)
        if len(fields) < 5 or permission not in fields[1]:
            continue
        start, end = fields[0].split(b"-")
        major, minor = fields[3].split(b":")
        device = os.makedev(int(major, 16), int(minor, 16))
        path = fields[5].replace(b"\\012", b"\n") if len(fields) > 5 else b""
        numbers = int(start, 16), int(end, 16), int(fields[2], 16), device, int(fields[4])
        mappings.append(Mapping(*numbers, path, is_shared=fields[1].endswith(b"s")))
    return mappings


def process_cpu_ns(pid: int) -> int | None:
    """A whole process's CPU time, for one system call and no privilege: the cheapest sign of activity."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) would give
    except OSError:
        return None


class Credentials(NamedTuple):
    """A process's one user, or None if its uids differ, and whether it can become another without an exec."""

    uid: int | None
    may_change: bool


class Procfs:
    """Reads what the kernel tells of processes: their files under `root`, and their clocks.

    A process can block the reading of some. With `reads`, those are given up, which raises BlockedError unless a
    method says otherwise.
    """

    cpu_ns = staticmethod(process_cpu_ns)

    def __init__(self, root: Path = PROC_ROOT, reads: BlockingReads | None = None) -> None:
        self.root, self._reads = root, reads

    @property
    def blocked_reads(self) -> int:
        """How many were given up, and have not returned since."""
        return self._reads.blocked_count if self._reads else 0

    def call_with_deadline(self, pid: int, needs: str, read: Callable[[], T]) -> T:
        """Make a call that a process can block. `needs` names the lock or the filesystem on which it depends."""
        if self._reads is None or pid == os.getpid():
            return read()
        return self._reads.call((pid, needs), read, lambda: (self.effective_ids(pid), needs))

    def cpu_ns_of_each(self, pids: Collection[int]) -> list[int | None]:
        clock = time.clock_gettime_ns
        try:
            return [clock(~pid << 3 | 2) for pid in pids]
        except OSError:
            return [process_cpu_ns(pid) for pid in pids]

    def ticks_at(self, monotonic_ns: int) -> int:
        """A recent moment on the clock of start times, which unlike CLOCK_MONOTONIC runs during suspend."""
        suspended_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - time.monotonic_ns()
        return (monotonic_ns + suspended_ns) // TICK_NS

    def last_pid(self) -> int:
        """The pid that was handed out last, or 0 if that is unknown."""
        text = (read_text(self.root / "loadavg") or "").rpartition(" ")[2]
        return int(text) if text.isdecimal() else 0

    def boot_id(self) -> str:
        return read_text(self.root / "sys/kernel/random/boot_id") or ""

    def pids(self) -> list[int]:
        return [int(name) for name in os.listdir(self.root) if name.isdigit()]

    def process_count(self) -> int:
        """A number that changes with that of the host's processes (fs/proc/root.c, proc_root_getattr)."""
        return os.stat(self.root).st_nlink

    def tids(self, pid: int) -> list[int]:
        try:
            return [int(name) for name in os.listdir(f"{self.root}/{pid}/task")]
        except OSError:
            return []

    def stat(self, pid: int, tid: int | None = None) -> Stat | None:
        """Also None while a process is stuck in an exec; `cpu_ns` then tells that it is still there.

        On some kernels the file takes exec_update_lock (fs/proc/array.c, do_task_stat). An exec holds that once the
        other threads have gone, while it waits for the old mmap lock (fs/exec.c, exec_mmap).
        """
        path = f"{self.root}/{pid}/stat" if tid is None else f"{self.root}/{pid}/task/{tid}/stat"
        try:
            if self._reads and tid in (None, pid) and self._has_one_thread(pid):
                return parse_stat(self.call_with_deadline(pid, "exec lock", lambda: read_bytes(path)))
            return parse_stat(read_bytes(path))
        except (OSError, ValueError, IndexError):
            return None

    def stat_of_each(self, pids: Collection[int]) -> list[Stat | None]:
        """Handing a read to another thread costs four times what the read does, so all go together if they can."""
        if self._reads and not self.blocked_reads:
            with contextlib.suppress(BlockedError):
                return self._reads.call(None, lambda: [*map(Procfs(self.root).stat, pids)])
        return [*map(self.stat, pids)]

    def _has_one_thread(self, pid: int) -> bool:
        return os.stat(f"{self.root}/{pid}/task").st_nlink <= _LINKS_WITH_ONE_THREAD

    def living_tids(self, pid: int) -> list[int]:
        """The threads that have not begun to exit."""
        return [tid for tid in self.tids(pid) if (stat := self.stat(pid, tid)) and not stat.is_exiting]

    def status(self, pid: int) -> dict[str, str]:
        return parse_status(read_text(f"{self.root}/{pid}/status") or "")

    def effective_ids(self, pid: int) -> tuple[int, int] | None:
        """The effective uid and gid."""
        status = self.status(pid)
        if "Uid" not in status:
            return None
        return int(status["Uid"].split()[1]), int(status["Gid"].split()[1])

    def credentials(self, pid: int) -> Credentials | None:
        status = self.status(pid)
        if "Uid" not in status:
            return None
        uid, *others = set(map(int, status["Uid"].split()))
        may_set_uid = bool(int(status.get("CapPrm", "0"), 16) >> _CAP_SETUID & 1)
        return Credentials(None if others else uid, may_set_uid or bool(others))

    def inner_pid(self, pid: int) -> int:
        """The pid as the process itself sees it."""
        return int(self.status(pid).get("NSpid", str(pid)).split()[-1])

    def cgroups(self, pid: int) -> dict[str, str]:
        """The process's path in each hierarchy, by controller; that of version 2 has the empty name."""
        lines = (line.split(":", 2) for line in (read_text(f"{self.root}/{pid}/cgroup") or "").split("\n"))
        return {name: line[2] for line in lines if len(line) == 3 for name in line[1].split(",")}

    def code_bytes(self, pid: int) -> int:
        """The size of its executable mappings, which tells of a change without the cost of listing them."""
        status = self.status(pid)
        return sum(int(status.get(key, "0").split()[0]) for key in ("VmExe", "VmLib")) << 10

    @functools.cached_property
    def lists_children(self) -> bool:
        """Whether the kernel has CONFIG_PROC_CHILDREN."""
        return (self.root / "thread-self/children").exists()

    def children(self, pid: int) -> list[int]:
        lists = (read_text(f"{self.root}/{pid}/task/{tid}/children") or "" for tid in self.tids(pid))
        return [int(word) for text in lists for word in text.split()]

    def resident_bytes(self, pid: int, tid: int) -> int | None:
        """By way of a living thread, as one that has exited shows no memory."""
        return self._statm_bytes(pid, tid, 1)

    def shared_resident_bytes(self, pid: int) -> int | None:
        """The part that is mapped files and shared memory."""
        return self._statm_bytes(pid, pid, 2)

    def _statm_bytes(self, pid: int, tid: int, field: int) -> int | None:
        try:
            return int(read_bytes(f"{self.root}/{pid}/task/{tid}/statm").split()[field]) * _PAGE_BYTES or None
        except (OSError, IndexError):
            return None

    def available_memory_bytes(self) -> int | None:
        """The whole host's."""
        kib = parse_status(read_text(self.root / "meminfo") or "").get("MemAvailable", "").removesuffix(" kB")
        return int(kib) << 10 if kib.isdecimal() else None

    def run_queue_delay_ns(self, pid: int, tid: int) -> int | None:
        """How long a thread has waited for a CPU since it was born. None on kernels without scheduler statistics."""
        fields = (read_text(f"{self.root}/{pid}/task/{tid}/schedstat") or "").split()
        return int(fields[1]) if len(fields) == 3 and fields[2] != "0" else None

    def allowed_cpus(self, pid: int) -> int | None:
        """How many CPUs its main thread may run on."""
        try:
            return len(os.sched_getaffinity(pid))
        except OSError:
            return None

    def command_line(self, pid: int) -> bytes | None:
        """None if it is gone, or blocks the read."""
        try:
            return self.read_memory_file(pid, "cmdline") or None
        except OSError:
            return None

    def environment(self, pid: int) -> dict[bytes, bytes]:
        """The environment that the process was started with; empty if it cannot be read."""
        try:
            entries = self.read_memory_file(pid, "environ").split(b"\0")
        except OSError:
            return {}
        return {key: value for key, equals, value in (e.partition(b"=") for e in entries) if key and equals}

    def link(self, pid: int, name: str) -> str:
        """Where a link such as `exe` leads; empty if that cannot be read."""
        try:
            return os.readlink(f"{self.root}/{pid}/{name}")
        except OSError:
            return ""

    def executable_mappings(self, pid: int) -> list[Mapping]:
        """Raises PermissionError where the kernel hides them, because that deserves an explanation."""
        return parse_mappings(self.read_memory_file(pid, "maps"), b"x")

    def read_memory_file(self, pid: int, name: str) -> bytes:
        """A file about a process's memory. Reading one takes its mmap lock, and may fault a page in."""
        return self.call_with_deadline(pid, "mmap lock", lambda: self._read_through_any_thread(pid, name))

    def _read_through_any_thread(self, pid: int, name: str) -> bytes:
        """Once the main thread has exited, only the others show the memory."""
        with contextlib.suppress(OSError):
            if raw := read_bytes(f"{self.root}/{pid}/{name}"):
                return raw
        tids = self.tids(pid)
        for tid in (tids[1:] or tids)[:_MAX_THREADS_TRIED]:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if raw := read_bytes(f"{self.root}/{pid}/task/{tid}/{name}"):
                    return raw
        return b""

    def thread_usage(self, pid: int, tid: int) -> ThreadUsage | None:
        task = f"{self.root}/{pid}/task/{tid}"
        stat = self.stat(pid, tid)
        status = parse_status(read_text(f"{task}/status") or "")
        if stat is None or "voluntary_ctxt_switches" not in status:
            return None
        schedstat = read_text(f"{task}/schedstat")
        return ThreadUsage(
            cpu_ns=int(schedstat.split()[0]) if schedstat else None,
            faults=stat.faults,
            context_switches=int(status["voluntary_ctxt_switches"]) + int(status["nonvoluntary_ctxt_switches"]),
        )
