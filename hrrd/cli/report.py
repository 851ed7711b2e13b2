"""hrrd report"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable
from typing import Any

from hrrd.analysis.report import SCHEMA_VERSION, report_process
from hrrd.archive.listing import Entry
from hrrd.archive.source import Source
from hrrd.cli.arguments import RECORD_FOLDER, positive
from hrrd.cli.report_text import render
from hrrd.cli.selection import add_selection_arguments, choose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument("--top", type=positive, default=15, metavar="N", help="rows in each table (%(default)s)")
    parser.add_argument("--all", action="store_true", help="show every process in detail, not just the busiest")


def run(args: argparse.Namespace) -> int:
    with choose(args) as chosen:
        if not (args.json and chosen.total):
            chosen.require_some()
        entries, remarks = chosen.entries, []
        if args.archive is None and chosen.root.path == RECORD_FOLDER and not chosen.is_filtered:
            entries = _last_run(entries)
            if len(entries) < chosen.total:
                remarks.append(f"This is the last run. For all of them: hrrd report {RECORD_FOLDER}")
        processes = (row for entry in entries for row in report_process(Source(chosen.root, entry), chosen.window))
        if args.json:
            _print_json(processes, chosen.problems)
        else:
            remarks += [f"Skipped {problem}" for problem in chosen.problems]
            print("\n".join(render(processes, remarks, args.top, args.all)))
    return 0


def _last_run(entries: list[Entry]) -> list[Entry]:
    runs = [entry.summary.process.labels.get("run") if entry.summary else None for entry in entries]
    last = next((run for run in reversed(runs) if run), None)
    return [entry for entry, run in zip(entries, runs, strict=True) if run == last]


def _print_json(processes: Iterable[dict[str, Any]], problems: list[str]) -> None:
    """A process at a time, so that memory does not grow with the archive."""
    write = sys.stdout.write
    write(f'{{"schema_version": {SCHEMA_VERSION}, "problems": {json.dumps(problems)}, "processes": [')
    for position, process in enumerate(processes):
        write(("," if position else "") + "\n" + json.dumps(process))
    write("\n]}\n")
