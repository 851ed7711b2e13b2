"""hrrd archive ls, verify, repair, prune, pin, unpin and pack"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from hrrd.analysis.wording import describe_end
from hrrd.archive.files.folder import Folder, describe
from hrrd.archive.files.pins import read_pins, write_pins
from hrrd.archive.format.window import FOREVER, to_wall_ns
from hrrd.archive.read.listing import Entry, is_process_folder, open_root, without_collector
from hrrd.archive.retention.catalog import Catalog
from hrrd.archive.retention.policy import prune
from hrrd.archive.tools.repair import as_its_owner, repair
from hrrd.cli.arguments import add_budget_arguments, budget_from
from hrrd.cli.selection import Chosen, add_archive_argument, add_selection_arguments, archive_path, choose
from hrrd.errors import ArchiveError, UsageError
from hrrd.text.terminal import duration, plural, printable, size, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def action(name: str, function: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(action=function)
        (add_archive_argument if function is _prune else add_selection_arguments)(command)
        return command

    action("ls", _list, "list the processes, living and dead").add_argument("--json", action="store_true")
    action("verify", _verify, "check every record; exits 1 if any archive is damaged or was left unclosed")
    action("repair", _repair, "close the archives of a recorder that died, and cut damage out")
    command = action("prune", _prune, "remove the oldest data until the budgets hold")
    command.add_argument("-n", "--dry-run", action="store_true", help="only say what would go")
    add_budget_arguments(command)
    action("pin", _pin, "keep the chosen data, up to now, whatever the budgets")
    action("unpin", _unpin, "let the budgets apply to the chosen processes again")
    command = action("pack", _pack, "put the chosen data, and no other, into one file that opens anywhere")
    command.add_argument("-o", "--output", default="-", metavar="FILE", help="a new file (standard output)")


def run(args: argparse.Namespace) -> int:
    exit_code: int = args.action(args)
    return exit_code


def _say(text: str, *, problem: bool = False) -> None:
    print(printable(f"hrrd: {text}" if problem else text), file=sys.stderr if problem else sys.stdout)


def _skipped(chosen: Chosen) -> int:
    for problem in chosen.problems:
        _say(f"skipped {problem}", problem=True)
    return len(chosen.problems)


def _state(entry: Entry) -> str:
    if entry.route is None:
        return "HRR only"
    if entry.is_being_written:
        return "running"
    return "complete" if entry.summary and entry.summary.complete else "incomplete"


def _row(entry: Entry) -> dict[str, Any]:
    row: dict[str, Any] = {"pid": entry.pid, "folder": "/".join(entry.route or entry.hrr_route or ".")}
    state = _state(entry)
    row |= {
        "state": state,
        "complete": state == "complete",
        "pinned": entry.is_pinned,
        "comm": "[unknown]",
        "labels": {},
    }
    if summary := entry.summary:
        row |= {
            "comm": summary.process.comm,
            "parent_pid": summary.process.parent_pid,
            "host": summary.process.host,
            "uid": summary.process.uid,
            "labels": summary.process.labels,
            "start_ns": summary.first_ns,
            "end_ns": summary.last_ns,
            "wall_offset_ns": summary.wall_offset_ns,
            "end": summary.end,
        }
    return row


def _local_time(wall_ns: int) -> str:
    return time.strftime("%F %T", time.localtime(max(0, wall_ns) // 10**9))


@without_collector()
def _list(args: argparse.Namespace) -> int:
    with choose(args) as chosen:
        rows = [_row(entry) for entry in chosen.entries]
    if args.json:
        print(json.dumps({"schema_version": 1, "problems": chosen.problems, "processes": rows}))
        return 0
    cells = [
        [
            str(row["pid"]),
            row["comm"],
            _local_time(row["start_ns"] + row["wall_offset_ns"]) if "start_ns" in row else "-",
            duration(row["end_ns"] - row["start_ns"]) if "start_ns" in row else "-",
            row["state"] + ", pinned" * row["pinned"],
            "-" if row["state"] == "running" else describe_end(row.get("end")),
            " ".join(f"{key}={value}" for key, value in row["labels"].items()),
        ]
        for row in rows
    ]
    print("\n".join(table(["pid", "name", "from", "for", "archive", "process", "labels"], cells, "><<><<<")))
    _skipped(chosen)
    return 0


def _verify(args: argparse.Namespace) -> int:
    from hrrd.archive.read.process_reader import ProcessReader  # needs numpy, which listing does not

    with choose(args) as chosen:
        chosen.require_some()
        bad = 0
        for entry in chosen.entries:
            source = ProcessReader(chosen.root, entry)
            problems = source.verify(chosen.window)
            if not problems and _state(entry) == "incomplete":
                problems = [f"{source.path}: incomplete, as its writer died or failed; what it holds is readable"]
            for problem in problems:
                _say(problem)
            bad += bool(problems)
    verdict = f"{bad:,} damaged or incomplete; hrrd archive repair mends them" if bad else "all sound"
    _say(f"{plural(len(chosen.entries), 'process')} checked: {verdict}")
    return int(bad + _skipped(chosen) > 0)


def _change_each(chosen: Chosen, change: Callable[[Folder, Entry], str | None]) -> int:
    """Apply a change to each of hrrd's own folders. Gives the number of failures."""
    if not isinstance(chosen.root, Folder):
        raise ArchiveError(f"{chosen.root.path} is a packed file, which cannot be changed")
    chosen.require_some()
    failures = _skipped(chosen)
    for entry in chosen.entries:
        if entry.route is not None:
            try:
                with as_its_owner(chosen.root, entry.route) as folder:
                    if done := change(folder, entry):
                        _say(f"{folder.path}: {done}")
            except (OSError, ArchiveError) as error:
                _say(describe(error) if isinstance(error, OSError) else str(error), problem=True)
                failures += 1
    return failures


