"""Decides which processes are captured: by the rules or, without any, GPU users and those that stay busy."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Iterable

from hrrd.capture.output.metadata import Describer
from hrrd.capture.recorder import Recorder
from hrrd.capture.strategies.cgroup import CgroupAttachment
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.config.settings import Settings
from hrrd.daemon.policy.strategy import StrategyPolicy
from hrrd.discovery.poller import Candidate, Poller
from hrrd.discovery.rules import CaptureReason, Facts, first_match
from hrrd.errors import PerfError
from hrrd.gpu.processes.users import GpuUsers
from hrrd.host.procfs import Stat

log = logging.getLogger(__name__)

IDLE_RELEASE_NS = 600 * 10**9
_ATTACH_FOR_AT_MOST_S = 0.25  # at a stretch, so that the rest goes on
_WALK_COST_FACTOR = 1000


class Admission:
    """`skipped` holds the processes that are wanted, but for which there is no room."""

    def __init__(self, recorder: Recorder, describer: Describer, governor: StrategyPolicy, gpu_users: GpuUsers) -> None:
        self.poller = Poller(describer.procfs)
        self.skipped: set[int] = set()
        self.skipped_total = self.failures = 0
        self._recorder, self._describer, self._procfs = recorder, describer, describer.procfs
        self._governor, self._gpu_users = governor, gpu_users
        self._named: dict[int, int] = {}
        self._waiting: dict[int, Candidate] = {}
        self._broken: set[int] = set()
        self._look_at_all = True
        self._walk_due_s = 0.0
        recorder.upkeep.wants = self._wants

    @property
    def _settings(self) -> Settings:
        return self._governor.settings

    @property
    def has_backlog(self) -> bool:
        return bool(self._waiting)

    def apply(self, named: Iterable[Stat]) -> None:
        """Take note of new settings; `named` are the processes that they give by pid."""
        self._named = {stat.pid: stat.start_ticks for stat in named}
        self._look_at_all, self._walk_due_s = True, 0.0
        for process in self._recorder.processes.values():
            process.needs_judging = process.needs_describing = True

    def poll(self) -> None:
        processes, settings = self._recorder.processes, self._settings
        self._take_cgroups()
        sightings = self.poller.poll(processes, everything=self._look_at_all)
        self._look_at_all = False
        rules = (*settings.include, *settings.exclude)
        if not settings.has_rules or any(rule.gpu is not None for rule in rules):
            self._gpu_users.consider(sighting.stat.pid for sighting in sightings)
        self._gpu_users.consider(pid for pid, p in processes.items() if p.has_run and p.outlet and not p.uses_gpu)
        self._waiting |= {sighting.stat.pid: sighting for sighting in sightings}
        self.skipped = {pid for pid in self.skipped if pid in self.poller and pid not in processes}
        self._broken = {pid for pid in self._broken if pid in self.poller}
        if self.skipped and self._recorder.filing.has_room:
            self.look_again(self.skipped, is_busy=True)

    def look_again(self, pids: Iterable[int], *, is_busy: bool = False) -> None:
        """For processes of which there is news before the next poll."""
        for pid in pids:
            if pid not in self._waiting and (stat := self.poller.eligible(pid)):
                self._waiting[pid] = Candidate(stat, is_busy)

    def admit(self) -> None:
        """Attach to what the last looks found."""
        for pid in self._gpu_users.take_news():
            if process := self._recorder.processes.get(pid):
                process.uses_gpu = process.needs_judging = True
            else:
                self.look_again([pid])
        until_s = time.monotonic() + _ATTACH_FOR_AT_MOST_S
        for pid in sorted(self._waiting, key=lambda pid: not self._gpu_users.has(pid)):
            if time.monotonic() > until_s:
                return
            sighting = self._waiting.pop(pid)
            try:
                if pid not in self._recorder.processes and pid not in self._broken:
                    self._consider(sighting)
            except Exception as error:  # a fault in one capture must not stop the others
                if not isinstance(error, PerfError) or error.errno != errno.ESRCH:
                    self.failures += 1
                    self._broken.add(pid)
                    log.error(
                        "Process %d is not captured: %s", pid, error if isinstance(error, PerfError) else repr(error)
                    )
                    log.debug("It happened here", exc_info=True)

    def _take_cgroups(self) -> None:
        """A rule that goes by cgroup alone needs no process to be seen, and so misses none however short its life."""
        rules = [rule for rule in self._settings.include if rule.takes_whole_cgroups]
        if rules and time.monotonic() >= self._walk_due_s:
            started_s = time.thread_time()
            found = [
                (c, rule) for rule in rules for glob in rule.cgroup for c in self._describer.cgroups.matching(glob)
            ]
            self._walk_due_s = time.monotonic() + min(10, (time.thread_time() - started_s) * _WALK_COST_FACTOR)
            for cgroup, rule in found:
                self._governor.take_cgroup(cgroup, rule)

    def _consider(self, sighting: Candidate) -> None:
        stat = sighting.stat
        facts = Facts(self._procfs, stat.pid, stat.comm, self._gpu_users.has)
        parent = self._recorder.processes.get(stat.parent_pid)
        claim = self._own_claim(facts, stat.start_ticks) or (parent.claim if parent else None)
        if claim is None and sighting.is_busy and not self._settings.has_rules:
            claim = CaptureReason("busy", stat.pid)
        if claim is None or self._is_excluded(facts, claim):
            return
        self._recorder.drain()  # a record may tell that it has inherited events already
        current = self._procfs.stat(stat.pid)
        if stat.pid in self._recorder.processes or current is None or current.start_ticks != stat.start_ticks:
            return
        if parent and parent.claim and parent.claim.rule == claim.rule:
            claim = parent.claim
        if claim.pid == stat.pid and not self._has_room(facts):
            self._skip(stat)
            return
        process = self._governor.attach(current, claim, self.poller, uses_gpu=facts.uses_gpu)
        if claim.pid == stat.pid:
            self._recorder.open_folder(process)

    def _own_claim(self, facts: Facts, start_ticks: int) -> CaptureReason | None:
        if self._named.get(facts.pid) == start_ticks:
            return CaptureReason("pid", facts.pid)
        if rule := first_match(self._settings.include, facts):
            return CaptureReason("rule", facts.pid, rule)
        return CaptureReason("gpu", facts.pid) if not self._settings.has_rules and facts.uses_gpu else None

    def _is_excluded(self, facts: Facts, claim: CaptureReason) -> bool:
        return claim != CaptureReason("pid", facts.pid) and first_match(self._settings.exclude, facts) is not None

    def _has_room(self, facts: Facts) -> bool:
        """A GPU user takes the place of the capture that has been idle longest and uses none."""
        if self._recorder.filing.has_room:
            return True
        others = (p for p in self._recorder.processes.values() if p.outlet and not p.uses_gpu)
        candidates = [p for p in others if p.claim and p.claim.why != "gpu"] if facts.uses_gpu else []
        if victim := min(candidates, key=lambda process: process.ran_at_ns, default=None):
            log.warning("Process %d (%s) is no longer captured, to make room for a GPU user", victim.pid, victim.comm)
            self._recorder.upkeep.ignore(victim, time.monotonic_ns())
        return victim is not None

    def _skip(self, stat: Stat) -> None:
        if not self.skipped:
            is_capped = self._recorder.tally.open >= self._settings.max_captures
            why = f"max_captures ({self._settings.max_captures}) is reached" if is_capped else None
            log.warning("Some processes are not captured: %s", why or self._recorder.descriptors.problem)
        self.skipped_total += stat.pid not in self.skipped
        self.skipped.add(stat.pid)

    def _wants(self, process: CapturedProcess) -> bool:
        """The rules again, for a process that is followed already."""
        facts = Facts(self._procfs, process.pid, process.comm, lambda _: process.uses_gpu)
        if not process.threads:  # its pid may be another's by now
            facts.uid, facts.cgroups, facts.command_line = process.uid, process.cgroups, None
        claim = process.claim
        if claim is None or claim.pid == process.pid or not self._is_in_force(claim):
            parent = process.parent
            shared = parent.claim if parent and parent.claim and self._is_in_force(parent.claim) else None
            process.claim = claim = shared or self._renewed(process, facts)
        if claim is None or self._is_excluded(facts, claim):
            return False
        return not process.is_ignored or self._recorder.filing.has_room

    def _renewed(self, process: CapturedProcess, facts: Facts) -> CaptureReason | None:
        claim = process.claim
        if claim and not process.threads and self._is_in_force(claim):
            return claim
        if own := self._own_claim(facts, process.start_ticks):
            return own
        if claim and claim.why == "busy" and not self._settings.has_rules:
            last_ns = max(member.ran_at_ns for member in process.attachment.members)
            return claim if time.monotonic_ns() - last_ns < IDLE_RELEASE_NS else None
        if isinstance(process.attachment, CgroupAttachment) and (host := process.attachment.host):
            facts.cgroups = facts.cgroups or host.cgroups
            return self._own_claim(facts, process.start_ticks)
        return None

    def _is_in_force(self, claim: CaptureReason) -> bool:
        if claim.why == "pid":
            return claim.pid in self._settings.pids
        return claim.rule in self._settings.include if claim.rule else not self._settings.has_rules
