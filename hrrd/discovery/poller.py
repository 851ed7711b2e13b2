"""Finds the processes that are worth a new look, at little cost on a host with thousands."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from hrrd.discovery.family import walk_descendants
from hrrd.host.procfs import Stat
from hrrd.host.system import System

BUSY_SHARE = 0.2
BUSY_FOR_NS = 1_700_000_000
_YOUNG_ROUNDS = 5
_IDLE_LOOK_EVERY = 3
_FULL_LOOK_EVERY = 60
_LIST_EVERY = 30


class Candidate(NamedTuple):
    """A process that is worth a new look. One that `is_busy` has used a fifth of a CPU for about two seconds."""

    stat: Stat
    is_busy: bool


@dataclass(slots=True)
class _Known:
    """What the last look at a process found."""

    cpu_ns: int | None = None
    looked_ns: int = 0
    busy_since_ns: int = 0
    parent_pid: int = 0
    is_kernel_thread: bool = False


class Poller:
    """Polls the host's processes, and gives those that are new or have run.

    A process that has not run cannot have called exec or changed its name or user, so it is not read again.
    Only a move to another cgroup can happen to it, which is why each is still looked at now and then.
    """

    def __init__(self, system: System) -> None:
        self._procfs, self._clock = system.procfs, system.clock
        self._known: dict[int, _Known] = {}
        self._active: dict[int, int] = {}
        """The round in which each young or lately running process was last seen to run."""
        self._children: dict[int, list[int]] | None = None
        self._last_pids = (0, 0)
        self._workers: set[int] = set()
        self._round = self._listed_count = 0

    def __contains__(self, pid: int) -> bool:
        return pid in self._known

    def poll(self, skip: Container[int], *, everything: bool = False) -> list[Candidate]:
        """Parents before their children. Never kernel threads, ourselves or our workers."""
        self._round += 1
        known, active = self._known, self._active
        self._find_new()
        due = set(known if everything else active)
        if self._round % _IDLE_LOOK_EVERY == 0:
            turn = self._round // _IDLE_LOOK_EVERY % _FULL_LOOK_EVERY
            pids = {pid for pid, entry in known.items() if not entry.is_kernel_thread}
            clocks = zip(pids, self._procfs.cpu_ns_of_each(pids), strict=True)
            due.update([pid for pid, cpu_ns in clocks if cpu_ns != known[pid].cpu_ns])
            due.update([pid for pid in known if pid % _FULL_LOOK_EVERY == turn])
        now_ns, wanted = self._clock.now_ns(), [pid for pid in due if pid not in skip]
        stats = dict(zip(wanted, self._procfs.stat_of_each(wanted), strict=True)) if wanted else {}
        candidates = filter(None, [self._look(pid, known[pid], now_ns, stats.get(pid)) for pid in due])
        return sorted(candidates, key=lambda candidate: (candidate.stat.start_ticks, candidate.stat.pid))

    def _find_new(self) -> None:
        """Pids are handed out in order, so it is usually cheaper to try the latest than to list them all.

        Each is tried in two rounds, since a process has its pid a moment before it can be found. One that chose
        its own pid (clone3's set_tid, as CRIU uses it) shows only in the number of processes.
        """
        (earlier, before), last = self._last_pids, self._procfs.last_pid()
        self._last_pids = (before, last)
        count = self._procfs.process_count() if self._round % _IDLE_LOOK_EVERY == 0 else self._listed_count
        is_list_due = count != self._listed_count or self._round % _LIST_EVERY == 0
        if 0 < earlier <= before <= last < earlier + len(self._known) and not is_list_due:
            pids = {pid for pid in range(earlier + 1, last + 1) if self._procfs.cpu_ns(pid) is not None}
        else:
            pids, self._listed_count = set(self._procfs.pids()), count
            for pid in self._known.keys() - pids:
                self._forget(pid)
        for pid in pids.difference(self._known):
            self._known[pid], self._active[pid] = _Known(), self._round

    def _forget(self, pid: int) -> None:
        del self._known[pid]
        self._active.pop(pid, None)

    def _look(self, pid: int, entry: _Known, now_ns: int, stat: Stat | None) -> Candidate | None:
        cpu_ns = self._procfs.cpu_ns(pid)
        if cpu_ns is None and stat is None and self._procfs.stat(pid) is None:
            self._forget(pid)
            return None
        used_ns = (cpu_ns or 0) - (entry.cpu_ns or 0)
        if used_ns and entry.looked_ns:
            self._active[pid] = self._round
        elif self._round - self._active.get(pid, 0) >= _YOUNG_ROUNDS:
            self._active.pop(pid, None)
        is_busy = entry.looked_ns and used_ns >= BUSY_SHARE * min(now_ns - entry.looked_ns, BUSY_FOR_NS)
        entry.busy_since_ns = (entry.busy_since_ns or max(entry.looked_ns, now_ns - 10**9)) if is_busy else 0
        entry.cpu_ns, entry.looked_ns = cpu_ns, now_ns
        if stat is None or stat.has_ended:
            return None
        entry.is_kernel_thread = stat.is_kernel_thread
        if entry.parent_pid != stat.parent_pid:
            entry.parent_pid, self._children = stat.parent_pid, None
        if stat.parent_pid == os.getpid():
            self._workers = {pid, *self.workers()}
        if stat.is_kernel_thread or os.getpid() in (pid, stat.parent_pid):
            return None
        return Candidate(stat, bool(is_busy) and now_ns - entry.busy_since_ns >= BUSY_FOR_NS)

    def eligible(self, pid: int) -> Stat | None:
        stat = self._procfs.stat(pid)
        is_out = stat is None or stat.has_ended or stat.is_kernel_thread or os.getpid() in (pid, stat.parent_pid)
        return None if is_out else stat

    def workers(self) -> list[int]:
        """Our own children."""
        return [pid for pid in self._workers if pid in self._known]

    def descendants(self, root: Stat) -> list[Stat]:
        """As of the last look. Those born since then come with the next."""
        return walk_descendants(root, self._children_of)

    def _children_of(self, pid: int) -> list[Stat]:
        if self._children is None:
            self._children = defaultdict(list)
            for child, entry in self._known.items():
                self._children[entry.parent_pid].append(child)
        stats = map(self._procfs.stat, self._children.get(pid, []))
        return [stat for stat in stats if stat and stat.parent_pid == pid]
