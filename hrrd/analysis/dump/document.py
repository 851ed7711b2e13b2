"""A dump as one JSON document."""

from __future__ import annotations

from hrrd.analysis.dump.groups import group_threads
from hrrd.analysis.dump.results import GroupResult, JobDump, process_result
from hrrd.analysis.results import SCHEMA_VERSION
from hrrd.analysis.stack_frames import StackFrames


def dump_document(dumps: list[JobDump], frames: StackFrames, problems: list[str]) -> dict[str, object]:
    jobs = [[process_result(host, dump, frames) for host, dump in job.processes] for job in dumps]
    groups = [
        GroupResult(
            job=job[0]["pid"],
            kind=group.kind,
            tids=[member.thread["tid"] for member in group.members],
            hosts=[member.process["host"] for member in group.members],
        )
        for job in jobs
        for group in group_threads(job)
    ]
    return {
        "schema_version": SCHEMA_VERSION,
        "processes": [process for job in jobs for process in job],
        "groups": groups,
        "problems": problems,
        "remarks": [remark for job in dumps for remark in job.remarks],
    }
