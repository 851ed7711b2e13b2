"""Which processes `serve` captures."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hrrd.host.cgroups import main_path, matches_glob, perf_path
from hrrd.host.files import to_text
from hrrd.host.procfs import Procfs

_MAX_COMMAND_LINE = 32 << 10


class Facts:
    """What rules ask about a process. Each is read when first wanted, and is None if the process is gone."""

    def __init__(self, procfs: Procfs, pid: int, comm: str, uses_gpu: Callable[[int], bool]) -> None:
        self.pid, self.comm = pid, comm
        self._procfs, self._uses_gpu = procfs, uses_gpu

    def assume_gone(self, uid: int | None, cgroups: Mapping[str, str]) -> None:
        """Use what was last known of a process, since procfs has nothing, or has the pid's next owner."""
        self.uid, self.cgroups, self.command_line = uid, cgroups, None

    @functools.cached_property
    def uid(self) -> int | None:
        return (self._procfs.effective_ids(self.pid) or (None,))[0]

    @functools.cached_property
    def cgroups(self) -> Mapping[str, str]:
        return self._procfs.cgroups(self.pid)

    @functools.cached_property
    def command_line(self) -> str | None:
        raw = self._procfs.command_line(self.pid)
        return to_text(raw[:_MAX_COMMAND_LINE].rstrip(b"\0").replace(b"\0", b" ")) if raw else None

    @functools.cached_property
    def uses_gpu(self) -> bool:
        return self._uses_gpu(self.pid)


@dataclass(frozen=True)
class Rule:
    """One include or exclude rule. A process must match every kind that is given, and any one value of each.

    `options` are the capture options that it sets for those processes.
    """

    comm: tuple[re.Pattern[str], ...] = ()
    cmdline: tuple[re.Pattern[str], ...] = ()
    user: tuple[int, ...] = ()
    cgroup: tuple[str, ...] = ()
    gpu: bool | None = None
    options: tuple[tuple[str, Any], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.comm or self.cmdline or self.user or self.cgroup) or self.gpu is not None

    @property
    def takes_whole_cgroups(self) -> bool:
        return bool(self.cgroup) and not (self.comm or self.cmdline or self.user) and self.gpu is None

    def matches(self, facts: Facts) -> bool:
        return (
            _found(self.comm, lambda: facts.comm)
            and (not self.user or facts.uid in self.user)
            and (not self.cgroup or self._holds(facts.cgroups))
            and _found(self.cmdline, lambda: facts.command_line)
            and (self.gpu is None or facts.uses_gpu == self.gpu)
        )

    def _holds(self, cgroups: Mapping[str, str]) -> bool:
        paths = {main_path(cgroups), perf_path(cgroups)} if cgroups else ()
        return any(matches_glob(path, glob) for path in paths for glob in self.cgroup)


def _found(patterns: tuple[re.Pattern[str], ...], read: Callable[[], str | None]) -> bool:
    return not patterns or ((text := read()) is not None and any(pattern.search(text) for pattern in patterns))


def first_match(rules: Iterable[Rule], facts: Facts) -> Rule | None:
    return next((rule for rule in rules if rule.matches(facts)), None)


class CaptureReason(NamedTuple):
    """Why a process is captured. Its descendants share it; `pid` is the process that earned it."""

    why: Literal["pid", "rule", "gpu", "busy"]
    pid: int
    rule: Rule | None = None
