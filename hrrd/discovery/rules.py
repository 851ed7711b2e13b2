"""Which processes `serve` captures."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hrrd.discovery.patterns import PatternSearch
from hrrd.host.cgroups import main_path, matches_glob, perf_path
from hrrd.host.files import to_text
from hrrd.host.procfs import Procfs

_MAX_COMMAND_LINE = 32 << 10


class Facts:
    """What rules ask about a process. Each is read when first wanted, and is None if it cannot be had."""

    def __init__(
        self, procfs: Procfs, search: PatternSearch, pid: int, comm: str, uses_gpu: Callable[[int], bool]
    ) -> None:
        self.pid, self.comm = pid, comm
        self._procfs, self._search, self._uses_gpu = procfs, search, uses_gpu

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

    def command_line_matches(self, patterns: Iterable[re.Pattern[str]]) -> bool | None:
        if (text := self.command_line) is None:
            return None
        return any_or_unknown(self._search.is_found(pattern, text) for pattern in patterns)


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

    def matches(self, facts: Facts) -> bool | None:
        """None if that depends on a user or a command line that is not known."""
        if (
            (self.comm and not any(pattern.search(facts.comm) for pattern in self.comm))
            or (self.user and facts.uid not in (None, *self.user))
            or (self.cgroup and not self._holds(facts.cgroups))
            or (by_command_line := not self.cmdline or facts.command_line_matches(self.cmdline)) is False
            or (self.gpu is not None and facts.uses_gpu != self.gpu)
        ):
            return False
        return None if self.user and facts.uid is None else by_command_line

    def _holds(self, cgroups: Mapping[str, str]) -> bool:
        paths = {main_path(cgroups), perf_path(cgroups)} if cgroups else ()
        return any(matches_glob(path, glob) for path in paths for glob in self.cgroup)


def any_or_unknown(verdicts: Iterable[bool | None]) -> bool | None:
    """Like `any`, but None if none is true and some are unknown."""
    result: bool | None = False
    for verdict in verdicts:
        if verdict:
            return True
        result = None if verdict is None else result
    return result


def first_match(rules: Iterable[Rule], facts: Facts) -> Rule | None:
    return next((rule for rule in rules if rule.matches(facts)), None)


class CaptureReason(NamedTuple):
    """Why a process is captured. Its descendants share it; `pid` is the process that earned it."""

    why: Literal["pid", "rule", "gpu", "busy"]
    pid: int
    rule: Rule | None = None
