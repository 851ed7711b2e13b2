"""The report on a process, as the analysis gives it to the terminal and to `--json`. docs/report.md has the meanings.

A class whose name starts with an underscore holds the keys that are always there.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from hrrd.archive.files.iket_results import IketResult

SCHEMA_VERSION = 1
ROLLUP_PID = 0
"""The pid of an entry that stands for all the short-lived children of one name."""

End = dict[str, Any]
"""The details of an `end` note, as the archive has them."""


class FrameResult(TypedDict):
    """One frame of a thread's stack. A Python function's `module` and `path` are those of its file."""

    function: str
    module: str
    path: str
    line: int | None
    file: str | None
    kind: Literal["python", "native", "kernel"]


class CrashResult(TypedDict):
    """The thread that a fatal signal reached, and its stack then, innermost first."""

    time_ns: int
    signal: int
    tid: int
    comm: str
    frames: list[FrameResult]
    stack_end: str


class _HotLineRequiredKeys(TypedDict):
    """The keys that every HotLine has."""

    file: str
    line: int
    self_samples: int


class HotLine(_HotLineRequiredKeys, total=False):
    """A source line, and the samples that fell on it. One of Python also has the total with what it called."""

    total_samples: int


class WaitingLine(TypedDict):
    """A line of Python, and how long threads slept in it: by its own wish, and with all that it called."""

    file: str
    line: int
    slept_ns: int
    total_slept_ns: int


class OwnLine(TypedDict):
    """A line of the user's own Python, and the time in it and in the library code that it called."""

    function: str
    file: str
    line: int | None
    time_ns: int


class TimedLine(TypedDict):
    """A line of an OwnFunction, and its part of that function's own time."""

    line: int
    time_ns: int


class OwnFunction(TypedDict):
    """A function of the user's code. `own_ns`, on the CPU and asleep, includes library code but not its own callees."""

    function: str
    file: str
    total_on_cpu_ns: int
    total_asleep_ns: int
    own_ns: int
    lines: list[TimedLine]


class PythonStacks(TypedDict):
    """How many samples have all their Python frames, and how many have a gap among them."""

    whole: int
    with_gap: int


class _FunctionResultRequiredKeys(TypedDict):
    """The keys that every FunctionResult has."""

    name: str
    module: str
    self_samples: int
    total_samples: int
    counters: dict[str, int]
    total_counters: dict[str, int]


class FunctionResult(_FunctionResultRequiredKeys, total=False):
    """A function's samples and counters: its own, and the totals with its callees."""

    lines: list[HotLine]


class _WaiterResultRequiredKeys(TypedDict):
    """The keys that every WaiterResult has."""

    name: str
    module: str
    call: str | None
    slept_ns: int
    preempted_ns: int
    total_slept_ns: int
    total_preempted_ns: int


class WaiterResult(_WaiterResultRequiredKeys, total=False):
    """A function that waited, the `call` in which it did so most, and its time on the CPU where that is known."""

    on_cpu_ns: int | None
    total_on_cpu_ns: int | None
    lines: list[WaitingLine]


class OffCpuResult(TypedDict):
    """A process's time off the CPU."""

    slept_ns: int
    preempted_ns: int
    functions: list[WaiterResult]
    own_lines: list[OwnLine]


class _ThreadResultRequiredKeys(TypedDict):
    """The keys that every ThreadResult has."""

    tid: int
    comm: str
    samples: int
    counters: dict[str, int]


class ThreadResult(_ThreadResultRequiredKeys, total=False):
    """One thread's totals, with its waits if those were recorded."""

    slept_ns: int
    preempted_ns: int


class _ProfileResultRequiredKeys(TypedDict):
    """The keys that every ProfileResult has."""

    samples: int
    counters: dict[str, int]
    absent_counters: dict[str, str]
    user_only_counters: list[str]
    multiplexed_counters: dict[str, float]
    partial_counters: dict[str, float]
    estimated_function_counters: list[str]
    threads: list[ThreadResult]
    functions: list[FunctionResult]
    stack_ends: dict[str, int]
    unnamed_modules: dict[str, str]
    python_frames_missing: bool


