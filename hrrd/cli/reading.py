"""The options of the commands that read stacks, and the query that they make."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from hrrd.analysis.names import Resolver
from hrrd.analysis.query import Query
from hrrd.analysis.selection import Selection
from hrrd.cli.arguments import RECORD_FOLDER, pattern, positive
from hrrd.cli.logs import log_to_stderr
from hrrd.errors import UsageError
from hrrd.text.terminal import Progress, printable

_MAX_PROBLEMS = 10


def add_stack_arguments(parser: argparse.ArgumentParser, weight_help: str | None) -> None:
    group = parser.add_argument_group("which stacks, and how they are named")
    group.add_argument("--tid", type=positive, action="append", default=[], metavar="N", help="may be repeated")
    group.add_argument("--thread", type=pattern, metavar="REGEX", help="threads by name")
    if weight_help:
        group.add_argument("--weight", metavar="COUNTER", help=weight_help)
    group.add_argument("--all-frames", action="store_true", help="show the Python interpreter's plumbing too")
    group.add_argument(
        "--symbols", action="append", default=[], metavar="DIR", help="binaries or debug files, for names and lines"
    )
    group.add_argument(
        "--debuginfod",
        nargs="?",
        const="",
        action="append",
        default=[],
        metavar="URL",
        help="fetch debug files from this server (without a URL: $DEBUGINFOD_URLS)",
    )


def symbol_resolver(args: argparse.Namespace) -> Resolver | None:
    if not args.symbols and not args.debuginfod:
        return None
    from hrrd.stacks.offline.symbolize import Symbolizer

    urls = [url for given in args.debuginfod for url in (given or os.environ.get("DEBUGINFOD_URLS", "")).split()]
    if args.debuginfod and not urls:
        raise UsageError("--debuginfod needs a URL, or DEBUGINFOD_URLS in the environment")
    if not logging.getLogger("hrrd").handlers:
        log_to_stderr()
    return Symbolizer(args.symbols, urls).resolve


def warn(text: str) -> None:
    print(f"hrrd: {printable(text)}", file=sys.stderr)


@dataclass
class OpenQuery:
    """A query on archives that are open, with what the user should be told about them. `damage` fills as it is read."""

    query: Query
    progress: Progress
    damage: dict[str, None]
    remarks: list[str]

    def warnings(self, *, with_damage: bool = True) -> list[str]:
        problems = [f"Skipped {problem}" for problem in self.query.selected.problems]
        if with_damage:
            problems += [f"Damage: {damage}" for damage in self.damage]
        if len(problems) > _MAX_PROBLEMS:
            problems[_MAX_PROBLEMS:] = ["hrrd archive verify lists more."]
        return self.remarks + problems


@contextlib.contextmanager
def open_query(selection: Selection, args: argparse.Namespace, *, is_named: bool) -> Iterator[OpenQuery]:
    """In `record`'s own folder, unless the user has named it or given a filter, only the last run is read."""
    resolver, progress = symbol_resolver(args), Progress()
    damage: dict[str, None] = {}
    remarks = []
    with selection.open() as selected:
        if not is_named and selected.where == RECORD_FOLDER and not selection.is_filtered:
            before, selected = len(selected.entries), selected.last_run()
            if len(selected.entries) < before:
                remarks.append(f"This is the last run. For all of them, name the folder: {RECORD_FOLDER}")
        query = Query(
            selected,
            set(args.tid),
            args.thread,
            args.all_frames,
            resolver,
            on_progress=progress.show,
            on_problem=lambda problem: damage.update({problem: None}),
        )
        try:
            yield OpenQuery(query, progress, damage, remarks)
        finally:
            progress.clear()
