"""A dump, as the analysis gives it to the terminal and to `--json`. docs/dump.md has the meanings."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypedDict

from hrrd.analysis.results import FrameResult
from hrrd.analysis.stack_frames import StackFrames
from hrrd.records import ProcessDump, ThreadSnapshot


class JobDump(NamedTuple):
    """A job's processes, each with the name of its host, and what to know about how they were put together."""

    processes: list[tuple[str, ProcessDump]]
    remarks: list[str]


class DumpedThread(TypedDict):
    """A thread's state and stack, as seen at `seen_ns`."""

    tid: int
    comm: str
    state: str
    since_ns: int | None
    since_is_estimate: bool
    seen_ns: int
    signal: int | None
    frames: list[FrameResult]
    stack_end: str


class DumpedProcess(TypedDict):
    """A process's threads at `time_ns`."""

    host: str
    pid: int
    parent_pid: int
    comm: str
    script: str | None
    labels: dict[str, str]
    time_ns: int
    wall_offset_ns: int
    threads: list[DumpedThread]
    problems: list[str]


class GroupResult(TypedDict):
    """Threads of one job that have the same state and stack. `hosts` has the host of each of `tids`."""

    job: int
    kind: Literal["odd", "ordinary", "idle"]
    tids: list[int]
    hosts: list[str]


def process_result(host: str, dump: ProcessDump, frames: StackFrames) -> DumpedProcess:
    return DumpedProcess(
        host=host,
        pid=dump.pid,
        parent_pid=dump.parent_pid,
        comm=dump.comm,
        script=dump.script,
        labels=dump.labels,
        time_ns=dump.time_ns,
        wall_offset_ns=dump.wall_offset_ns,
        threads=[_thread_result(snapshot, frames) for snapshot in dump.threads],
        problems=dump.problems,
    )


def _thread_result(snapshot: ThreadSnapshot, frames: StackFrames) -> DumpedThread:
    return DumpedThread(
        tid=snapshot.thread.tid,
        comm=snapshot.thread.name,
        state=snapshot.state.name.lower(),
        since_ns=snapshot.since_ns or None,
        since_is_estimate=bool(snapshot.since_ns and snapshot.since_is_estimate),
        seen_ns=snapshot.time_ns,
        signal=snapshot.signal or None,
        frames=frames.of(snapshot.stack),
        stack_end=snapshot.stack.end.name.lower(),
    )
