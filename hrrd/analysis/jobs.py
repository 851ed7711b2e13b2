"""Groups processes into jobs: a process with its descendants, or several that were launched together."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from hrrd.archive.format.summary import Summary
from hrrd.archive.read.listing import Entry, Host, children_of, hosts_of
from hrrd.records import (
    JOB_LABEL,
    RANK_GUESS_LABEL,
    SLURM_JOB_LABEL,
    SLURM_SLUID_LABEL,
    WORLD_SIZE_LABEL,
    ProcessInfo,
    job_key,
)

_SAME_ON_EVERY_HOST = (JOB_LABEL, SLURM_JOB_LABEL, SLURM_SLUID_LABEL)
_OF_ONE_HOST = re.compile(r"@[0-9a-f]{8}$")  # how a job is named whose master's address is a loopback one


@dataclass(eq=False)
class Member:
    """One process of a job, with its descendants."""

    entry: Entry
    process: ProcessInfo
    host: Host
    children: list[Member] = field(default_factory=list)

    @property
    def summary(self) -> Summary:
        assert self.entry.summary
        return self.entry.summary


def with_descendants(members: Iterable[Member], without: Iterable[Member] = ()) -> list[Member]:
    """The descent stops at each of `without`."""
    found = list(members)
    seen = {*found, *without}
    for member in found:
        new = [child for child in member.children if child not in seen]
        seen.update(new)
        found += new
    return found


def find_jobs(entries: list[Entry]) -> list[list[Member]]:
    """Each job starts with its oldest process, and may span hosts."""
    parts = jobs_on_each_host(entries)
    jobs = _merged(parts, _with_one_label(parts))
    return _merged(jobs, _with_ranks_that_fit(jobs))


def jobs_on_each_host(entries: list[Entry]) -> list[list[Member]]:
    hosts = hosts_of(entries)
    members = {at: Member(entry, entry.summary.process, hosts[at]) for at, entry in enumerate(entries) if entry.summary}
    for parent, children in children_of(entries).items():
        members[parent].children = [members[child] for child in children]
    have_parents = {child for member in members.values() for child in member.children}
    roots: dict[Hashable, list[Member]] = defaultdict(list)
    for member in members.values():
        if member not in have_parents:
            roots[member.host, job_key(member.process)].append(member)
    return [with_descendants(group) for group in roots.values()]


def by_host(job: list[Member]) -> list[list[Member]]:
    parts: dict[Host, list[Member]] = defaultdict(list)
    for member in job:
        parts[member.host].append(member)
    return list(parts.values())


def job_label(job: list[Member]) -> tuple[str, str] | None:
    """The label that the job has on all its hosts."""
    shared = set.intersection(*map(_job_labels, by_host(job)))
    return min(shared, default=None)


def _job_labels(job: list[Member]) -> set[tuple[str, str]]:
    """One Slurm job can run several launches at once, so its number counts only where there is nothing finer."""
    for key in _SAME_ON_EVERY_HOST:
        if found := {(key, member.process.labels[key]) for member in job if key in member.process.labels}:
            return found
    return set()


def _wall_span(job: list[Member]) -> tuple[int, int]:
    ends = (member.entry.known_until_ns + member.summary.wall_offset_ns for member in job)
    return min(member.summary.wall_span[0] for member in job), max(ends)


def _with_one_label(parts: list[list[Member]]) -> Iterator[tuple[int, int]]:
    """The positions of parts that ran at the same time under one job's label."""
    by_label: dict[tuple[str, str], list[tuple[int, int, int]]] = defaultdict(list)
    for at, part in enumerate(parts):
        for label in _job_labels(part):
            by_label[label].append((*_wall_span(part), at))
    for spans in by_label.values():
        first, reached_ns = 0, -1
        for start_ns, end_ns, at in sorted(spans):
            if start_ns > reached_ns:
                first = at
            reached_ns = max(reached_ns, end_ns)
            yield first, at


@dataclass
class _RankSet:
    """Ranks that may be one job's, with the position of the first part that has any."""

    first: int
    end_ns: int
    ranks: set[str]
    hosts: set[Host]
    is_named: bool
    """Whether it has a job's label that other hosts could have too."""

    def fits(self, other: _RankSet) -> bool:
        is_apart = self.ranks.isdisjoint(other.ranks) and self.hosts.isdisjoint(other.hosts)
        return is_apart and not (self.is_named and other.is_named)

    def add(self, other: _RankSet) -> None:
        self.ranks |= other.ranks
        self.hosts |= other.hosts
        self.end_ns, self.is_named = max(self.end_ns, other.end_ns), self.is_named or other.is_named


def _with_ranks_that_fit(jobs: list[list[Member]]) -> Iterator[tuple[int, int]]:
    """Where labels do not tell: parts on different hosts that ran one script at one time, with no rank in common."""
    alike: dict[Hashable, list[_RankSet]] = defaultdict(list)
    for at, job in enumerate(jobs):
        if not (leaders := [member for member in rank_leaders(job) if RANK_GUESS_LABEL not in member.process.labels]):
            continue
        process, (start_ns, end_ns) = leaders[0].process, _wall_span(job)
        is_named = any(not _OF_ONE_HOST.search(value) for _, value in _job_labels(job))
        ranks, hosts = {member.process.labels["rank"] for member in leaders}, {member.host for member in job}
        part = _RankSet(at, end_ns, ranks, hosts, is_named)
        sets = alike[process.script or process.comm, process.uid, process.labels.get(WORLD_SIZE_LABEL)]
        sets[:] = [each for each in sets if each.end_ns >= start_ns]
        if found := next(filter(part.fits, sets), None):
            found.add(part)
            yield found.first, at
        else:
            sets.append(part)


def _merged(parts: list[list[Member]], links: Iterable[tuple[int, int]]) -> list[list[Member]]:
    """Joins the parts that are linked, directly or through others, and keeps their order."""
    leaders = list(range(len(parts)))

    def leader_of(at: int) -> int:
        while leaders[at] != at:
            at = leaders[at]
        return at

    for link in links:
        first, second = sorted(map(leader_of, link))
        leaders[second] = first
    jobs: dict[int, list[Member]] = defaultdict(list)
    for at, part in enumerate(parts):
        jobs[leader_of(at)] += part
    return list(jobs.values())


def recent_jobs(jobs: list[list[Member]], within_ns: int) -> list[list[Member]]:
    """Those that still run, or ended at most so long before the last one did."""
    ends = [max(member.summary.wall_span[1] for member in job) for job in jobs]
    since_ns = max(ends, default=0) - within_ns
    return [job for job, end_ns in zip(jobs, ends, strict=True) if end_ns >= since_ns or is_running(job)]


def is_running(members: Iterable[Member]) -> bool:
    return any(member.entry.is_running for member in members)


def rank_leaders(job: list[Member]) -> list[Member]:
    """The processes that have a rank which their parents do not, oldest first. A rank's workers have it too."""
    parents = {child: member.process.labels.get("rank") for member in job for child in member.children}
    leaders = (member for member in job if member.process.labels.get("rank") not in (None, "", parents.get(member)))
    return sorted(leaders, key=lambda member: member.summary.wall_span[0])


def labels_of_job(labels: dict[str, str]) -> dict[str, str]:
    """A process's labels, without those that tell one rank from another."""
    return {key: value for key, value in labels.items() if not key.endswith("rank") and key != RANK_GUESS_LABEL}
