"""Which processes `serve` captures."""

from __future__ import annotations

import fnmatch
import re
from dataclasses import dataclass

from hrrd.host.procfs import Procfs, Stat


@dataclass(frozen=True)
class Selector:
    """A process must match every kind that is given, and any one value of each."""

    comms: tuple[re.Pattern[str], ...] = ()
    uids: tuple[int, ...] = ()
    cgroups: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.comms or self.uids or self.cgroups)

    def matches(self, procfs: Procfs, stat: Stat) -> bool:
        if self.comms and not any(pattern.search(stat.comm) for pattern in self.comms):
            return False
        if self.uids and (procfs.effective_ids(stat.pid) or (None,))[0] not in self.uids:
            return False
        return not self.cgroups or self._in_cgroup(procfs.cgroup(stat.pid) or "")

    def _in_cgroup(self, path: str) -> bool:
        """A pattern covers the cgroups below those that it matches."""
        patterns = [variant for glob in self.cgroups for variant in (glob, glob.rstrip("/") + "/*")]
        return any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)
