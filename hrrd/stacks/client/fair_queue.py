"""The order in which the worker names frames: no process makes the others wait for its own work."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from hrrd.host.allowance import Allowance

_HALF_LIFE_S = 30
_CHEAP_S = 0.2
_BURST_S = 5  # enough for the symbols of PyTorch's libraries
_MAX_REMEMBERED = 4096

_QueueKey = tuple[int, bool]


class NamingJob(NamedTuple):
    """One piece of work for a process. `run` gives the CPU seconds that it took."""

    pid: int
    is_for_perf_map: bool
    frames: int
    run: Callable[[], float]


class FairQueue:
    """Gives one thread the jobs of the process that has lately cost least.

    A process's jobs for its perf map have a queue and a history of their own. Each queue stays in order.
    """

    def __init__(self, now_s: Callable[[], float] = time.monotonic) -> None:
        self.frames = 0
        """In all the jobs that are not done yet."""
        self._now_s, self._halved_s = now_s, now_s()
        self._jobs: dict[_QueueKey, deque[NamingJob]] = {}
        self._frames: Counter[int] = Counter()
        self._recent_s: dict[_QueueKey, float] = {}
        self._allowance: Allowance | None = None
        self._changed = threading.Condition()
        self._unfinished, self._is_closed = 0, False

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    def limit_cpu(self, share: float | None) -> None:
        """Past this share of a CPU, only those that have cost little are served, and no perf map that is yet unread."""
        with self._changed:
            self._allowance = Allowance(share, _BURST_S, self._now_s) if share else None
            self._changed.notify_all()

    def frames_of(self, pid: int) -> int:
        return self._frames[pid]

    def put(self, job: NamingJob) -> None:
        with self._changed:
            self._jobs.setdefault(job[:2], deque()).append(job)
            self._frames[job.pid] += job.frames
            self.frames, self._unfinished = self.frames + job.frames, self._unfinished + 1
            self._changed.notify_all()

    def run_one(self, timeout_s: float) -> bool:
        """False if there was none to run."""
        with self._changed:
            if (job := self._take()) is None:
                debt_s = self._allowance.debt_s if self._jobs and self._allowance else timeout_s
                self._changed.wait(0 if self._is_closed else min(timeout_s, debt_s))
                job = self._take()
        if job is None:
            return False
        cost_s = 0.0
        try:
            cost_s = job.run()
        finally:
            self._finish(job, cost_s)
        return True

    def wait_until_empty(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished, timeout_s)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _take(self) -> NamingJob | None:
        if self._now_s() - self._halved_s > _HALF_LIFE_S:
            self._halved_s = self._now_s()
            self._recent_s = {key: cost_s / 2 for key, cost_s in self._recent_s.items()}
        if not self._jobs:
            return None
        key = min(self._jobs, key=self._expected_s)
        if self._allowance and self._allowance.left < 0 and self._expected_s(key) >= _CHEAP_S:
            return None
        job = self._jobs[key].popleft()
        if not self._jobs[key]:
            del self._jobs[key]
        return job

    def _expected_s(self, key: _QueueKey) -> float:
        """Most binaries have been read for another process, but a perf map never has."""
        _, is_for_perf_map = key
        return self._recent_s.get(key, _CHEAP_S if is_for_perf_map else 0)

    def _finish(self, job: NamingJob, cost_s: float) -> None:
        with self._changed:
            self._recent_s[job[:2]] = self._recent_s.pop(job[:2], 0) + cost_s
            if len(self._recent_s) > _MAX_REMEMBERED:
                del self._recent_s[next(iter(self._recent_s))]
            if self._allowance:
                self._allowance.spend(cost_s)
            self._frames[job.pid] -= job.frames
            if not self._frames[job.pid]:
                del self._frames[job.pid]
            self.frames, self._unfinished = self.frames - job.frames, self._unfinished - 1
            self._changed.notify_all()
