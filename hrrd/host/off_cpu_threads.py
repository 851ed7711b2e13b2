"""What procfs tells of a thread that is off the CPU: where it stands, and since when."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import NamedTuple

from hrrd.host.files import PROC_ROOT, read_bytes, read_text
from hrrd.records import RunState

_STATES = {"R": RunState.RUNNING, "D": RunState.UNINTERRUPTIBLE, "T": RunState.STOPPED, "t": RunState.STOPPED}
_STATES |= {"S": RunState.SLEEPING, "I": RunState.SLEEPING, "Z": RunState.EXITED, "X": RunState.EXITED}
_EXEC_START = re.compile(r"^se\.exec_start +: +(\d+)\.(\d{6})$", re.MULTILINE)
_KERNEL_FUNCTION = re.compile(r"^\[<\w+>\] ([A-Za-z_][\w.]*)\+", re.MULTILINE)
_STATE_FIELD, _PROCESSOR_FIELD = 0, 36
_KEEP_OFFSET_NS = 10 * 10**9


class UserPosition(NamedTuple):
    """Where a thread left its own code. `runs` differs between two readings if the thread has run between them."""

    stack_pointer: int
    program_counter: int
    runs: str | None


class TaskFiles:
    """Reads the files of one thread."""

    def __init__(self, pid: int, tid: int) -> None:
        self.path = f"{PROC_ROOT}/{pid}/task/{tid}"

    def state_and_cpu(self) -> tuple[RunState, int]:
        """With the CPU on which it ran last."""
        fields = (read_text(f"{self.path}/stat") or "").rpartition(") ")[2].split()
        if len(fields) <= _PROCESSOR_FIELD:
            return RunState.EXITED, 0
        return _STATES.get(fields[_STATE_FIELD], RunState.UNKNOWN), int(fields[_PROCESSOR_FIELD])

    def position(self) -> UserPosition | None:
        """None while it runs or wants to. It takes the right to read its memory, and raises OSError."""
        runs, fields = read_text(f"{self.path}/schedstat"), read_bytes(f"{self.path}/syscall").split()
        return UserPosition(int(fields[-2], 16), int(fields[-1], 16), runs) if len(fields) >= 3 else None

    def kernel_functions(self) -> list[str]:
        """Innermost first. Without CAP_SYS_ADMIN the kernel tells only the one that sleeps, if that."""
        if names := _KERNEL_FUNCTION.findall(read_text(f"{self.path}/stack") or ""):
            return names
        name = read_text(f"{self.path}/wchan")
        return [name] if name and name != "0" else []


class SchedulerClocks:
    """Estimates when a sleeping thread last ran, from `se.exec_start` in its file `sched`.

    That time is on a clock of its CPU, which stands still during interrupts and stolen time (kernel/sched/core.c,
    update_rq_clock_task). So the calling thread visits that CPU to compare clocks, and the result is too late by
    whatever the CPU has lost that way since.
    """

    def __init__(self) -> None:
        self._offsets: dict[int, tuple[int, int | None]] = {}

    def last_ran_ns(self, files: TaskFiles, cpu: int, *, may_visit: bool) -> int | None:
        """On CLOCK_MONOTONIC. None if the kernel lacks the file, or we may not run on that CPU."""
        now_ns = time.monotonic_ns()
        if (exec_start_ns := _exec_start_ns(files.path)) is None:
            return None
        measured_ns, offset_ns = self._offsets.get(cpu, (-_KEEP_OFFSET_NS, None))
        if may_visit and now_ns - measured_ns >= _KEEP_OFFSET_NS:
            _, offset_ns = self._offsets[cpu] = now_ns, _clock_offset_ns(cpu)
        return None if offset_ns is None else max(1, min(now_ns, exec_start_ns + offset_ns))


def _exec_start_ns(task_path: str) -> int | None:
    found = _EXEC_START.search(read_text(f"{task_path}/sched") or "")
    return int(found[1] + found[2]) or None if found else None


def _clock_offset_ns(cpu: int) -> int | None:
    allowed = os.sched_getaffinity(0)
    if cpu in allowed:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, {cpu})
            try:
                time.thread_time_ns()  # this brings our own exec_start up to date
                own_ns = _exec_start_ns(f"{PROC_ROOT}/thread-self")
                return own_ns and time.monotonic_ns() - own_ns
            finally:
                os.sched_setaffinity(0, allowed)
    return None
