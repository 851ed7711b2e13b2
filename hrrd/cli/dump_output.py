"""Prints what `hrrd dump` has found, as text or as JSON."""

from __future__ import annotations

import argparse
import json

from hrrd.analysis.dump.groups import group_threads
from hrrd.analysis.dump.results import GroupResult, process_result
from hrrd.analysis.results import SCHEMA_VERSION
from hrrd.analysis.stack_frames import StackFrames
from hrrd.cli.stack_options import symbol_resolver
from hrrd.printable import printable
from hrrd.records import ProcessDump
from hrrd.text.dump import render_job
from hrrd.text.terminal import print_lines


def print_dump(dumps: list[list[ProcessDump]], remarks: list[str], args: argparse.Namespace) -> None:
    """`dumps` has the processes of each job."""
    frames = StackFrames(symbol_resolver(args), all_frames=args.all_frames)
    jobs = [[process_result(dump, frames) for dump in job] for job in dumps]
    groups = [group_threads(job) for job in jobs]
    if args.json:
        listed = [
            GroupResult(job=job[0]["pid"], kind=group.kind, tids=[member.thread["tid"] for member in group.members])
            for job, of_job in zip(jobs, groups, strict=True)
            for group in of_job
        ]
        processes = [process for job in jobs for process in job]
        print(
            json.dumps(
                {"schema_version": SCHEMA_VERSION, "processes": processes, "groups": listed, "problems": remarks}
            )
        )
    else:
        for number, (job, of_job) in enumerate(zip(jobs, groups, strict=True)):
            print_lines(["", ""] if number else [])
            print_lines(render_job(job, of_job, everything=args.all, all_frames=args.all_frames))
        print_lines(["", *map(printable, remarks)] if remarks else [])
