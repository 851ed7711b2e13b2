"""Runs the kinds of finding on a job: most on each host alone, and the rest on all hosts' ranks together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from hrrd.analysis.call_paths import CallPaths
from hrrd.analysis.explain.facts import JobFacts, Leader, by_generation, read_job
from hrrd.analysis.explain.finding import CannotCheckError, Finding
from hrrd.analysis.explain.kinds import KINDS, OF_THE_WHOLE_JOB
from hrrd.analysis.hosts import map_hosts
from hrrd.analysis.jobs import Member, by_host
from hrrd.analysis.query import Query
from hrrd.archive.format.segment import Ints
from hrrd.quantities import listed


@dataclass
class CheckedJob:
    """A job's facts with what was found in them, and for each kind that could not be looked for, the reason."""

    facts: JobFacts
    findings: list[Finding] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)

    def check(self, kinds: Iterable[str]) -> CheckedJob:
        for kind in kinds:
            try:
                for finding in KINDS[kind](self.facts):
                    self.findings.append(finding)  # those that come before the error count
            except CannotCheckError as error:
                self.reasons[kind] = str(error)
        return self


def check_job(query: Query, members: list[Member], kinds: Collection[str]) -> list[CheckedJob]:
    """One for each generation of its ranks. The members must be on one clock."""
    if len(by_host(members)) == 1:
        return [CheckedJob(facts).check(kinds) for facts in read_job(query, members)]

    def check_host(query: Query, members: list[Member]) -> list[CheckedJob]:
        own_kinds = [kind for kind in kinds if kind not in OF_THE_WHOLE_JOB]
        parts = [CheckedJob(facts).check(own_kinds) for facts in read_job(query, members)]
        for part in parts:
            for process in part.facts.processes:
                process.shrink([rank.tid for rank in part.facts.ranks if rank.process is process])
        return parts

    paths, parts, leaders = CallPaths(), [], []
    for of_host in map_hosts(query, members, check_host):
        numbers = paths.add_all(of_host[0].facts.paths)
        for part in of_host:
            for process in part.facts.processes:
                process.move_to(paths, numbers)
            leaders += [_renumbered(rank, numbers) for rank in part.facts.ranks]
        parts += of_host
    # A host that runs only the launcher has no rank, and its busiest process must not pass for one.
    numbered = [leader for leader in leaders if leader.process.rank is not None]
    leaders = numbered or [leader for leader in leaders if leader.progress] or leaders
    processes = [process for part in parts for process in part.facts.processes]
    jobs = (_with_results_of_hosts(facts, parts) for facts in by_generation(processes, leaders, ""))
    return [job.check(kind for kind in kinds if kind in OF_THE_WHOLE_JOB) for job in jobs]


def _renumbered(leader: Leader, numbers: Ints) -> Leader:
    if progress := leader.progress:
        progress = progress._replace(pauses=[each._replace(loop=int(numbers[each.loop])) for each in progress.pauses])
    return Leader(leader.process, leader.descendants, leader.tid, progress, leader.gpu)


def _with_results_of_hosts(facts: JobFacts, parts: list[CheckedJob]) -> CheckedJob:
    leading = {rank.process for rank in facts.ranks}
    parts = [part for part in parts if any(rank.process in leading for rank in part.facts.ranks)]
    hosts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        for kind, reason in part.reasons.items():
            hosts[kind][reason].append(str(part.facts.hosts[0]))
    reasons = {
        kind: "; ".join(why if len(names) == len(parts) else f"on {listed(names)}, {why}" for why, names in its.items())
        for kind, its in hosts.items()
    }
    return CheckedJob(facts, [finding for part in parts for finding in part.findings], reasons)
