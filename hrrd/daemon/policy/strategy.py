"""Chooses how each family is measured, and changes that when it outgrows a budget. docs/serve.md has the ladder."""

from __future__ import annotations

import errno
import logging
import time
from dataclasses import replace

from hrrd.capture.events.event_set import MAX_EVENTS, SAMPLING_SHARE, Attachment
from hrrd.capture.events.plan import Plan
from hrrd.capture.output.metadata import Describer
from hrrd.capture.planner import Planner
from hrrd.capture.recorder import Recorder
from hrrd.capture.strategies.cgroup import CgroupAttachment
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.config.capture import CaptureOptions
from hrrd.config.settings import Settings
from hrrd.daemon.policy.choice import StrategyChoice
from hrrd.daemon.policy.family import Family, holds_us
from hrrd.daemon.policy.throttle import CpuThrottle
from hrrd.discovery.poller import Poller
from hrrd.discovery.rules import CaptureReason, Rule
from hrrd.errors import PerfError
from hrrd.host.cgroups import Cgroup, perf_path
from hrrd.host.procfs import Stat
from hrrd.records import gap

log = logging.getLogger(__name__)

MAX_EVENTS_FOR_A_THREAD = 128  # each costs a new thread about 3 us
_CHURN_A_SECOND = 5
_REVIEW_EVERY_S = 2.5
_RETRY_AFTER_S = 600
_PAUSED = "hrrd is paused"


