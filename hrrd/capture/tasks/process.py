"""A captured process, and the states of its life."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from hrrd.capture.events.plan import Plan
from hrrd.capture.tasks.thread import ThreadState
from hrrd.records import Batch, SourceStatus
from hrrd.stacks.client.maps import AddressSpace


class State(Enum):
    """Where a process is in its life as a capture. `TRANSITIONS` has the ways from one state to another."""

    STARTING = "hrrd has launched it, and its first exec is still to come"
    CAPTURED = "its data is kept"
    EXITING = "it has no thread left, and waits for its last stacks and its exit status"
    IGNORED = "the policy does not want it, but it has events and its descendants may be wanted"
    PAST_EXEC = "it is, or descends from, the program that ended a capture with `until_exec`; it is never wanted"
    ENDED = "it has left the table"


TRANSITIONS = {
    State.STARTING: {State.CAPTURED, State.EXITING, State.IGNORED, State.ENDED},
    State.CAPTURED: {State.EXITING, State.IGNORED, State.ENDED},
    State.EXITING: {State.CAPTURED, State.IGNORED, State.ENDED},
    State.IGNORED: {State.CAPTURED, State.ENDED},
    State.PAST_EXEC: {State.ENDED},
    State.ENDED: set(),
}
_UNWANTED = (State.IGNORED, State.PAST_EXEC)


class Description(NamedTuple):
    """Says whose a process is. Until it has been read, a child has its parent's."""

    uid: int | None = None
    cgroups: Mapping[str, str] = {}
    labels: Mapping[str, str] = {}
    workload: str = ""
    script: str | None = None
    job: str | None = None
    """Its `job` label. That is kept apart because `labels` reach the metrics, where Prometheus has its own `job`."""


class CpuClock(NamedTuple):
    """The last reading of a process's CPU clock, which is the cheapest sign of activity."""

    ran_at_ns: int
    cpu_ns: int | None = None
    """Counted from its birth. None until it has been seen alive."""
    has_run: bool = True
    """Whether it used the CPU between the last two readings."""


@dataclass(eq=False)
class CapturedProcess:
    """One process that has our events. Only `ProcessTable` changes it, except that anyone may add rows to `batch`."""

    pid: int
    parent_pid: int
    start_ticks: int
    comm: str
    state: State
    plan: Plan
    maps: AddressSpace
    start_ns: int
    """When its capture began."""
    clock: CpuClock
    parent: CapturedProcess | None = None
    """None if the parent is not in the table."""
    has_exact_start: bool = True
    """False while `start_ticks` is only worked out from the time of a FORK record."""
    description: Description = field(default_factory=Description)
    threads: dict[int, ThreadState] = field(default_factory=dict)
    batch: Batch = field(default_factory=Batch)
    statuses: dict[str, SourceStatus] = field(default_factory=dict)
    revision: int = 0
    """Rises whenever what the archive says about the process may be out of date."""
    uses_gpu: bool = False
    has_crashed: bool = False
    is_unverified: bool = False
    """Whether it may be an excluded process. It then gets no folder, and its name is not shown."""
    exec_ns: int = 0
    privileged_exec_ns: int = 0
    """When it was last seen to start a set-uid program, or another that gains rights."""
    last_exit_ns: int = 0
    """When the last thread to exit did so."""
    detached_ns: int = 0
    """With `until_exec`, the time of the exec that ended its capture."""

    @property
    def is_ignored(self) -> bool:
        return self.state in _UNWANTED

    @property
    def all_threads_exited(self) -> bool:
        return all(thread.exit_ns for thread in self.threads.values())

    def had_exited_by(self, time_ns: int) -> bool:
        """By the records of all its threads."""
        exits = (thread.exit_ns for thread in self.threads.values())
        return all(exit_ns and exit_ns <= time_ns for exit_ns in exits) and self.last_exit_ns <= time_ns
