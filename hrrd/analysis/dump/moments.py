"""Chooses the jobs of an archive to dump, and for each the moment: the one asked for, or else just before its end."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from hrrd.analysis.dump.nearest_rows import dump_process
from hrrd.analysis.dump.results import JobDump
from hrrd.analysis.hosts import describe_joining, map_hosts, on_one_clock
from hrrd.analysis.jobs import Member, is_running, rank_leaders
from hrrd.analysis.query import SECOND_NS, Query
from hrrd.archive.format.segment import Segment
from hrrd.archive.format.window import Window, to_wall_ns
from hrrd.quantities import listed
from hrrd.records import PYTHON_PREFIX, ProcessDump, is_own_code

RECENT_NS = 300 * SECOND_NS
_PACKED_WITHIN_NS = 3 * SECOND_NS
_RANKS_END_WITHIN_NS, _SHUTDOWN_NS = 60 * SECOND_NS, 5 * SECOND_NS


def dump_jobs(query: Query, jobs: list[list[Member]], at: datetime | None) -> Iterator[JobDump]:
    """With `at`, the jobs that did not run then are left out."""
    for job in jobs:
        if (dump := _dump_job(query, job, at)).processes:
            yield dump


def _dump_job(query: Query, job: list[Member], at: datetime | None) -> JobDump:
    remarks = describe_joining(job).remarks
    job = on_one_clock(job)
    moments = _moments_at(job, at) if at else _last_moments(query, job)

    def dump_host(query: Query, members: list[Member]) -> list[tuple[str, ProcessDump]]:
        dumps = (dump_process(query, member.entry, moments[member]) for member in members)
        return [(str(members[0].host), dump) for dump in dumps if dump and (dump.threads or len(moments) == 1)]

    processes = [each for of_host in map_hosts(query, list(moments), dump_host) for each in of_host]
    if unrecorded := {str(member.host) for member in rank_leaders(job)} - {host for host, _ in processes}:
        remarks.append(f"The ranks on {listed(sorted(unrecorded))} were not recorded at that moment.")
    return JobDump(processes, remarks)


def _moments_at(job: list[Member], at: datetime) -> dict[Member, int | None]:
    moments = {member: to_wall_ns(at) - member.summary.wall_offset_ns for member in job}
    return {member: moment_ns for member, moment_ns in moments.items() if _was_alive(member, moment_ns)}


def _was_alive(member: Member, moment_ns: int) -> bool:
    entry = member.entry
    last_ns = entry.known_until_ns + _PACKED_WITHIN_NS * entry.is_running
    return member.summary.first_ns <= moment_ns and (moment_ns <= last_ns or entry.is_being_written)


def _last_moments(query: Query, job: list[Member]) -> dict[Member, int | None]:
    """When one rank dies, the others soon follow, and only the moment before tells what they were doing."""
    leading = _leading(job)
    end_ns = max(member.summary.last_ns for member in leading)
    ended = [
        member
        for member in job
        if not member.entry.is_running
        and end_ns - member.summary.last_ns <= (_RANKS_END_WITHIN_NS if member in leading else _SHUTDOWN_NS)
        and (member in leading or (member.summary.end or {}).get("signal") not in (None, signal.SIGPIPE))
    ]

    def of_host(query: Query, members: list[Member]) -> dict[Member, tuple[int, bool]]:
        return {member: _last_activity(query, member) for member in members}

    last = {member: activity for found in map_hosts(query, ended, of_host) for member, activity in found.items()}
    if is_running(leading):
        alive: dict[Member, int | None] = {member: None for member in job if member.entry.is_running}
        return alive | {member: time_ns for member, (time_ns, _) in last.items()}
    crashes = {member: time_ns for member, (time_ns, has_crashed) in last.items() if has_crashed}
    moment_ns = min(crashes.values() or (time_ns for time_ns, _ in last.values()))
    return {
        member: crashes.get(member, moment_ns) for member in job if member in crashes or _was_alive(member, moment_ns)
    }


def _leading(job: list[Member]) -> list[Member]:
    """The last process of each rank, without its workers, or else the job's first processes."""
    ranks = {(member.host, member.process.labels["rank"]): member for member in rank_leaders(job)}
    children = {child for member in job for child in member.children}
    return list(ranks.values()) or [member for member in job if member not in children]


def _last_activity(query: Query, member: Member) -> tuple[int, bool]:
    """When it crashed, or else was last seen in the user's own code, or else outside the kernel's teardown."""
    summary = member.summary
    in_own_code = outside_kernel = 0
    for segment in query.narrowed([member.entry], Window(summary.last_ns - _SHUTDOWN_NS)).segments():
        if crash := segment.crash():
            return crash.time_ns, True
        runs_own_code, has_user_frames = _runs_own_code(segment), segment.definitions.innermost_user > 0
        for rows in (segment.samples, segment.waits, segment.snapshots):
            in_own_code = int(rows.time_ns[runs_own_code[rows.stack]].max(initial=in_own_code))
            outside_kernel = int(rows.time_ns[has_user_frames[rows.stack]].max(initial=outside_kernel))
    return max(summary.first_ns, (in_own_code or outside_kernel or summary.last_ns) - 1), False


def _runs_own_code(segment: Segment) -> NDArray[np.bool_]:
    """For each of the segment's stacks."""
    definitions = segment.definitions
    own = [
        number
        for number, (_, name) in definitions.functions.items()
        if name and name.startswith(PYTHON_PREFIX) and is_own_code(name.removeprefix(PYTHON_PREFIX).partition(":")[2])
    ]
    return definitions.nearest_with(np.isin(definitions.frame_function, own)) > 0