class StrategyPolicy:
    def __init__(self, recorder: Recorder, describer: Describer, planner: Planner, settings: Settings) -> None:
        self.settings = settings
        self.throttle = CpuThrottle()
        self.events = 0
        self.paused_ns: int | None = None
        self._recorder, self._describer, self._planner = recorder, describer, planner
        self._choices: dict[Attachment, StrategyChoice] = {}
        self._refused_cgroups: dict[Cgroup, str] = {}
        self._reviewed_s = time.monotonic()

    def attach(self, stat: Stat, claim: CaptureReason, poller: Poller, *, uses_gpu: bool) -> CapturedProcess:
        """Capture a process and its descendants in the best way that fits. Raises PerfError if it is gone."""
        stats = [stat, *(child for child in poller.descendants(stat) if child.pid not in self._recorder.processes)]
        family = Family([s.pid for s in stats], sum(s.thread_count for s in stats), claim.rule, uses_gpu)
        choice = self._joinable(stat, claim) or self._choose(family)
        try:
            process = self._recorder.attach(stat, choice.attachment, poller.descendants)
        except PerfError as error:
            if error.errno == errno.ESRCH or not choice.attachment.plan.inherits:
                raise
            choice = self._make(choice.wanted, "procfs", error.reason)
            process = self._recorder.attach(stat, choice.attachment, poller.descendants)
        self.events += len(stats) * choice.attachment.events_for_a_thread * choice.attachment.plan.inherits
        process.claim, process.uses_gpu = claim, uses_gpu
        self._tell(choice, [self._recorder.processes.get(pid, process) for pid in family.pids])
        return process

    def take_cgroup(self, cgroup: Cgroup, rule: Rule) -> None:
        """Capture all that runs in a cgroup, unless that is done already or cannot be."""
        wanted = self._wanted(rule, uses_gpu=False)
        if (
            wanted.strategy not in ("auto", "cgroup")
            or self._whole_holding(cgroup.path)
            or holds_us(cgroup, self._describer)
        ):
            return
        if choice := self._on_cgroup(wanted, cgroup, None, whole=True):
            choice.whole_rule = rule
            self._move([p for p in self._recorder.processes.values() if cgroup.holds(perf_path(p.cgroups))], choice)

    def pause(self, paused: bool) -> None:
        if paused == (self.paused_ns is not None):
            return
        now_ns, since_ns = time.monotonic_ns(), self.paused_ns
        for process in self._recorder.processes.values() if since_ns else ():
            process.batch.notes.append(gap(max(since_ns or 0, process.start_ns), now_ns, "hrrd was paused"))
        self.paused_ns = now_ns if paused else None
        self.review(now=True)

    def review(self, *, now: bool = False) -> None:
        """Compare each family with what is wanted and what fits. GPU users go first, and so get the room."""
        now_s = time.monotonic()
        if not now and now_s - self._reviewed_s < _REVIEW_EVERY_S:
            return
        elapsed_s, self._reviewed_s = max(now_s - self._reviewed_s, 1.0), now_s
        self._adopt_reopened()
        self.events = sum(attachment.events for attachment in self._choices)
        families = [(choice, self._family_of(choice)) for choice in self._choices.values()]
        for choice, family in sorted(families, key=lambda pair: not pair[1].uses_gpu):
            try:
                if not choice.attachment.is_closed:
                    self._review(choice, family, elapsed_s)
            except PerfError as error:
                log.warning("The way in which process %s is captured cannot be changed: %s", family.pids[:1], error)
        self._refused_cgroups = {cgroup: why for cgroup, why in self._refused_cgroups.items() if cgroup.exists()}

    def _adopt_reopened(self) -> None:
        """The recorder replaces attachments itself when a CPU comes online."""
        for choice in self._choices.values():
            while choice.attachment.successor:
                choice.attachment, choice.births = choice.attachment.successor, 0
        self._choices = {c.attachment: c for c in self._choices.values() if not c.attachment.is_closed}

    def _review(self, choice: StrategyChoice, family: Family, elapsed_s: float) -> None:
        attachment, members = choice.attachment, list(choice.attachment.members)
        wanted = self._wanted(family.rule, uses_gpu=family.uses_gpu)
        births, choice.births = attachment.births - choice.births, attachment.births
        attachment.max_events = min(MAX_EVENTS, max(0, self.settings.max_events - self.events + attachment.events))
        if choice.whole_rule:
            if choice.whole_rule not in self.settings.include or wanted.strategy not in ("auto", "cgroup"):
                attachment.close()
                self._move_each(members)
            elif wanted != choice.wanted:
                choice.wanted = wanted
                self._recorder.reopen(attachment, self._planner.plan(wanted, "cgroup"))
                self._adopt_reopened()
                return
        elif all(process.is_ignored for process in members):
            if members:
                self._recorder.release(attachment)
        elif wanted != choice.wanted or self._has_outgrown(choice, family):
            self._move(members, self._choose(family, leaving=attachment))
        elif attachment.plan.inherits and wanted.strategy == "auto" and births / elapsed_s >= _CHURN_A_SECOND:
            cgroup = family.cgroup(self._describer)
            why = "it starts many threads or processes, and those are too short-lived for events of their own"
            if better := cgroup and self._on_cgroup(wanted, cgroup, why):
                self._move(members, better)
        if isinstance(attachment, CgroupAttachment) and not attachment.is_closed:
            self._move_each([p for p in members if p.cgroups and not attachment.cgroup.holds(perf_path(p.cgroups))])
        self._tell(choice, [process for process in members if process.attachment is attachment], quietly=True)

    def _has_outgrown(self, choice: StrategyChoice, family: Family) -> bool:
        attachment = choice.attachment
        if choice.wanted.strategy != "auto":
            return False
        if attachment.plan.inherits:
            is_short = any("threads" in process.sources for process in attachment.members)
            return is_short or attachment.events > attachment.max_events
        is_due = attachment.plan.is_polled and time.monotonic() - choice.made_s > _RETRY_AFTER_S
        if is_due:
            choice.made_s = time.monotonic()
        return is_due and (
            not attachment.plan.samples
            or not self._why_not_inherited(self._planner.plan(choice.wanted), family.threads)
        )

    def _wanted(self, rule: Rule | None, *, uses_gpu: bool) -> CaptureOptions:
        options = self.settings.options_for(rule)
        if self.paused_ns is not None or self._planner.refusal:
            return replace(options, strategy="procfs", off_cpu=False)
        options = replace(options, off_cpu=uses_gpu if options.off_cpu is None else options.off_cpu)
        return self.throttle.apply(options, uses_gpu=uses_gpu)

    def _family_of(self, choice: StrategyChoice, members: list[CapturedProcess] | None = None) -> Family:
        members = list(choice.attachment.members) if members is None else members
        rule = choice.whole_rule or next((p.claim.rule for p in members if p.claim and not p.is_ignored), None)
        threads = sum(len(process.threads) for process in members)
        return Family([p.pid for p in members], threads, rule, any(process.uses_gpu for process in members))

    def _choose(self, family: Family, leaving: Attachment | None = None) -> StrategyChoice:
        wanted = self._wanted(family.rule, uses_gpu=family.uses_gpu)
        why = _PAUSED if self.paused_ns is not None else self._planner.refusal
        if wanted.strategy not in ("auto", "cgroup"):
            is_thinned = wanted.strategy != self.settings.options_for(family.rule).strategy
            return self._make(wanted, wanted.strategy, why or ("hrrd is above max_cpu" if is_thinned else None))
        if wanted.strategy == "auto":
            plan = self._planner.plan(wanted)
            self.events -= leaving.events if leaving else 0
            if family.uses_gpu:
                self._make_room(plan, family.threads, leaving)
            if not (why := self._why_not_inherited(plan, family.threads)):
                return self._make(wanted, "auto", None)
        cgroup = family.cgroup(self._describer)
        if choice := cgroup and self._on_cgroup(wanted, cgroup, why):
            return choice
        why = why or (cgroup and self._refused_cgroups.get(cgroup)) or "it has no cgroup of its own"
        return self._make(wanted, "threads", why)

    def _why_not_inherited(self, plan: Plan, threads: int) -> str | None:
        each = plan.event_count(self._recorder.cpus)
        if each > MAX_EVENTS_FOR_A_THREAD:
            return f"on {len(self._recorder.cpus)} CPUs, inherited events would slow every thread that it starts"
        if threads * each > MAX_EVENTS:
            return f"its threads would need more than {MAX_EVENTS} kernel events"
        return self._why_no_room(threads * each)

    def _why_no_room(self, events: int) -> str | None:
        if self.events + events > self.settings.max_events:
            return f"the budget of {self.settings.max_events} kernel events is used up; raise max_events"
        descriptors = self._recorder.descriptors
        return None if descriptors.has_room(events, SAMPLING_SHARE) else descriptors.problem

    def _make_room(self, plan: Plan, threads: int, leaving: Attachment | None) -> None:
        """For a GPU user, the others are only counted, the largest first."""
        each = plan.event_count(self._recorder.cpus)
        needed = each * threads if each <= MAX_EVENTS_FOR_A_THREAD and each * threads <= MAX_EVENTS else each
        others = [c for c in self._choices.values() if c.attachment.events and c.attachment is not leaving]
        for choice in sorted(others, key=lambda choice: -choice.attachment.events):
            if not (why := self._why_no_room(needed)):
                return
            if not choice.whole_rule and not choice.attachment.is_closed and not self._family_of(choice).uses_gpu:
                self.events -= choice.attachment.events
                counting = self._make(choice.wanted, "counting", f"GPU users come first, and {why}")
                self._move(list(choice.attachment.members), counting)

    def _on_cgroup(
        self, wanted: CaptureOptions, cgroup: Cgroup, why: str | None, *, whole: bool = False
    ) -> StrategyChoice | None:
        for choice, known in self._on_cgroups():
            if known == cgroup and choice.wanted == wanted and not whole:
                return choice
        if cgroup in self._refused_cgroups:
            return None
        try:
            plan = self._planner.plan(wanted, "cgroup")
            if self._why_no_room(plan.event_count(self._recorder.cpus)):
                return None
            attachment = self._recorder.new_attachment(plan, cgroup, whole=whole)
        except PerfError as error:
            self._refused_cgroups[cgroup] = error.reason
            log.warning("The processes in %s are captured one by one: %s", cgroup.path, error)
            return None
        self.events += attachment.events
        return self._remember(attachment, wanted, why)

    def _on_cgroups(self) -> list[tuple[StrategyChoice, Cgroup]]:
        pairs = ((choice, choice.attachment) for choice in self._choices.values())
        return [(choice, a.cgroup) for choice, a in pairs if isinstance(a, CgroupAttachment) and not a.is_closed]

    def _whole_holding(self, path: str) -> StrategyChoice | None:
        return next((c for c, at in self._on_cgroups() if c.whole_rule and at.holds(path) and at.exists()), None)

    def _joinable(self, stat: Stat, claim: CaptureReason) -> StrategyChoice | None:
        """The events that already reach a process, or are its parent's and cost nothing more."""
        self._adopt_reopened()
        if choice := self._whole_holding(perf_path(self._describer.procfs.cgroups(stat.pid))):
            return choice
        parent = self._recorder.processes.get(stat.parent_pid)
        return self._choices.get(parent.attachment) if parent and parent.claim == claim else None

    def _make(self, wanted: CaptureOptions, strategy: str, why: str | None) -> StrategyChoice:
        try:
            attachment = self._recorder.new_attachment(self._planner.plan(wanted, strategy))
        except PerfError as error:  # no ring could be had
            return self._make(wanted, "counting" if strategy != "counting" else "procfs", error.reason)
        attachment.max_events = min(MAX_EVENTS, max(0, self.settings.max_events - self.events))
        return self._remember(attachment, wanted, why)

    def _remember(self, attachment: Attachment, wanted: CaptureOptions, why: str | None) -> StrategyChoice:
        self._choices[attachment] = StrategyChoice(attachment, wanted, why, time.monotonic())
        return self._choices[attachment]

    def _move(self, processes: list[CapturedProcess], choice: StrategyChoice) -> None:
        if processes:
            self._recorder.move(processes, choice.attachment)
            self.events += choice.attachment.events * choice.attachment.plan.inherits
            self._tell(choice, processes)

    def _move_each(self, processes: list[CapturedProcess]) -> None:
        """Out of a cgroup's events, a family for each claim."""
        by_claim: dict[CaptureReason | None, list[CapturedProcess]] = {}
        for process in processes:
            by_claim.setdefault(process.claim, []).append(process)
        for claim, members in by_claim.items():
            pids, threads = [p.pid for p in members], sum(len(p.threads) for p in members)
            family = Family(pids, threads, claim and claim.rule, any(p.uses_gpu for p in members))
            self._move(members, self._choose(family))

    def _tell(self, choice: StrategyChoice, processes: list[CapturedProcess], *, quietly: bool = False) -> None:
        usual = self.settings.options_for(self._family_of(choice).rule)
        choice.tell(processes, usual, quietly=quietly or choice.why in (None, _PAUSED, self._planner.refusal))
