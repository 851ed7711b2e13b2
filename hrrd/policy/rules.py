"""Decides which processes are wanted: by the user's rules or, without any, GPU users and those that stay busy."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hrrd.capture.interfaces import CapturedProcess, Policy, Strategy
from hrrd.config.settings import Settings
from hrrd.discovery.patterns import PatternSearch
from hrrd.discovery.poller import Candidate
from hrrd.discovery.rules import CaptureReason, Facts, any_or_unknown, first_match
from hrrd.host.procfs import Stat
from hrrd.host.system import System

IDLE_RELEASE_NS = 600 * 10**9


class _Exclusion(NamedTuple):
    """Whether the exclusions matched a process when they could last be applied in full, and when that was."""

    is_excluded: bool
    verified_ns: int
    is_current: bool = True
    """False if it has run a program of which they could not be asked."""


_NEVER_VERIFIED = _Exclusion(is_excluded=False, verified_ns=-1, is_current=False)


class RulePolicy(Policy):
    """Applies the include and exclude rules, and remembers why each process is captured."""

    rolls_up = True

    def __init__(self, system: System, settings: Settings) -> None:
        self._system, self._settings = system, settings
        self._named: dict[int, int] = {}
        """The start time of each process that the settings give by pid."""
        self._reasons: weakref.WeakKeyDictionary[CapturedProcess, CaptureReason | None] = weakref.WeakKeyDictionary()
        self._exclusions: weakref.WeakKeyDictionary[CapturedProcess, _Exclusion] = weakref.WeakKeyDictionary()
        self._search = PatternSearch(system.clock)

    def configure(self, settings: Settings, named: Iterable[Stat]) -> None:
        self._settings, self._named = settings, {stat.pid: stat.start_ticks for stat in named}

    def facts(self, pid: int, comm: str, uses_gpu: Callable[[int], bool]) -> Facts:
        return Facts(self._system.procfs, self._search, pid, comm, uses_gpu)

    def reason_of(self, process: CapturedProcess | None) -> CaptureReason | None:
        """Until a process has been judged, it has its parent's reason."""
        while process and process not in self._reasons:
            process = process.parent
        return self._reasons[process] if process else None

    def set_reason(self, process: CapturedProcess, reason: CaptureReason) -> None:
        """For a process that has been attached because of `reason_to_attach`."""
        self._reasons[process] = reason
        self._exclusions[process] = _Exclusion(is_excluded=False, verified_ns=self._system.clock.now_ns())

    def reason_to_attach(
        self, candidate: Candidate, facts: Facts, parent: CapturedProcess | None
    ) -> CaptureReason | None:
        """For a process that has no events yet. If its parent is captured by the same rule, they share the reason."""
        inherited = self.reason_of(parent)
        reason = self._own_reason(facts, candidate.stat.start_ticks) or inherited
        if reason is None and candidate.is_busy and not self._settings.has_rules:
            reason = CaptureReason("busy", facts.pid)
        if reason is None or self._is_excluded(facts, reason) is not False:
            return None
        return inherited if inherited and inherited.rule == reason.rule else reason

    def wants(self, process: CapturedProcess, strategy: Strategy) -> bool:
        facts = self.facts(process.pid, process.comm, lambda _: process.uses_gpu)
        if not process.threads:  # its pid may be another's by now
            facts.assume_gone(process.description.uid, process.description.cgroups)
        reason = self.reason_of(process)
        if reason is None or reason.pid == process.pid or not self._is_in_force(reason):
            inherited = self.reason_of(process.parent)
            is_inherited = inherited is not None and self._is_in_force(inherited)
            reason = inherited if is_inherited else self._renewed(reason, process, strategy, facts)
        self._reasons[process] = reason
        if not process.threads:  # the user that it was taken to have may only be its parent's
            facts.assume_gone(None, facts.cgroups)
        return reason is not None and not self._check_exclusion(process, facts, reason).is_excluded

    def must_judge_often(self) -> bool:
        """No record tells of a change of user."""
        return any(rule.user for rule in self._settings.exclude)

    def unverified_since_ns(self, process: CapturedProcess) -> int | None:
        exclusion = self._exclusions.get(process)
        return exclusion.verified_ns if exclusion and not exclusion.is_current else None

    def _check_exclusion(self, process: CapturedProcess, facts: Facts, reason: CaptureReason) -> _Exclusion:
        if (is_excluded := self._is_excluded(facts, reason)) is not None:
            exclusion = _Exclusion(is_excluded, self._system.clock.now_ns())
        else:
            before = self._exclusions.get(process, _NEVER_VERIFIED)
            exclusion = before._replace(is_current=before.verified_ns >= process.exec_ns)
        self._exclusions[process] = exclusion
        return exclusion

    def _renewed(
        self, reason: CaptureReason | None, process: CapturedProcess, strategy: Strategy, facts: Facts
    ) -> CaptureReason | None:
        if reason and not process.threads and self._is_in_force(reason):
            return reason
        if (
            reason
            and reason.rule
            and reason.rule.cmdline
            and self._is_in_force(reason)
            and reason.rule.matches(facts) is None
        ):
            return reason  # its command line cannot be read, or not searched
        if own := self._own_reason(facts, process.start_ticks):
            return own
        if reason and reason.why == "busy" and not self._settings.has_rules:
            ran_at_ns = max(member.clock.ran_at_ns for member in strategy.members)
            return reason if self._system.clock.now_ns() - ran_at_ns < IDLE_RELEASE_NS else None
        if strategy.pseudo_process and not facts.cgroups:  # it is gone, but its records came from this cgroup
            facts.assume_gone(facts.uid, strategy.pseudo_process.description.cgroups)
            return self._own_reason(facts, process.start_ticks)
        return None

    def _own_reason(self, facts: Facts, start_ticks: int) -> CaptureReason | None:
        if self._named.get(facts.pid) == start_ticks:
            return CaptureReason("pid", facts.pid)
        if rule := first_match(self._settings.include, facts):
            return CaptureReason("rule", facts.pid, rule)
        return CaptureReason("gpu", facts.pid) if not self._settings.has_rules and facts.uses_gpu else None

    def _is_excluded(self, facts: Facts, reason: CaptureReason) -> bool | None:
        if reason == CaptureReason("pid", facts.pid):
            return False
        return any_or_unknown(rule.matches(facts) for rule in self._settings.exclude)

    def _is_in_force(self, reason: CaptureReason) -> bool:
        if reason.why == "pid":
            return reason.pid in self._settings.pids
        return reason.rule in self._settings.include if reason.rule else not self._settings.has_rules
