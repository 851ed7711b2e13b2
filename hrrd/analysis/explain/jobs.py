"""Explains each job: chooses the time to examine, runs every kind of finding on it, and gives the results."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator

from hrrd.analysis.explain.facts import JobFacts, read_job
from hrrd.analysis.explain.finding import CannotCheckError, Finding
from hrrd.analysis.explain.kinds import KINDS
from hrrd.analysis.explain.ranking import worst_first
from hrrd.analysis.explain.results import ExaminedJob, Explanation, FindingResult, NotChecked
from hrrd.analysis.jobs import Member
from hrrd.analysis.query import SECOND_NS, Query
from hrrd.analysis.wording import describe_end
from hrrd.archive.format.window import Window, to_datetime
from hrrd.records import JOB_LABELS

HOUR_NS = 3600 * SECOND_NS
USUAL_NS, LONGEST_NS = 2 * HOUR_NS, 24 * HOUR_NS
_LONGEST_STANDSTILL_NS = 128 * HOUR_NS
_MOST_LINES_AT_A_STANDSTILL = 4
_MOST_PIDS_IN_A_COMMAND = 4


def explain_job(query: Query, members: list[Member], kinds: Collection[str] = KINDS) -> Iterator[Explanation]:
    """One for each generation of its ranks."""
    for job in _read_its_end(query, members):
        findings, not_checked, examined = [], [], _examined(job)
        for kind in kinds:
            try:
                for finding in KINDS[kind](job):
                    findings.append(finding)  # those that come before the error count
            except CannotCheckError as error:
                not_checked.append(NotChecked(kind=kind, job=examined["pid"], reason=str(error)))
        found = {finding.kind for finding in findings}
        yield Explanation(
            job=examined,
            findings=[_result(job, examined["pid"], finding) for finding in worst_first(findings)],
            not_checked=[each for each in not_checked if each["kind"] not in found],
        )


def _read_its_end(query: Query, members: list[Member]) -> list[JobFacts]:
    """The last hours of the chosen time. If the job stood still in all of them, it reads back to where it moved."""
    since_ns, until_ns = query.window.bounds(members[0].summary.wall_offset_ns)
    first_ns = max(since_ns, min(member.summary.first_ns for member in members))
    last_ns = min(until_ns, max(member.summary.last_ns for member in members))
    length_ns = USUAL_NS if query.window.since is None else LONGEST_NS
    while True:
        start_ns = max(first_ns, last_ns - length_ns)
        alive = [member for member in members if member.summary.last_ns >= start_ns or member.entry.is_being_written]
        jobs = list(read_job(query.narrowed(query.entries, Window(start_ns, query.window.until)), alive))
        if start_ns == first_ns or length_ns >= _LONGEST_STANDSTILL_NS or not _stands_still(jobs[-1]):
            return jobs
        length_ns *= 4


def _stands_still(job: JobFacts) -> bool:
    lines = [len(rank.time.by_place()) for rank in job.ranks]
    has_no_loop = any(rank.time.path.any() and not rank.progress for rank in job.ranks)
    return has_no_loop and max(lines) <= _MOST_LINES_AT_A_STANDSTILL


def _examined(job: JobFacts) -> ExaminedJob:
    first = job.ranks[0].process
    steps = sorted(rank.progress.step_ns for rank in job.ranks if rank.progress)
    first_to_end = min((rank.process for rank in job.ranks), key=lambda process: process.end_ns)
    return ExaminedJob(
        pid=job.processes[0].pid,
        name=first.name,
        labels={key: value for key, value in first.member.process.labels.items() if not key.endswith("rank")},
        pids=[process.pid for process in job.processes],
        ranks=sorted({rank.process.rank for rank in job.ranks if rank.process.rank is not None}),
        rank_pids=[rank.process.pid for rank in job.ranks],
        start_ns=job.start_ns,
        end_ns=job.end_ns,
        wall_offset_ns=job.wall_offset_ns,
        running=job.is_running,
        end=describe_end(first_to_end.end) if first_to_end.end else None,
        step_ns=steps[0] if steps else None,
    )


def _result(job: JobFacts, job_pid: int, finding: Finding) -> FindingResult:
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
        function=function,
        file=file,
        line=line,
        is_guess=finding.is_guess,
        evidence=finding.evidence,
        advice=finding.advice,
        command=_command(job, finding),
    )


def _command(job: JobFacts, finding: Finding) -> str:
    """The command that shows a finding's detail. A dump is of all ranks, since those who wait matter too."""

    def moment(time_ns: int) -> str:
        return to_datetime(time_ns + job.wall_offset_ns).replace(tzinfo=None).isoformat(timespec="seconds")

    ranks = [rank.process for rank in job.ranks]
    is_hang = finding.kind == "hang"
    processes = ranks if is_hang else finding.culprits[:_MOST_PIDS_IN_A_COMMAND] or ranks[:1]
    words = ["hrrd", "dump" if finding.detail == "dump" else "report", processes[0].member.entry.root.path]
    labels = ranks[0].member.process.labels
    if len(processes) > _MOST_PIDS_IN_A_COMMAND and (key := next((k for k in JOB_LABELS if k in labels), None)):
        words += ["--label", f"{key}={labels[key]}"]
    else:
        words += [*(word for process in processes for word in ("--pid", str(process.pid))), "--descendants"]
    if is_hang:
        words += ["--at", moment((finding.start_ns + finding.end_ns) // 2)]
    elif finding.detail != "dump":
        words += ["--since", moment(finding.start_ns), "--until", moment(finding.end_ns + SECOND_NS)]
    return shlex.join([*words, *(["--gpu-idle"] if finding.detail == "gpu-idle" else [])])
