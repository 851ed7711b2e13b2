"""Finds the ranks among the processes that Python's multiprocessing has spawned."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass

from hrrd.capture.strategies.base import BUSY_NS
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.discovery.launch_tree import LaunchTree
from hrrd.discovery.spawn_role import SpawnTarget, is_in_process_group, spawn_target

_PATIENCE_NS = 20 * 10**9  # for a sibling to show what it is for
_STACKS_TRIED = 4
_BUSY_ROUNDS = 3  # on end, after which a parent is taken to be the trainer itself
_MAX_SIBLINGS = 1024


@dataclass(eq=False)
class _SpawnedChild:
    """One spawned process. `process` is None once it has ended, and `birth` gives its order among its siblings."""

    process: CapturedProcess | None
    birth: tuple[int, int]
    target: SpawnTarget | None = None
    is_in_group: bool = False
    is_rank: bool = False
    parents_busy_rounds: int = 0


class SpawnedRanks:
    """Has siblings numbered that run one function, if that is likely to be a job's. docs/jobs.md says when it is."""

    def __init__(self, tree: LaunchTree[CapturedProcess]) -> None:
        self._tree = tree
        self._children: dict[CapturedProcess, tuple[int, _SpawnedChild]] = {}
        """With the pid of its parent."""
        self._siblings: dict[int, list[_SpawnedChild]] = {}
        self._with_news: set[int] = set()

    def add(self, process: CapturedProcess) -> None:
        siblings = self._siblings.setdefault(process.parent_pid, [])
        if process not in self._children and len(siblings) < _MAX_SIBLINGS:
            siblings.append(child := _SpawnedChild(process, (process.start_ticks, process.pid)))
            self._children[process] = process.parent_pid, child

    def look_at(self, process: CapturedProcess) -> None:
        """Call it while the process's batch still has its rows."""
        parent_pid, child = self._children.get(process, (0, None))
        if child is None or (child.target and child.target.kind == "worker"):
            return
        if child.target is None:
            batch = process.batch
            for rows in (batch.snapshots, batch.waits, batch.samples, batch.python_samples):
                stacks = (row.stack for row in rows[::-1] if row.thread.tid == process.pid)
                targets = filter(None, map(spawn_target, itertools.islice(stacks, _STACKS_TRIED)))
                if target := next(targets, None):
                    child.target = target
                    self._with_news.add(parent_pid)
                    break
        child.is_in_group = child.is_in_group or _is_in_process_group(process)
        if child.parents_busy_rounds < _BUSY_ROUNDS:
            child.parents_busy_rounds = child.parents_busy_rounds + 1 if _is_busy(process.parent) else 0
        if (is_rank := self._seems_a_rank(process, child)) != child.is_rank:
            child.is_rank = is_rank
            self._with_news.add(parent_pid)

    def remove(self, process: CapturedProcess) -> None:
        """A rank keeps its place while others of its launch live, so that their numbers stay."""
        if process not in self._children:
            return
        parent_pid, child = self._children.pop(process)
        child.process, siblings = None, self._siblings[parent_pid]
        has_ranks = any(sibling.is_rank and sibling.process for sibling in siblings)
        siblings[:] = [sibling for sibling in siblings if sibling.process or (sibling.is_rank and has_ranks)]
        if not siblings:
            del self._siblings[parent_pid]

    def number(self, now_ns: int) -> None:
        for parent_pid in list(self._with_news):
            siblings = sorted(self._siblings.get(parent_pid, ()), key=lambda child: child.birth)
            unknown = (child.process for child in siblings if not (child.target or child.is_rank))
            if any(process and now_ns - process.start_ns < _PATIENCE_NS for process in unknown):
                continue
            self._with_news.remove(parent_pid)
            rank_targets = {child.target for child in siblings if child.is_rank and child.process}
            teams: dict[SpawnTarget | None, list[CapturedProcess | None]] = defaultdict(list)
            for child in siblings:
                if (child.is_rank and rank_targets) or (child.target and child.target in rank_targets):
                    teams[None if None in rank_targets else child.target].append(child.process)
                elif child.process:
                    self._tree.forget_spawn_order(child.process)
            for team in teams.values():
                if len(team) > 1:
                    self._tree.number_spawned(team)

    def _seems_a_rank(self, process: CapturedProcess, child: _SpawnedChild) -> bool:
        kind, parent = child.target.kind if child.target else None, process.parent
        if kind == "worker" or (parent and _is_in_process_group(parent)):
            return False
        if kind == "torch spawn" or child.is_in_group:
            return True
        # A trainer may have helpers that load its data. It has a rank or works itself, though maybe only later.
        if kind != "own code" or (parent and parent.uses_gpu) or child.parents_busy_rounds == _BUSY_ROUNDS:
            return False
        return child.is_rank or not (child.parents_busy_rounds or self._tree.has_inherited_rank(process))


def _is_busy(process: CapturedProcess | None) -> bool:
    threads = process.threads.values() if process and process.clock.has_run else ()
    return any(thread.recent_ns >= BUSY_NS for thread in threads)


def _is_in_process_group(process: CapturedProcess) -> bool:
    return is_in_process_group(thread.comm for thread in process.threads.values())