def _reindex(base: Folder) -> None:
    with contextlib.suppress(OSError, ArchiveError), as_its_owner(base, ()) as folder:
        catalog = Catalog(folder)
        catalog.refresh()
        if not is_process_folder(folder.names()):
            catalog.write_root_manifest()


def _repair(args: argparse.Namespace) -> int:
    def change(folder: Folder, entry: Entry) -> str | None:
        return "is being written, and is left alone" if entry.is_being_written else ", ".join(repair(folder))

    with choose(args) as chosen:
        failures = _change_each(chosen, change)
        assert isinstance(chosen.root, Folder)
        _reindex(chosen.root)
    return int(failures > 0)


def _prune(args: argparse.Namespace) -> int:
    with contextlib.closing(open_root(archive_path(args))) as root:
        if not isinstance(root, Folder) or is_process_folder(root.names()):
            raise UsageError(f"{root.path} is not a base folder; budgets apply to a whole archive")
        catalog = Catalog(root)
        catalog.refresh()
        pruned = prune(catalog, budget_from(args), dry_run=args.dry_run)
        if not args.dry_run:
            _reindex(root)
    for problem in pruned.problems:
        _say(problem, problem=True)
    _say(
        f"{'Would remove' if args.dry_run else 'Removed'} {plural(pruned.processes, 'process')} and "
        f"{plural(pruned.segments, 'segment')}: {size(pruned.freed_bytes)}. "
        f"That leaves {size(pruned.kept_bytes)}, apart from pinned data."
    )
    return int(bool(pruned.problems))


def _pin(args: argparse.Namespace) -> int:
    pin = (
        max(0, to_wall_ns(args.since)) if args.since else 0,
        min(to_wall_ns(args.until), FOREVER) if args.until else time.time_ns(),
    )

    def change(folder: Folder, _: Entry) -> str:
        write_pins(folder, [*read_pins(folder), pin])
        return "pinned"

    with choose(args) as chosen:
        return int(_change_each(chosen, change) > 0)


def _unpin(args: argparse.Namespace) -> int:
    def change(folder: Folder, _: Entry) -> str | None:
        if not read_pins(folder):
            return None
        write_pins(folder, [])
        return "unpinned"

    with choose(args) as chosen:
        return int(_change_each(chosen, change) > 0)


def _pack(args: argparse.Namespace) -> int:
    from hrrd.archive.read.process_reader import ProcessReader
    from hrrd.archive.tools.pack import write_pack, write_pack_file

    if args.output == "-" and os.isatty(1):
        raise UsageError("a packed file is binary; name one with -o FILE, or redirect the output")
    with choose(args) as chosen:
        chosen.require_some()
        sources = [ProcessReader(chosen.root, entry) for entry in chosen.entries]
        if args.output == "-":
            count = write_pack(sources, chosen.window, sys.stdout.buffer)
        else:
            count = write_pack_file(sources, chosen.window, args.output)
    for problem in (problem for source in sources for problem in source.problems):
        _say(f"left out: {problem}", problem=True)
    _skipped(chosen)
    _say(
        f"Packed {plural(count, 'process')}" + ("" if args.output == "-" else f" into {args.output}"),
        problem=True,
    )
    return 0
