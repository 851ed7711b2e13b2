"""hrrd diff"""

from __future__ import annotations

import argparse
import json

from hrrd.analysis.diff.compare import compare, find_regressions
from hrrd.analysis.diff.side import Side, measure
from hrrd.analysis.results import SCHEMA_VERSION
from hrrd.analysis.selection import Selection
from hrrd.cli.arguments import positive, typed
from hrrd.cli.reading import open_query, warn
from hrrd.cli.selection import add_filter_arguments, readable_path, selection_from
from hrrd.cli.stack_options import add_stack_arguments
from hrrd.errors import UsageError
from hrrd.text.diff import render_diff
from hrrd.text.terminal import print_lines


@typed
def _percentage(text: str) -> float:
    try:
        if 0 <= (value := float(text.strip().removesuffix("%"))) < 1e9:
            return value
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a percentage; write it as 5 or 2.5%")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", nargs="?", metavar="DIR_A", help="the baseline; with no filter, its last two runs")
    parser.add_argument("b", nargs="?", metavar="DIR_B", help="what is compared with it (DIR_A)")
    parser.add_argument(
        "--per", choices=("second", "run"), help="compare rates, or totals (rates; for finished runs, both)"
    )
    parser.add_argument(
        "--fail-above",
        type=_percentage,
        metavar="PERCENT",
        help="exit 1 if the whole, its length or one function grew by more than this share of A, and beyond noise",
    )
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument("--top", type=positive, default=15, metavar="N", help="rows in the table (%(default)s)")
    text = "Each applies to both sides. With a- or b- before its name, as in --a-rank 0 --b-rank 3, it applies to one."
    group = parser.add_argument_group("which processes, and when", text)
    for prefix in ("", "a-", "b-"):
        add_filter_arguments(group, prefix)
    add_stack_arguments(parser, "a counter, samples, off-cpu or python (the event that triggered A's samples)")


def _selections(args: argparse.Namespace) -> tuple[Selection, Selection]:
    a, b = (
        selection_from(args, readable_path(args.a), "a_"),
        selection_from(args, readable_path(args.b or args.a), "b_"),
    )
    if args.b is not None or a != b:
        return a, b
    with a.open(with_rows=False) as selected:
        selected.require_some()
        if len(runs := selected.runs()) < 2:
            raise UsageError("name two archives, or tell the sides apart, as in --a-until 12:00 --b-since 12:00")
    return a.of_run(runs[-2]), b.of_run(runs[-1])


def _measure(selection: Selection, args: argparse.Namespace, weight: str | None) -> Side:
    with open_query(selection, args, is_named=args.a is not None) as opened:
        opened.query.selected.require_some()
        side = measure(opened.query, selection.describe(), weight)
    for warning in opened.warnings():
        warn(warning)
    return side


def run(args: argparse.Namespace) -> int:
    selection_a, selection_b = _selections(args)
    a = _measure(selection_a, args, args.weight)
    b = _measure(selection_b, args, a.weight)
    result = compare(a, b, per_run=args.per == "run")
    if args.per is None and a.has_finished and b.has_finished:
        result["whole_runs"] = compare(a, b, per_run=True)
    if args.fail_above is not None:
        result["regressions"] = find_regressions(result, args.fail_above)
    if args.json:
        print(json.dumps({"schema_version": SCHEMA_VERSION, **result}))
    else:
        print_lines(render_diff(result, args.top))
    for row in result.get("regressions", [])[: args.top]:
        how = f" per {row['per']}" if row["measure"] != "elapsed" else ""
        how += " in total" if row["measure"] == "total" and row["name"] != "[total]" else ""
        warn(f"{row['name']} grew by {row['change']:.1%} of A{how}, which is above {args.fail_above:g}%")
    return 1 if result.get("regressions") else 0
