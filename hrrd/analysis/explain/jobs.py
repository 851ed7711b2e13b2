"""Explains each job: chooses the time to examine, runs every kind of finding on it, and gives the results."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Iterator, Sequence

from hrrd.analysis.explain.checks import CheckedJob, check_job
from hrrd.analysis.explain.facts import JobFacts
from hrrd.analysis.explain.finding import Finding
from hrrd.analysis.explain.kinds import KINDS
from hrrd.analysis.explain.process_facts import ProcessFacts
from hrrd.analysis.explain.ranking import worst_first
from hrrd.analysis.explain.results import ExaminedJob, Explanation, FindingResult, NotChecked
from hrrd.analysis.hosts import Joining, describe_joining, on_one_clock
from hrrd.analysis.jobs import Member, by_host, job_label, labels_of_job, rank_leaders
from hrrd.analysis.query import SECOND_NS, Query
from hrrd.analysis.wording import describe_end, describe_rank_guesses
from hrrd.archive.format.window import Window, to_datetime
from hrrd.quantities import duration, listed, number_ranges
from hrrd.records import JOB_LABELS

HOUR_NS = 3600 * SECOND_NS
USUAL_NS, LONGEST_NS = 2 * HOUR_NS, 24 * HOUR_NS
OF_ALL_RANKS_NS, _SHORTEST_NS = 128 * HOUR_NS, HOUR_NS // 12
"""The time that is read of all the ranks of several hosts is limited, since their rows stay in memory."""
_LONGEST_STANDSTILL_NS = 128 * HOUR_NS
_MOST_LINES_AT_A_STANDSTILL = 4
_MOST_PIDS_IN_A_COMMAND = _MOST_PATHS_IN_A_COMMAND = 4


def explain_job(query: Query, members: list[Member], kinds: Collection[str] = KINDS) -> Iterator[Explanation]:
    """One for each generation of its ranks."""
    joining = describe_joining(members)
    checked, remarks = _check_its_end(query, on_one_clock(members), kinds)
    for each in checked:
        job, found = each.facts, {finding.kind for finding in each.findings}
        examined = _examined(job, joining, remarks)
        yield Explanation(
            job=examined,
            findings=[_result(query, job, examined["pid"], finding) for finding in worst_first(each.findings)],
            not_checked=[
                NotChecked(kind=kind, job=examined["pid"], reason=each.reasons[kind])
                for kind in kinds
                if kind in each.reasons and kind not in found
            ],
        )


def _check_its_end(query: Query, members: list[Member], kinds: Collection[str]) -> tuple[list[CheckedJob], list[str]]:
    """The last hours of the chosen time. If the job stood still in all of them, it reads back to where it moved."""
    since_ns, until_ns = query.window.bounds(members[0].summary.wall_offset_ns)
    first_ns = max(since_ns, min(member.summary.first_ns for member in members))
    last_ns = min(until_ns, max(member.summary.last_ns for member in members))
    ranks = len({(member.host, member.process.labels["rank"]) for member in rank_leaders(members)})
    length_ns = wanted_ns = USUAL_NS if query.window.since is None else LONGEST_NS
    if len(by_host(members)) > 1:
        length_ns = min(wanted_ns, max(_SHORTEST_NS, OF_ALL_RANKS_NS // max(1, ranks)))
    while True:
        start_ns = max(first_ns, last_ns - length_ns)
        alive = [member for member in members if member.summary.last_ns >= start_ns or member.entry.is_running]
        jobs = check_job(query.narrowed(query.entries, Window(start_ns, query.window.until)), alive, kinds)
        if start_ns == first_ns or length_ns >= _LONGEST_STANDSTILL_NS or not _stands_still(jobs[-1].facts):
            remark = f"With {ranks:,} ranks, only the last {duration(length_ns)} were examined; --until moves that."
            return jobs, [remark] * (start_ns > first_ns and length_ns < wanted_ns)
        length_ns *= 4
        del jobs


def _stands_still(job: JobFacts) -> bool:
    lines = [len(rank.time.by_place()) for rank in job.ranks]
    has_no_loop = any(rank.time.path.any() and not rank.progress for rank in job.ranks)
    return has_no_loop and max(lines) <= _MOST_LINES_AT_A_STANDSTILL


def _examined(job: JobFacts, joining: Joining, remarks: list[str]) -> ExaminedJob:
    first = job.ranks[0].process
    steps = sorted(rank.progress.step_ns for rank in job.ranks if rank.progress)
    first_to_end = min((rank.process for rank in job.ranks), key=lambda process: process.end_ns)
    return ExaminedJob(
        pid=job.processes[0].pid,
        name=first.name,
        labels=labels_of_job(first.member.process.labels),
        pids=[process.pid for process in job.processes],
        ranks=sorted({rank.process.rank for rank in job.ranks if rank.process.rank is not None}),
        rank_pids=[rank.process.pid for rank in job.ranks],
        start_ns=job.start_ns,
        end_ns=job.end_ns,
        wall_offset_ns=job.wall_offset_ns,
        running=job.is_running,
        end=describe_end(first_to_end.end) if first_to_end.end else None,
        step_ns=steps[0] if steps else None,
        hosts=[str(host) for host in job.hosts],
        clock_uncertainty_ns=joining.uncertainty_ns,
        remarks=[*joining.remarks, *remarks, *_remarks_on_ranks(job)],
    )


def _remarks_on_ranks(job: JobFacts) -> Iterator[str]:
    if missing := job.missing_ranks:
        yield f"Of the job's ranks, these were not read: {listed(number_ranges(missing))}."
    yield from describe_rank_guesses(rank.process.member.process.labels for rank in job.ranks)


def _result(query: Query, job: JobFacts, job_pid: int, finding: Finding) -> FindingResult:
    function, file, line = finding.place or (None, None, None)
    return FindingResult(
        kind=finding.kind,
        job=job_pid,
        summary=finding.summary,
        start_ns=finding.start_ns,
        end_ns=finding.end_ns,
        wall_offset_ns=job.wall_offset_ns,
        lost_ns=finding.lost_ns,
        pids=[process.pid for process in finding.culprits],
        ranks=sorted({process.rank for process in finding.culprits if process.rank is not None}),
        hosts=list(dict.fromkeys(str(process.member.host) for process in finding.culprits)),
        function=function,
        file=file,
        line=line,
        is_guess=finding.is_guess,
        evidence=finding.evidence,
        advice=finding.advice,
        command=_command(query.selected.paths, job, finding),
    )


def _command(paths: Sequence[str], job: JobFacts, finding: Finding) -> str:
    """The command that shows a finding's detail. A dump is of all ranks, since those who wait matter too."""

    def moment(time_ns: int) -> str:
        return to_datetime(time_ns + job.wall_offset_ns).replace(tzinfo=None).isoformat(timespec="seconds")

    is_hang = finding.kind == "hang"
    words = ["hrrd", "dump" if finding.detail == "dump" else "report"]
    if is_hang and len(job.hosts) > 1:
        label = job_label([process.member for process in job.processes])
        words += [*_shortened(paths), *(("--label", "=".join(label)) if label else ())]
    else:
        ranks = [rank.process for rank in job.ranks]
        words += _choosing(ranks if is_hang else finding.culprits[:_MOST_PIDS_IN_A_COMMAND] or ranks[:1])
    if is_hang:
        words += ["--at", moment((finding.start_ns + finding.end_ns) // 2)]
    elif finding.detail != "dump":
        words += ["--since", moment(finding.start_ns), "--until", moment(finding.end_ns + SECOND_NS)]
    return shlex.join([*words, *(["--gpu-idle"] if finding.detail == "gpu-idle" else [])])


def _choosing(processes: list[ProcessFacts]) -> list[str]:
    """The archive and the filters for those of the processes that are on the first one's host."""
    first = processes[0].member
    words = [first.entry.root.path]
    if processes[0].shown_host and first.host.name:
        words += ["--label", f"host={first.host}"]
    labels = first.process.labels
    if len(processes) > _MOST_PIDS_IN_A_COMMAND and (key := next((k for k in JOB_LABELS if k in labels), None)):
        return [*words, "--label", f"{key}={labels[key]}"]
    pids = (str(process.pid) for process in processes if process.member.host == first.host)
    return [*words, *(word for pid in pids for word in ("--pid", pid)), "--descendants"]


def _shortened(paths: Sequence[str]) -> Sequence[str]:
    """Many packs in one folder, as a shell's pattern gives them, are named by that folder."""
    folders = {os.path.dirname(path) or "." for path in paths}
    return list(folders) if len(paths) > _MOST_PATHS_IN_A_COMMAND and len(folders) == 1 else paths
