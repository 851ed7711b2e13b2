"""hrrd report"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable

from hrrd.analysis.report import checked_report, report
from hrrd.analysis.results import SCHEMA_VERSION
from hrrd.cli.arguments import positive
from hrrd.cli.reading import OpenQuery, describe_pruned, open_query, warn
from hrrd.cli.selection import add_selection_arguments, selection_from
from hrrd.cli.stack_options import add_stack_arguments
from hrrd.errors import UsageError
from hrrd.printable import printable
from hrrd.text.report import render
from hrrd.text.terminal import print_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu-idle", action="store_true", help="say what each job did while its GPUs were idle")
    parser.add_argument("--gpu", action="append", default=[], metavar="ADDRESS", help="with --gpu-idle: only this GPU")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument("--top", type=positive, default=15, metavar="N", help="rows in each table (%(default)s)")
    parser.add_argument("--all", action="store_true", help="show everything in detail, not just the busiest")
    add_selection_arguments(parser)
    add_stack_arguments(parser, "rank functions by this counter (the event that triggered the samples)")


def run(args: argparse.Namespace) -> int:
    if args.gpu and not args.gpu_idle:
        raise UsageError("--gpu goes with --gpu-idle")
    if args.weight and args.gpu_idle:
        raise UsageError("--gpu-idle weighs stacks by time, so it takes no --weight")
    args.descendants |= args.gpu_idle
    with open_query(selection_from(args, args.archive), args, is_named=args.archive is not None) as opened:
        query = opened.query
        if not (args.json and query.selected.total):
            query.selected.require_some()
        if args.json:
            _print_json(opened, args)
            for line in describe_pruned(opened.pruned):
                warn(line)
            return 0
        if args.gpu_idle:
            from hrrd.analysis.gpu_idle.explain import explain_idle_time, no_readings_error
            from hrrd.text.gpu_idle import render_idle

            if not (jobs := list(explain_idle_time(query, args.gpu))):
                raise no_readings_error(query, args.gpu)
            lines = list(render_idle(jobs, args.top, args.all))
        else:
            lines = list(render(checked_report(query, args.weight), args.top, args.all, args.weight))
    if warnings := opened.warnings(with_damage=args.gpu_idle):  # the report shows each process's damage with it
        lines += ["", *map(printable, warnings)]
    print_lines(lines)
    return 0


def _print_json(opened: OpenQuery, args: argparse.Namespace) -> None:
    """A process at a time, so that memory does not grow with the archive."""
    query, write = opened.query, sys.stdout.write

    def write_list(key: str, items: Iterable[object]) -> None:
        write(f', "{key}": [')
        for position, item in enumerate(items):
            if sys.stdout.isatty():
                opened.progress.clear()
            write((",\n" if position else "\n") + json.dumps(item))
        write("\n]")

    write(f'{{"schema_version": {SCHEMA_VERSION}, "problems": {json.dumps(query.selected.problems)}')
    if args.gpu_idle:
        from hrrd.analysis.gpu_idle.explain import explain_idle_time

        write_list("jobs", explain_idle_time(query, args.gpu))
    write_list("processes", report(query))
    write("}\n")
