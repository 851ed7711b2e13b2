"""Groups processes into jobs: a process with its descendants, or several that were launched together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from hrrd.archive.format.summary import Summary
from hrrd.archive.read.listing import Entry, children_of
from hrrd.records import ProcessInfo, job_key


@dataclass(eq=False)
class Member:
    """One process of a job, with its descendants."""

    entry: Entry
    process: ProcessInfo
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
    """Each job starts with its oldest process."""
    members = {at: Member(entry, entry.summary.process) for at, entry in enumerate(entries) if entry.summary}
    for parent, children in children_of(entries).items():
        members[parent].children = [members[child] for child in children]
    have_parents = {child for member in members.values() for child in member.children}
    roots: dict[Hashable, list[Member]] = defaultdict(list)
    for member in members.values():
        if member not in have_parents:
            roots[member.process.id.boot_id, job_key(member.process)].append(member)
    return [with_descendants(group) for group in roots.values()]


def recent_jobs(jobs: list[list[Member]], within_ns: int) -> list[list[Member]]:
    """Those that still run, or ended at most so long before the last one did."""
    ends = [max(member.summary.last_ns + member.summary.wall_offset_ns for member in job) for job in jobs]
    since_ns = max(ends, default=0) - within_ns
    return [job for job, end_ns in zip(jobs, ends, strict=True) if end_ns >= since_ns or is_running(job)]


def is_running(members: Iterable[Member]) -> bool:
    return any(member.entry.is_being_written for member in members)


def rank_leaders(job: list[Member]) -> list[Member]:
    """The processes that have a rank which their parents do not, oldest first. A rank's workers have it too."""
    parents = {child: member.process.labels.get("rank") for member in job for child in member.children}
    leaders = (member for member in job if member.process.labels.get("rank") not in (None, "", parents.get(member)))
    return sorted(leaders, key=lambda member: member.summary.first_ns)
