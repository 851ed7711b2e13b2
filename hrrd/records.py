"""The typed records that the parts of hrrd exchange. Every time is CLOCK_MONOTONIC in nanoseconds."""

from __future__ import annotations

import re
import signal
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple


class ProcessId(NamedTuple):
    """What tells a process from every other; a pid alone does not."""

    boot_id: str
    pid: int
    start_ticks: int


CPU_TIME = "task-clock"
FIRST_CGROUP_PID = 1 << 22
"""A pid from this one up stands for a cgroup. The kernel's PID_MAX_LIMIT keeps real ones below it."""
ROLLUP_TID = 0
"""The tid of all the short-lived children of one name, added up."""
UNKNOWN_TID = -1
"""The tid of threads that cannot be told apart."""

_PYTHON_INTERPRETER = re.compile(r"(^|/)((lib)?python[23](\.[0-9]+)?[a-z]*(\.so[.0-9]*)?|python)( \(deleted\))?$")
_PYTHON_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[0-9.t]*/|/python3[0-9]+\.zip/")
_GENERATED_PYTHON = re.compile(r"^<(?!stdin>)|/c[a-z2-7]{51}\.py$")  # torch.compile names its files by a hash
_NOT_OWN_PROGRAM = re.compile(r"^\[|\.so(\.|$)|^(/usr)?/(s?bin|lib\w*)/")

GPU_PROCESS_BUSY, GPU_PROCESS_MEMORY = "gpu_process_busy", "gpu_process_memory"
"""The series of a process's own use of a GPU. All other GPU series describe a whole device."""

SHORT_THREADS = "short threads"
"""The source that is absent where a thread has ended with counts unknown."""
PYTHON_FRAMES = "python frames"
"""The source that is absent where an interpreter's memory cannot be read."""
SLEEPING_THREADS = "sleeping threads"
"""The source that is absent where the stacks of threads that do not run cannot be read."""
CRASH_STACKS = "crash stacks"
"""The source that is absent where a process crashed, and its stack at that moment could not be had."""

CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


class SourceStatus(NamedTuple):
    """Whether a source of data works and, if not, why."""

    source: str
    state: Literal["working", "absent", "failed"]
    reason: str = ""


@dataclass(frozen=True)
class CounterInfo:
    """One counter of a capture."""

    name: str
    is_time: bool = False
    user_only: bool = False
    multiplexable: bool = False


@dataclass(frozen=True)
class CaptureInfo:
    """How a process was measured. The first counter triggers the samples."""

    strategy: str
    counters: tuple[CounterInfo, ...]
    stacks: str
    frequency_hz: int | None = None
    period: int | None = None
    absent_counters: dict[str, str] = field(default_factory=dict)


class Ownership(NamedTuple):
    """Says which of a process's rows its user may be given: those from `since_ns` on.

    `uid` is None unless the real, effective and saved uids agree. `has_foreign_children` says that its roll-ups may
    hold another user's processes.
    """

    uid: int | None
    since_ns: int
    has_foreign_children: bool = False


@dataclass(frozen=True)
class ProcessInfo:
    """Whose archive this is.

    Processes with one `workload` share one fair share of the disk budget. `hrr_path` is the folder of
    the HRR capture that the writer joined, and `command_line` the name of a blob. `sources` are those
    that do not work. `host` is the machine's name, which the first archives lack. `script` is what a Python
    interpreter was told to run.
    """

    id: ProcessId
    parent_pid: int
    comm: str
    uid: int | None
    workload: str
    labels: dict[str, str]
    hrr_path: str | None = None
    command_line: str | None = None
    sources: tuple[SourceStatus, ...] = ()
    host: str | None = None
    script: str | None = None
    ownership: Ownership | None = None


RUN_LABEL = "run"
JOB_LABEL = "job"
"""Equal on every host for the processes of one launch, and as far as possible different for other launches."""
RANK_LABEL, LOCAL_RANK_LABEL, WORLD_SIZE_LABEL = "rank", "local_rank", "world_size"
RANK_GUESS_LABEL = "rank_guess"
"""Present where the rank is a guess. Its value says in a few words what that was made from."""
SLURM_JOB_LABEL, SLURM_SLUID_LABEL = "slurm_job", "slurm_sluid"
"""Slurm's number for a job, and the id after which Slurm 26.05 names the job's cgroup."""
JOB_LABELS = (RUN_LABEL, JOB_LABEL, SLURM_JOB_LABEL, SLURM_SLUID_LABEL, "pod_uid")


def job_key(process: ProcessInfo) -> Hashable:
    """What the ranks of one job have in common where their launcher was not captured."""
    for label in JOB_LABELS:
        if label in process.labels:
            return label, process.labels[label]
    return process.parent_pid if RANK_LABEL in process.labels else process.id


@dataclass(eq=False, slots=True)
class Module:
    """A file, or a pseudo-file such as `[vdso]`, that holds code. `problem` says why it has no names.

    `late_names` rises when frames of generated code that were found to have no name have been given one after all.
    """

    path: str
    build_id: str | None = None
    problem: str | None = None
    late_names: int = 0


