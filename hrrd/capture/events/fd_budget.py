"""Keeps events from using up the descriptors that writing and scraping need."""

from __future__ import annotations

import errno
import resource

from hrrd.errors import PerfError

_KEPT_FREE = 128
_MAX_LIMIT = 1 << 20


def raise_limit() -> None:
    """Take the soft limit up to the hard one. Do it after forking a workload, which should keep its own."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_LIMIT if hard == resource.RLIM_INFINITY else min(hard, _MAX_LIMIT)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class FdBudget:
    def __init__(self) -> None:
        self.used = 0
        self.set_budget(None)

    def set_budget(self, budget: int | None) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.limit = min(limit, budget or limit)
        cure = "ulimit -n; systemd: LimitNOFILE=" if self.limit == limit else "max_descriptors"
        self.problem = f"the limit of {self.limit} open files is reached; raise it ({cure})"
        self._available = self.limit - min(_KEPT_FREE, self.limit // 2)

    def has_room(self, count: int, share: float = 1.0) -> bool:
        """Whether `count` more would stay within a share of what events and archives may use."""
        return self.used + count <= self._available * share

    def take(self, count: int, share: float = 1.0) -> None:
        if not self.has_room(count, share):
            raise PerfError(errno.EMFILE, self.problem)
        self.used += count

    def give_back(self, count: int) -> None:
        self.used -= count
