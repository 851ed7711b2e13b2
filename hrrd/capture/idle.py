"""Lets processes that do next to nothing sit rounds out, so that they cost one look at their CPU clocks."""

from __future__ import annotations

from dataclasses import dataclass

from hrrd.capture.sources.sleeping_threads import last_due_ns
from hrrd.capture.strategies.base import BUSY_NS
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.host.procfs import Procfs
from hrrd.records import SNAPSHOT_EVERY_NS, STILL_SNAPSHOT_EVERY_NS

_LIGHT_ROUNDS = 5  # before a process is idle
_STILL_FOR_NS = 2_500_000_000


@dataclass(slots=True)
class _Idleness:
    """One process's time without rounds. One that `wakes` runs for a moment now and then; another does not run."""

    wakes: bool
    until_ns: int
    cpu_ns: int | None
    """At the last look."""
    ran_ns: int


class IdleProcesses:
    """Knows which processes are idle, and says when each needs a round again.

    That is when it gets busy, starts or stops waking, or has rows to hand over, and else when its snapshots are due.
    """

    def __init__(self, procfs: Procfs) -> None:
        self._still_until_ns: dict[CapturedProcess, int] = {}
        self._procfs = procfs
        self._idle: dict[CapturedProcess, _Idleness] = {}
        self._light_rounds: dict[CapturedProcess, tuple[int, int | None]] = {}
        """For how many rounds on end each has been light, and its CPU time at the last."""
        self._looked_ns = 0

    def others(self, processes: list[CapturedProcess]) -> list[CapturedProcess]:
        idle = self._idle
        return [process for process in processes if process not in idle]

    def look(self, now_ns: int) -> None:
        """Call it before each round."""
        due = []
        clocks = self._procfs.cpu_ns_of_each([process.pid for process in self._idle])
        for (process, idle), cpu_ns in zip(self._idle.items(), clocks, strict=True):
            batch = process.batch
            if cpu_ns != idle.cpu_ns:
                if cpu_ns is None or not idle.wakes or cpu_ns - (idle.cpu_ns or 0) >= BUSY_NS:
                    due.append((process, True))
                    continue
                idle.cpu_ns, idle.ran_ns = cpu_ns, now_ns
            elif idle.wakes and now_ns - idle.ran_ns >= _STILL_FOR_NS:
                due.append((process, True))
                continue
            if now_ns >= idle.until_ns or batch.samples or batch.notes or batch.snapshots or batch.counts:
                due.append((process, False))
        for process, has_changed in due:
            self.give_round(process, has_changed=has_changed)
        self._looked_ns = now_ns

    def give_round(self, process: CapturedProcess, *, has_changed: bool = False) -> None:
        """One that `has_changed` its ways keeps its rounds for a while."""
        if (idle := self._idle.pop(process, None)) and not idle.wakes:
            self._still_until_ns[process] = self._looked_ns
        if idle and not has_changed:
            self._light_rounds[process] = (_LIGHT_ROUNDS, idle.cpu_ns)

    def take_still_until_ns(self, process: CapturedProcess) -> int | None:
        """For one that has just got its round back: up to when it is known not to have run since its last."""
        return self._still_until_ns.pop(process, None)

    def note_round(self, process: CapturedProcess) -> bool:
        """Call it after each of a process's rounds. Gives whether it has long been light enough to be idle."""
        rounds, before_ns = self._light_rounds.get(process, (0, None))
        cpu_ns = process.clock.cpu_ns
        is_light = cpu_ns is not None and before_ns is not None and cpu_ns - before_ns < BUSY_NS
        self._light_rounds[process] = (rounds + 1 if is_light else 0, cpu_ns)
        return is_light and rounds >= _LIGHT_ROUNDS

    def add(self, process: CapturedProcess, now_ns: int) -> None:
        del self._light_rounds[process]
        every_ns = SNAPSHOT_EVERY_NS if process.clock.has_run else STILL_SNAPSHOT_EVERY_NS
        until_ns = last_due_ns(process, now_ns, every_ns) + every_ns
        self._idle[process] = _Idleness(process.clock.has_run, until_ns, process.clock.cpu_ns, now_ns)

    def forget(self, process: CapturedProcess) -> None:
        self._idle.pop(process, None)
        self._light_rounds.pop(process, None)
        self._still_until_ns.pop(process, None)