KERNEL_MODULE = "[kernel]"
GENERATED_MODULE = "[anonymous]"
"""The module of code that no file backs."""


def is_python_interpreter(path: str) -> bool:
    """Whether a module is CPython's program or its shared library, going by its name."""
    return _PYTHON_INTERPRETER.search(path) is not None


PYTHON_MODULE = "[python]"
"""The module of Python frames. Such a frame's offset is its line, or 0 if that is not known."""
PYTHON_PREFIX = "py::"
PYTHON_GAP = "[unknown Python frames]"
"""The function that stands for one or more Python frames that could not be told."""


def python_function_name(qualified_name: str, filename: str) -> str:
    """The name under which a Python function is stored, which is the one that CPython gives its trampolines."""
    return f"{PYTHON_PREFIX}{qualified_name}:{filename}"


def is_own_code(path: str) -> bool:
    """Whether a Python file is neither installed, nor of the standard library, nor made up at run time."""
    return path != PYTHON_MODULE and not (_PYTHON_LIBRARY.search(path) or _GENERATED_PYTHON.search(path))


def is_own_program(path: str) -> bool:
    """Whether a module is a program, not a library or an interpreter, and none that came with the system."""
    return not (_NOT_OWN_PROGRAM.search(path) or is_python_interpreter(path))


def with_script(comm: str, script: str | None) -> str:
    """A process's name for a listing, in which `python` alone would tell little."""
    return f"{comm} {script}" if script else comm


class Function(NamedTuple):
    """A function at a file offset of its module. `name` is mangled, and None where no symbol covers it."""

    offset: int
    name: str | None


@dataclass(eq=False, slots=True)
class Frame:
    """A place in a module. `function` stays None until the names worker has answered."""

    module: Module
    offset: int
    function: Function | None = None


class StackEnd(IntEnum):
    """How the walk up a stack ended."""

    NOT_UNWOUND = 0  # frame pointers, or no stack at all
    COMPLETE = 1
    GUESSED = 2  # it reached the outermost frame, but across code without rules or by guessing Python callers
    CUT_SHORT = 3
    UNREADABLE = 4  # a binary on the way could not be read


@dataclass(eq=False, slots=True)
class Stack:
    """Frames, innermost first. Compared by identity, so that interning one costs the same at any depth."""

    frames: tuple[Frame, ...]
    end: StackEnd = StackEnd.NOT_UNWOUND


@dataclass(eq=False, slots=True)
class Thread:
    """A thread or, with ROLLUP_TID, all the short-lived children of one name rolled up."""

    tid: int
    name: str


class StackSample(NamedTuple):
    """One sample. `weight` is how much of the first counter it stands for.

    `deltas` is each counter's rise since the thread's last sample on that CPU, or empty without group reads.
    """

    time_ns: int
    thread: Thread
    stack: Stack
    weight: int
    deltas: Sequence[int]


class Wait(NamedTuple):
    """A thread was off the CPU for the `span_ns` that end at `time_ns`; a long wait comes in several rows.

    `weight_ns` is the time that the row stands for: its span or, where waits are sampled, more.
    A stack without frames is unknown.
    """

    time_ns: int
    span_ns: int
    thread: Thread
    stack: Stack
    weight_ns: int
    preempted: bool


class RunState(IntEnum):
    """What a thread was doing. UNINTERRUPTIBLE is the kernel's state D, and STOPPED is T."""

    UNKNOWN = 0
    RUNNING = 1
    SLEEPING = 2
    UNINTERRUPTIBLE = 3
    STOPPED = 4
    CRASHED = 5
    EXITED = 6


NO_STACK = Stack(())
SNAPSHOT_EVERY_NS = 30 * 10**9
"""How often a thread that leaves no samples gets a snapshot, at least."""
STILL_SNAPSHOT_EVERY_NS = 4 * SNAPSHOT_EVERY_NS
"""The same, while no thread of its process runs and its waits are not recorded."""


class ThreadSnapshot(NamedTuple):
    """A thread's state and stack at `time_ns`, which it is known to have had for the `span_ns` before.

    `since_ns` is when it entered that state, or 0 if that is unknown. `signal` is the one by which it crashed.
    """

    time_ns: int
    span_ns: int
    thread: Thread
    stack: Stack
    state: RunState
    since_ns: int = 0
    since_is_estimate: bool = False
    signal: int = 0


class ProcessDump(NamedTuple):
    """A process's threads at `time_ns`, each by the snapshot that comes nearest. `problems` say what is missing."""

    pid: int
    parent_pid: int
    comm: str
    script: str | None
    labels: dict[str, str]
    time_ns: int
    wall_offset_ns: int
    threads: list[ThreadSnapshot]
    problems: list[str]


