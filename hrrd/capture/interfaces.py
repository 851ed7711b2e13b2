"""What the user of a recorder gives it, and the types that it shows in return. Those are for reading only."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from hrrd.capture.calibration import UnitCosts
from hrrd.capture.events.plan import Plan
from hrrd.capture.strategies.base import BUSY_NS, MAX_EVENTS, FamilyActivity, ProcessActivity, Strategy
from hrrd.capture.tasks.process import CapturedProcess, State
from hrrd.discovery.labels import Pods
from hrrd.records import Batch, Note, ProcessInfo

__all__ = [
    "BUSY_NS",
    "MAX_EVENTS",
    "CapturedProcess",
    "FamilyActivity",
    "Plan",
    "Policy",
    "ProcessActivity",
    "RecorderSettings",
    "Sink",
    "State",
    "Strategy",
    "UnitCosts",
]


class Sink:
    """Receives the data of each process that has a folder. Override the methods that it needs.

    All run on the main thread, and must neither block nor change what they are given.
    """

    def can_open(self, pid: int) -> bool:
        """False while it is still busy with the pid's last owner. The next one then waits, if it can."""
        return True

    def describe(self, process: CapturedProcess, info: ProcessInfo, *, is_alive: bool) -> None:
        """Called before a process's first batch, and whenever its description may have changed."""

    def write(self, process: CapturedProcess, batch: Batch) -> None:
        """Called about once a second. The batch includes the rows of the children that were rolled up."""

    def end(self, process: CapturedProcess, end: Note) -> None:
        """The process has ended, or is no longer wanted. If it is wanted again, `describe` starts it anew."""

    def take_cpu_ns(self, process: CapturedProcess) -> int:
        """What it has spent on a process on other threads, since the last call."""
        return 0

    def flush(self) -> None:
        """All processes have had their turn."""

    def close(self) -> None:
        """Every process has had its `end`. This one may wait."""


class Policy:
    """Decides which of the processes that have our events are worth keeping. As it stands, it wants them all."""

    rolls_up: bool = False
    """Whether short-lived children are added up under an ancestor, instead of getting folders."""

    def wants(self, process: CapturedProcess, strategy: Strategy) -> bool:
        """Asked about a process that is new or has changed, and about each every half minute."""
        return True

    def must_judge_often(self) -> bool:
        """Whether `wants` must be asked in every round in which a process has run."""
        return False

    def unverified_since_ns(self, process: CapturedProcess) -> int | None:
        """If a process is wanted, but may have been one that is excluded: the time from which no stack may be kept."""
        return None


@dataclass(frozen=True)
class RecorderSettings:
    """The settings of a recorder that can change while it runs. `labels` go on every process.

    `max_thread_reads` bounds the threads that one family has read from procfs in a round. A stack waits for the worker
    for `stack_patience_s`. The last two are the worker's budgets.
    """

    labels: Mapping[str, str] = field(default_factory=dict)
    host_name: str | None = None
    pods: Pods = field(default_factory=Pods)
    max_descriptors: int | None = None
    max_folders: int | None = None
    max_thread_reads: int | None = None
    stack_patience_s: float = 10
    max_naming_cpu: float | None = None
    max_worker_bytes: int = 1 << 30
