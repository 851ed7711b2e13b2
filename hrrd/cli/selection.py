"""How every reading command names an archive and chooses from it."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, time, timedelta

from hrrd.archive.folder import Tree
from hrrd.archive.listing import Entry, Selection, find_entries, open_root
from hrrd.archive.window import Window
from hrrd.cli.arguments import RECORD_FOLDER, label, pattern, positive, service_folder, typed
from hrrd.errors import ArchiveError, UsageError
from hrrd.quantities import parse_duration


def parse_moment(text: str, now: datetime | None = None) -> datetime:
    """`-10m`, a time of day (its last occurrence), an ISO date or time, or `@` and seconds since the epoch."""
    now = now or datetime.now()
    text = text.strip()
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if text == "now":
            return now.astimezone()
        if text.startswith("@"):
            return datetime.fromtimestamp(float(text[1:])).astimezone()
        if text.startswith("-") or re.fullmatch(r"[0-9.]+[a-z]+([0-9.]+[a-z]+)*", text):
            return now.astimezone() - timedelta(seconds=parse_duration(text.removeprefix("-")))
        if re.match(r"[0-9]{1,2}:", text):
            moment = datetime.combine(now.date(), time.fromisoformat(text if text[2] == ":" else f"0{text}"))
            return (moment if moment.astimezone() <= now.astimezone() else moment - timedelta(days=1)).astimezone()
        return datetime.fromisoformat(re.sub("Z$", "+00:00", text)).astimezone()
    raise ValueError(f"{text!r} is not a time; write it as -10m, 03:12 or 2026-03-01T03:12")


def add_archive_argument(parser: argparse.ArgumentParser) -> None:
    text = f"a base folder, a pid folder or a packed file ({RECORD_FOLDER} if there is one, else the service's)"
    parser.add_argument("archive", nargs="?", metavar="DIR", help=text)


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    add_archive_argument(parser)
    group = parser.add_argument_group("which processes, and when")
    group.add_argument("--pid", type=positive, action="append", default=[], metavar="N")
    group.add_argument("--comm", type=pattern, metavar="REGEX", help="by name")
    group.add_argument(
        "--label",
        type=label,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="such as unit=, container=, pod=, pod_uid= or slurm_job=",
    )
    group.add_argument("--descendants", action="store_true", help="add those of each chosen process")
    group.add_argument("--since", type=typed(parse_moment), metavar="T", help="-10m, 03:12 or an ISO date and time")
    group.add_argument("--until", type=typed(parse_moment), metavar="T")


def archive_path(args: argparse.Namespace) -> str:
    if args.archive is not None:
        return str(args.archive)
    for path in (RECORD_FOLDER, service_folder()):
        if os.path.isdir(path):
            return path
    raise ArchiveError(
        f"there is no {RECORD_FOLDER} here and no {service_folder()}; name an archive, or run hrrd record"
    )


@dataclass
class Chosen:
    """`total` counts all the archive's processes, and `problems` names the folders that could not be read."""

    root: Tree
    entries: list[Entry]
    window: Window
    total: int
    problems: list[str]
    is_filtered: bool

    def require_some(self) -> None:
        if self.entries:
            return
        if self.total:
            raise ArchiveError(f"none of the {self.total} processes in {self.root.path} matches; see: hrrd archive ls")
        raise ArchiveError(self.problems[0] if self.problems else f"{self.root.path} holds no captured process")


@contextlib.contextmanager
def choose(args: argparse.Namespace) -> Iterator[Chosen]:
    if args.since and args.until and args.since >= args.until:
        raise UsageError(f"--since ({args.since:%F %T}) must come before --until ({args.until:%F %T})")
    window = Window(args.since, args.until)
    selection = Selection(args.pid, args.comm and args.comm.pattern, dict(args.label), window, args.descendants)
    with contextlib.closing(open_root(archive_path(args))) as root:
        problems: list[str] = []
        entries = find_entries(root, problems)
        is_filtered = bool(args.pid or args.comm or args.label or args.since or args.until)
        yield Chosen(root, selection.apply(entries), window, len(entries), problems, is_filtered)
