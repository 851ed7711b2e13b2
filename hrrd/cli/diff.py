"""hrrd diff"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Any

from hrrd.analysis.diff import compare, measure
from hrrd.analysis.report import SCHEMA_VERSION
from hrrd.cli.arguments import positive, typed
from hrrd.cli.reading import add_stack_arguments, open_reading, runs_of, warn
from hrrd.cli.selection import add_filter_arguments, choose
from hrrd.errors import UsageError
from hrrd.text.functions import function_table, more
from hrrd.text.terminal import duration, print_lines, printable, table

Json = dict[str, Any]

_FILTERS = ("pid", "comm", "label", "descendants", "since", "until", "last")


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
        "--per", choices=("second", "run"), default="second", help="run compares totals, for runs of equal work"
    )
    parser.add_argument(
        "--fail-above",
        type=_percentage,
        metavar="PERCENT",
        help="exit 1 if the whole, or one function, grew by more than this share of A, and beyond noise",
    )
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument("--top", type=positive, default=15, metavar="N", help="rows in the table (%(default)s)")
    text = "Each applies to both sides. With a- or b- before its name, as in --a-rank 0 --b-rank 3, it applies to one."
    group = parser.add_argument_group("which processes, and when", text)
    for prefix in ("", "a-", "b-"):
        add_filter_arguments(group, prefix)
    add_stack_arguments(parser, "a counter, samples, off-cpu or python (the event that triggered A's samples)")


def _sides(args: argparse.Namespace) -> list[argparse.Namespace]:
    sides = []
    for side, path in (("a", args.a), ("b", args.b or args.a)):
        own = {name: value for name in _FILTERS if (value := getattr(args, f"{side}_{name}"))}
        own["label"] = args.label + own.get("label", [])
        sides.append(argparse.Namespace(**vars(args) | own, archive=path))
    if args.b is None and sides[0] == sides[1]:
        with choose(sides[0]) as chosen:
            chosen.require_some()
            if len(runs := runs_of(chosen.entries)) < 2:
                raise UsageError("name two archives, or tell the sides apart, as in --a-until 12:00 --b-since 12:00")
        for arguments, run in zip(sides, runs[-2:], strict=True):
            arguments.label = [*arguments.label, ("run", run)]
    return sides


def _describe(path: str, args: argparse.Namespace) -> str:
    parts = [f"pid {pid}" for pid in args.pid] + [f"{key}={value}" for key, value in args.label]
    parts += [f"comm {args.comm.pattern}"] if args.comm else []
    parts += [f"{name} {moment:%F %T}" for name in ("since", "until") if (moment := getattr(args, name))]
    return " ".join([path, *parts, *([f"last {args.last}"] if args.last else [])])


def run(args: argparse.Namespace) -> int:
    weight, measured, descriptions = args.weight, [], []
    for arguments in _sides(args):
        with open_reading(arguments) as reading:
            reading.chosen.require_some()
            measured.append(side := measure(reading.query, weight))
        weight = side.weight
        descriptions.append(_describe(reading.chosen.root.path, arguments))
        for warning in reading.warnings():
            warn(warning)
    result = compare(*measured, per_run=args.per == "run")
    for key, description in zip("ab", descriptions, strict=True):
        result[key]["selection"] = description
    if args.fail_above is not None:
        rows = [result | {"name": "[total]"}, *result["functions"]]
        grown = [row for row in rows if row["significant"] and 100 * row["change"] > args.fail_above]
        result["regressions"] = [{"name": row["name"], "change": row["change"]} for row in grown]
    if args.json:
        print(json.dumps({"schema_version": SCHEMA_VERSION} | result))
    else:
        print_lines(_render(result, args.top))
    for row in result.get("regressions", [])[: args.top]:
        warn(f"{row['name']} grew by {row['change']:.1%} of A, which is above {args.fail_above:g}%")
    return int(bool(result.get("regressions")))


def _render(result: Json, top: int) -> Iterator[str]:
    a, b, weight = result["a"], result["b"], result["weight"]
    per, mark = "/s" * (result["per"] == "second"), "~" * result["estimated"]

    def figure(value: float) -> str:
        return duration(value) if result["unit"] == "ns" else f"{value:,.{int(0 < value < 100 and value % 1 > 0)}f}"

    def figures(side: Json) -> list[float]:
        return [side["elapsed_ns"], side["total"], side["total"] * 1e9 / side["elapsed_ns"]]

    rows = [
        [key, duration(figures(s)[0]), *map(figure, figures(s)[1:]), f"{s['samples']:,}", s["selection"]]
        for key, s in (("A", a), ("B", b))
    ]
    changes = (
        f"{after / before - 1:+.1%}" if before else "-" for before, after in zip(figures(a), figures(b), strict=True)
    )
    yield from table(
        ["", "elapsed", weight, "a second", "samples", ""], [*rows, ["", *changes, "", ""]], "<>>>><", "  "
    )
    changed = [function for function in result["functions"] if function["change"]]
    chosen = sorted(changed, key=lambda function: not function["significant"])[:top]
    rows = [
        [
            f"{mark}{function['change']:+.1%}{' ' if function['significant'] else '?'}",
            *(mark + figure(function[key]["self"]) + per for key in "ab"),
            *(f"{function[key]['self_samples']:,}" for key in "ab"),
            function["name"],
            function["module"][:40],
        ]
        for function in chosen
    ]
    yield ""
    if not rows:
        yield "  No function changed."
        return
    yield from function_table(["change ", "A", "B", "A samples", "B samples", "function", "module"], rows)
    yield from more(len(changed) - len(chosen), "function")
    yield printable(f"  A change is in a function's own {weight} per {result['per']}, as a share of all of A's.")
    if not all(function["significant"] for function in chosen):
        yield "  ? is within the noise of sampling. Record for longer, or raise -F."
    if mark:
        yield printable(f"  ~ is an estimate: it goes to whatever the next sample hits. For exact figures: -e {weight}")
    if per and abs(b["elapsed_ns"] / a["elapsed_ns"] - 1) > 0.02:
        yield "  If both sides did the same work, compare their totals: --per run."