class ProfileResult(_ProfileResultRequiredKeys, total=False):
    """What the samples, waits and counters of a process or a roll-up add up to."""

    unsampled_ns: int
    python_functions: list[FunctionResult]
    python_stacks: PythonStacks
    own_lines: list[OwnLine]
    own_functions: list[OwnFunction]
    off_cpu: OffCpuResult


class _CaptureResultRequiredKeys(TypedDict):
    """The keys that every CaptureResult has."""

    strategy: str
    trigger: str
    stacks: str


class CaptureResult(_CaptureResultRequiredKeys, total=False):
    """How a process was measured. It has either a frequency or a period."""

    frequency_hz: int
    period: int | None


class _SeriesResultRequiredKeys(TypedDict):
    """The keys that every SeriesResult has."""

    name: str
    labels: dict[str, str]
    unit: str
    covered_ns: int


class SeriesResult(_SeriesResultRequiredKeys, total=False):
    """A series, summed up. A counter has a `total`, and a time its `share` too. A gauge has the other three."""

    total: int
    share: float
    mean: float
    peak: int
    last: int


class _TimelineRequiredKeys(TypedDict):
    """The keys that every Timeline has."""

    start_ns: int
    step_ns: int


class Timeline(_TimelineRequiredKeys, total=False):
    """Curves over equal steps of time, in which None is unknown. Only the last minutes have functions."""

    cpus: list[float | None]
    resident_bytes: list[float | None]
    gpu_busy_share: list[float | None]
    hottest_function: list[str | None]


class GapResult(TypedDict):
    """A stretch of time from which data is missing."""

    start_ns: int
    end_ns: int
    reason: str
    lost: int


class SourceResult(TypedDict):
    """A source of data that did not work."""

    source: str
    state: str
    reason: str


class KernelLaunches(TypedDict):
    """How often HIP launched one GPU kernel."""

    kernel: str
    count: int


class ApiCalls(TypedDict):
    """How often one HIP function was called."""

    api: str
    count: int


class Copies(ApiCalls):
    """The calls of one HIP function that copies, and what they copied."""

    bytes: int
    unsized: int
    """How many of the calls do not tell their size, and so are not in `bytes`."""


class HipResult(TypedDict):
    """The HIP calls that HRR captured."""

    calls: int
    launches: list[KernelLaunches]
    copies: list[Copies]
    synchronisations: list[ApiCalls]
    other: list[ApiCalls]


class _IdentityRequiredKeys(TypedDict):
    """The keys that every Identity has."""

    pid: int
    comm: str
    running: bool


class Identity(_IdentityRequiredKeys, total=False):
    """Whose report it is, and how it was measured. Where only HRR captured a process, little of that is known."""

    parent_pid: int
    host: str | None
    script: str | None
    uid: int | None
    labels: dict[str, str]
    start_ns: int
    end_ns: int
    wall_offset_ns: int
    command_line: str
    capture: CaptureResult
    earlier_captures: list[CaptureResult]


class _ProcessReportRequiredKeys(Identity, ProfileResult):
    """The keys that every ProcessReport has."""

    lost: int
    gaps: list[GapResult]
    sources: list[SourceResult]
    gpu: list[SeriesResult]
    resources: list[SeriesResult]
    complete: bool
    problems: list[str]


class ProcessReport(_ProcessReportRequiredKeys, total=False):
    """All that is reported of one process or, with ROLLUP_PID, of one roll-up of its children."""

    end: End | None
    crash: CrashResult
    last_seen_ns: int
    timeline: Timeline
    last_minutes: Timeline
    iket: list[IketResult]
    hip: HipResult
    rolled_up: int
