"""Prints what `hrrd dump` has found, as text or as JSON."""

from __future__ import annotations

import argparse
import json

from hrrd.analysis.dump.document import dump_document
from hrrd.analysis.dump.groups import group_threads
from hrrd.analysis.dump.results import process_result
from hrrd.analysis.stack_frames import StackFrames
from hrrd.cli.stack_options import symbol_resolver
from hrrd.printable import printable
from hrrd.records import ProcessDump
from hrrd.text.dump import render_job
from hrrd.text.terminal import print_lines


def print_dump(dumps: list[list[ProcessDump]], remarks: list[str], args: argparse.Namespace) -> None:
    """`dumps` has the processes of each job."""
    frames = StackFrames(symbol_resolver(args), all_frames=args.all_frames)
    if args.json:
        print(json.dumps(dump_document(dumps, frames, remarks)))
    else:
        for number, of_job in enumerate(dumps):
            job = [process_result(dump, frames) for dump in of_job]
            print_lines(["", ""] if number else [])
            print_lines(render_job(job, group_threads(job), everything=args.all, all_frames=args.all_frames))
        print_lines(["", *map(printable, remarks)] if remarks else [])
