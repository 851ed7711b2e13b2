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
from hrrd.archive.read.listing import Entry
from hrrd.cli.arguments import RECORD_FOLDER, pattern, positive
from hrrd.cli.logs import log_to_stderr
from hrrd.cli.selection import Chosen, choose
from hrrd.errors import UsageError
from hrrd.text.terminal import Progress, printable

_MAX_PROBLEMS = 10


def add_stack_arguments(parser: argparse.ArgumentParser, weight_help: str) -> None:
    group = parser.add_argument_group("which stacks, and how they are named")
    group.add_argument("--tid", type=positive, action="append", default=[], metavar="N", help="may be repeated")
    group.add_argument("--thread", type=pattern, metavar="REGEX", help="threads by name")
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


def _resolver(args: argparse.Namespace) -> Resolver | None:
    if not args.symbols and not args.debuginfod:
        return None
    from hrrd.stacks.offline.symbolize import Symbolizer

    urls = [url for given in args.debuginfod for url in (given or os.environ.get("DEBUGINFOD_URLS", "")).split()]
    if args.debuginfod and not urls:
        raise UsageError("--debuginfod needs a URL, or DEBUGINFOD_URLS in the environment")
    if not logging.getLogger("hrrd").handlers:
        log_to_stderr()
    return Symbolizer(args.symbols, urls).resolve


def runs_of(entries: list[Entry]) -> list[str]:
    """The `hrrd record` commands that made them, oldest first."""
    return list(dict.fromkeys(run for entry in entries if (run := _run_of(entry))))


def _run_of(entry: Entry) -> str | None:
    return entry.summary.process.labels.get("run") if entry.summary else None


def warn(text: str) -> None:
    print(f"hrrd: {printable(text)}", file=sys.stderr)


@dataclass
class Reading:
    """`damage` fills as the query is read."""

    chosen: Chosen
    query: Query
    progress: Progress
    damage: dict[str, None]
    remarks: list[str]

    def warnings(self) -> list[str]:
        problems = [f"Skipped {problem}" for problem in self.chosen.problems] + [f"Damage: {d}" for d in self.damage]
        return (
            self.remarks
            + problems[:_MAX_PROBLEMS]
            + ["hrrd archive verify lists more."] * (len(problems) > _MAX_PROBLEMS)
        )


@contextlib.contextmanager
def open_reading(args: argparse.Namespace) -> Iterator[Reading]:
    """In `record`'s own folder, and with no filter, only the last run."""
    resolver, progress = _resolver(args), Progress()
    damage: dict[str, None] = {}
    with choose(args) as chosen:
        entries, remarks = chosen.entries, []
        if args.archive is None and chosen.root.path == RECORD_FOLDER and not chosen.is_filtered:
            last = runs_of(entries)[-1:]
            entries = [entry for entry in entries if _run_of(entry) in last] or entries
            if len(entries) < len(chosen.entries):
                remarks.append(f"This is the last run. For all of them, name the folder: {RECORD_FOLDER}")
        query = Query(
            chosen.root,
            entries,
            chosen.window,
            set(args.tid),
            args.thread,
            args.all_frames,
            resolver,
            progress.show,
            lambda problem: damage.update({problem: None}),
        )
        try:
            yield Reading(chosen, query, progress, damage, remarks)
        finally:
            progress.clear()
