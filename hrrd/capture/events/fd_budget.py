"""The budget of file descriptors."""

from __future__ import annotations

import errno
import resource

from hrrd.errors import PerfError

_KEPT_FREE = 128

# How much of the budget may be in use when each kind of descriptor is opened. The least needed kind stops first.
THREAD_COUNTERS_SHARE = 0.6  # procfs can replace a thread's counters, but nothing can replace sampling events
SAMPLING_SHARE = 0.8
PIDFD_SHARE = 0.9


class FdBudget:
    """Counts the descriptors that captures hold, so that they leave enough for writing and for scrapes."""

    def __init__(self) -> None:
        self.used = 0
        self.set_limit(None)

    def set_limit(self, max_descriptors: int | None) -> None:
        rlimit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.limit = min(rlimit, max_descriptors or rlimit)
        cure = "ulimit -n; systemd: LimitNOFILE=" if self.limit == rlimit else "max_descriptors"
        self.problem = f"the limit of {self.limit} open files is reached; raise it ({cure})"
        self._available = self.limit - min(_KEPT_FREE, self.limit // 2)

    def has_room(self, count: int, share: float = 1.0) -> bool:
        """Whether `count` more would stay within a share of what events and archives may use."""
        return self.used + count <= self._available * share

    def take(self, count: int, share: float = 1.0) -> None:
        """Raises PerfError if there is no room."""
        if not self.has_room(count, share):
            raise PerfError(errno.EMFILE, self.problem)
        self.used += count

    def add(self, count: int) -> None:
        """Count descriptors that are needed whether there is room or not."""
        self.used += count

    def give_back(self, count: int) -> None:
        self.used -= count
