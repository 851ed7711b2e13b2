"""Prints what `hrrd dump` has found, as text or as JSON."""

from __future__ import annotations

import argparse
import json

from hrrd.analysis.dump.document import dump_document
from hrrd.analysis.dump.groups import group_threads
from hrrd.analysis.dump.results import JobDump, process_result
from hrrd.analysis.stack_frames import StackFrames
from hrrd.cli.stack_options import symbol_resolver
from hrrd.printable import printable
from hrrd.text.dump import render_job
from hrrd.text.terminal import print_lines


def print_dump(dumps: list[JobDump], remarks: list[str], args: argparse.Namespace, *, with_host: bool = False) -> None:
    frames = StackFrames(symbol_resolver(args), all_frames=args.all_frames)
    if args.json:
        print(json.dumps(dump_document(dumps, frames, remarks)))
    else:
        for number, of_job in enumerate(dumps):
            job = [process_result(host, dump, frames) for host, dump in of_job.processes]
            print_lines(["", ""] if number else [])
            options = {"everything": args.all, "all_frames": args.all_frames, "with_host": with_host}
            print_lines(render_job(job, group_threads(job), of_job.remarks, **options))
        print_lines(["", *map(printable, remarks)] if remarks else [])
