"""A dump as one JSON document."""

from __future__ import annotations

from hrrd.analysis.dump.groups import group_threads
from hrrd.analysis.dump.results import GroupResult, process_result
from hrrd.analysis.results import SCHEMA_VERSION
from hrrd.analysis.stack_frames import StackFrames
from hrrd.records import ProcessDump


def dump_document(dumps: list[list[ProcessDump]], frames: StackFrames, problems: list[str]) -> dict[str, object]:
    """`dumps` has the processes of each job."""
    jobs = [[process_result(dump, frames) for dump in job] for job in dumps]
    groups = [
        GroupResult(job=job[0]["pid"], kind=group.kind, tids=[member.thread["tid"] for member in group.members])
        for job in jobs
        for group in group_threads(job)
    ]
    processes = [process for job in jobs for process in job]
    return {"schema_version": SCHEMA_VERSION, "processes": processes, "groups": groups, "problems": problems}
