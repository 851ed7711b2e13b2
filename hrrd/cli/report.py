"""hrrd report"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from hrrd.analysis.query import OFF_CPU, PYTHON, SAMPLES, Query, unknown_weight
from hrrd.analysis.report import SCHEMA_VERSION, report
from hrrd.cli.arguments import positive
from hrrd.cli.reading import Reading, add_stack_arguments, open_reading
from hrrd.cli.selection import add_selection_arguments
from hrrd.errors import ArchiveError, UsageError
from hrrd.text.report import render
from hrrd.text.terminal import print_lines, printable

Json = dict[str, Any]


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
    with open_reading(args) as reading:
        if not (args.json and reading.chosen.total):
            reading.chosen.require_some()
        if args.json:
            _print_json(reading, args)
            return 0
        if args.gpu_idle:
            from hrrd.text.gpu_idle import render_idle

            lines = list(render_idle(_some_jobs(reading.query, args.gpu), args.top, args.all))
        else:
            lines = list(
                render(_checked(report(reading.query), reading.query, args.weight), args.top, args.all, args.weight)
            )
            reading.damage.clear()  # each process's is shown with it
    remarks = [printable(warning) for warning in reading.warnings()]
    print_lines(lines + [""] * bool(remarks) + remarks)
    return 0


def _jobs(query: Query, gpus: list[str]) -> Iterator[Json]:
    from hrrd.analysis.idle import explain_idle_time

    return explain_idle_time(query, {form for gpu in gpus for form in (gpu, gpu.lower(), f"0000:{gpu.lower()}")})


def _some_jobs(query: Query, gpus: list[str]) -> list[Json]:
    if jobs := list(_jobs(query, gpus)):
        return jobs
    sources = (source for entry in query.entries if entry.summary for source in entry.summary.process.sources)
    reason = next((source.reason for source in sources if source.source.startswith("gpu")), None)
    advice = f": {reason}" if reason else "; hrrd report lists the GPUs that it has, and hrrd doctor what can be read"
    raise ArchiveError(
        f"the chosen part of {query.root.path} has no readings of {' or '.join(gpus) or 'any GPU'}{advice}"
    )


def _checked(processes: Iterable[Json], query: Query, weight: str | None) -> Iterator[Json]:
    known: dict[str, None] = {}
    is_empty = True
    for process in processes:
        if process["functions"]:
            known |= dict.fromkeys([*process["functions"][0]["counters"], SAMPLES])
        known |= {name: None for name, key in ((OFF_CPU, "off_cpu"), (PYTHON, "python_functions")) if key in process}
        is_empty = False
        yield process
    if is_empty and query.chooses_threads:
        raise ArchiveError("no thread of the chosen processes matches; hrrd report lists them")
    if weight and weight not in known:
        raise unknown_weight(weight, known)


def _print_json(reading: Reading, args: argparse.Namespace) -> None:
    """A process at a time, so that memory does not grow with the archive."""
    write = sys.stdout.write
    write(f'{{"schema_version": {SCHEMA_VERSION}, "problems": {json.dumps(reading.chosen.problems)}')
    lists = {"jobs": _jobs(reading.query, args.gpu)} if args.gpu_idle else {}
    for key, items in (lists | {"processes": report(reading.query)}).items():
        write(f', "{key}": [')
        for position, item in enumerate(items):
            if sys.stdout.isatty():
                reading.progress.clear()
            write(("," if position else "") + "\n" + json.dumps(item))
        write("\n]")
    write("}\n")