class Counts(NamedTuple):
    """What a thread added to each counter in the `span_ns` that end at `time_ns`.

    Multiplexable counters wanted the PMU for `enabled_ns` of that and had it for `running_ns`.
    """

    time_ns: int
    span_ns: int
    thread: Thread
    enabled_ns: int
    running_ns: int
    deltas: Sequence[int]

    def merged(self, other: Counts) -> Counts:
        """One row that spans both."""
        end_ns = max(self.time_ns, other.time_ns)
        start_ns = min(self.time_ns - self.span_ns, other.time_ns - other.span_ns)
        deltas = [a + b for a, b in zip(self.deltas, other.deltas, strict=True)]
        times = (self.enabled_ns + other.enabled_ns, self.running_ns + other.running_ns)
        return Counts(end_ns, end_ns - start_ns, self.thread, *times, deltas)


class Series(NamedTuple):
    """A quantity that is read again and again, such as one GPU engine's busy time."""

    name: str
    kind: Literal["counter", "gauge"]
    unit: str
    labels: tuple[tuple[str, str], ...] = ()


def is_of_a_gpu_process(series_name: str) -> bool:
    return series_name in (GPU_PROCESS_BUSY, GPU_PROCESS_MEMORY)


RESIDENT = Series("process_resident", "gauge", "bytes")
RESIDENT_SHARED = Series("process_resident_shared", "gauge", "bytes")
"""The part of RESIDENT that is mapped files and shared memory."""
CGROUP_MEMORY_USED = Series("cgroup_memory_used", "gauge", "bytes")
CGROUP_MEMORY_LIMIT = Series("cgroup_memory_limit", "gauge", "bytes")
HOST_MEMORY_AVAILABLE = Series("host_memory_available", "gauge", "bytes")
CGROUP_THROTTLED = Series("cgroup_throttled", "counter", "ns")
CGROUP_CPU_LIMIT = Series("cgroup_cpu_limit", "gauge", "millicores")
ALLOWED_CPUS = Series("process_allowed_cpus", "gauge", "")
MAIN_RUN_QUEUE_DELAY = Series("process_run_queue_delay", "counter", "ns", (("threads", "main"),))
OTHER_RUN_QUEUE_DELAY = Series("process_run_queue_delay", "counter", "ns", (("threads", "other"),))
"""The time for which threads were ready to run but had no CPU."""


class Reading(NamedTuple):
    """A counter's rise, or a gauge's level, over the `span_ns` that end at `time_ns`. Never negative.

    A stretch of time that no reading covers is unknown, not zero.
    """

    time_ns: int
    span_ns: int
    series: Series
    value: int


class Note(NamedTuple):
    """Something that happened once: a gap, an exec, a source's change of state. See docs/format.md."""

    time_ns: int
    kind: str
    details: dict[str, Any]


EXIT_REASONS = ("success", "error", "signal", "crash", "oom", "unknown")


def exit_reason(end: Mapping[str, Any]) -> str | None:
    """One of EXIT_REASONS for the details of an `end` note. None if only the capture ended."""
    if end["reason"] != "exited":
        return None
    if end.get("oom_kill"):
        return "oom"
    if "signal" in end:
        return "crash" if end["signal"] in CRASH_SIGNALS else "signal"
    return "unknown" if "exit_code" not in end else "error" if end["exit_code"] else "success"


def gap(start_ns: int, end_ns: int, reason: str, lost_samples: int = 0) -> Note:
    """Note that data is missing between two times."""
    return Note(end_ns, "gap", {"start_ns": start_ns, "reason": reason, "lost": lost_samples})


@dataclass(slots=True)
class Batch:
    """What one process did since its last batch.

    `python_samples` were taken apart from the native ones; they are weighed in nanoseconds and have no deltas.
    `capture`, if set, says how this batch and the later ones were measured.
    """

    samples: list[StackSample] = field(default_factory=list)
    counts: list[Counts] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    python_samples: list[StackSample] = field(default_factory=list)
    snapshots: list[ThreadSnapshot] = field(default_factory=list)
    capture: CaptureInfo | None = None

    def __len__(self) -> int:
        samples = len(self.samples) + len(self.waits) + len(self.python_samples)
        return samples + len(self.snapshots) + len(self.counts) + len(self.readings) + len(self.notes)

    def drop_stacks_from(self, time_ns: int) -> None:
        self.samples = [sample for sample in self.samples if sample.time_ns < time_ns]
        self.python_samples = [sample for sample in self.python_samples if sample.time_ns < time_ns]
        self.waits = [wait for wait in self.waits if wait.time_ns < time_ns]
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.time_ns < time_ns]

    def time_range(self) -> tuple[int, int]:
        """The earliest and the latest time of a batch that is not empty."""
        spans = (self.counts, self.readings, self.waits, self.snapshots)
        times = [row[0] for rows in (self.samples, self.python_samples, self.notes, *spans) for row in rows]
        starts = [row[0] - row[1] for rows in spans for row in rows]
        return max(0, min(times + starts)), max(times)
