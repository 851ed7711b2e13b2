"""hrrd dump"""

from __future__ import annotations

import argparse
import json
from dataclasses import replace

from hrrd.analysis.dump.groups import group_threads
from hrrd.analysis.dump.moments import RECENT_NS, dump_jobs, recent_jobs
from hrrd.analysis.dump.results import GroupResult, process_result
from hrrd.analysis.jobs import find_jobs
from hrrd.analysis.results import SCHEMA_VERSION
from hrrd.analysis.stack_frames import StackFrames
from hrrd.cli.arguments import positive, typed
from hrrd.cli.reading import add_stack_arguments, open_query, symbol_resolver
from hrrd.cli.selection import add_filter_arguments, parse_moment, selection_from
from hrrd.errors import ArchiveError, UsageError
from hrrd.records import ProcessDump
from hrrd.text.dump import render_job
from hrrd.text.terminal import plural, print_lines, printable

_ARCHIVE_OPTIONS = ("archives", "at", "pid", "comm", "label", "since", "until", "last")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", dest="live", type=positive, metavar="PID", help="a running process and its descendants")
    parser.add_argument("archives", nargs="*", metavar="DIR", help="base folders, pid folders or packed files")
    parser.add_argument("--at", type=typed(parse_moment), metavar="T", help="written like --since (before the end)")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument("--all", action="store_true", help="show idle helper threads and every stack")
    add_filter_arguments(parser.add_argument_group("which processes of an archive"))
    add_stack_arguments(parser, weight_help=None)


def run(args: argparse.Namespace) -> int:
    dumps, remarks = (_from_process(args), []) if args.live else _from_archive(args)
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
    has_stacks = any(thread["frames"] for job in jobs for process in job for thread in process["threads"])
    return 0 if has_stacks or not args.live else 1


def _from_process(args: argparse.Namespace) -> list[list[ProcessDump]]:
    from hrrd.live_dump.reader import dump_family

    if any(getattr(args, option) for option in _ARCHIVE_OPTIONS):
        raise UsageError("-p reads a running process, so it takes no archive, --at or filter; for those use --pid")
    job = [
        dump._replace(
            threads=[
                snapshot
                for snapshot in dump.threads
                if (not args.tid or snapshot.thread.tid in args.tid)
                and (not args.thread or args.thread.search(snapshot.thread.name))
            ]
        )
        for dump in dump_family(args.live)
    ]
    if not (job := [dump for dump in job if dump.threads]):
        raise UsageError(f"pid {args.live} has ended, or has no such thread")
    return [job]


def _from_archive(args: argparse.Namespace) -> tuple[list[list[ProcessDump]], list[str]]:
    selection = selection_from(args, args.archives[0] if args.archives else None)
    selection = replace(selection, paths=args.archives or selection.paths)
    at = args.at or selection.until
    with open_query(selection, args, is_named=bool(args.archives or at)) as opened:
        query = opened.query
        query.selected.require_some()
        jobs = find_jobs(query.entries)
        chosen = jobs if at or selection.is_filtered else recent_jobs(jobs)
        if not (dumps := list(dump_jobs(query, chosen, at))):
            when = f"at {at:%F %T}" if at else "with threads"
            raise ArchiveError(f"none of the chosen processes was captured {when}; see: hrrd archive ls")
    remarks = opened.warnings()
    if older := len(jobs) - len(chosen):
        minutes = RECENT_NS // 60_000_000_000
        remarks.append(
            f"Left out: {plural(older, 'job')} that had ended {minutes} minutes earlier. Use a filter or --at."
        )
    return dumps, remarks
