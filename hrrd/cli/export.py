"""hrrd export"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from typing import IO

from hrrd.analysis.query import Query
from hrrd.cli.failures import require_address_space
from hrrd.cli.reading import open_query, warn
from hrrd.cli.selection import add_archives_argument, add_filter_arguments, selection_of_archives
from hrrd.cli.stack_options import add_stack_arguments
from hrrd.errors import HrrdError, UsageError
from hrrd.export import FORMATS
from hrrd.host.new_file import new_file

_PYARROW_BYTES = 192 << 20  # its libraries, and its allocator's thread


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, help="left out, it follows from the output's suffix")
    parser.add_argument(
        "-o",
        "--output",
        default="-",
        metavar="FILE",
        help="(standard output); for parquet, a folder gets every table and FILE.parquet the samples alone",
    )
    parser.add_argument("--host", metavar="NAME", help="names a Parquet folder's partition (the boot id)")
    add_archives_argument(parser)
    add_filter_arguments(parser.add_argument_group("which processes, and when"))
    add_stack_arguments(
        parser,
        "a counter, samples, off-cpu or python: folded's value, and what html and pprof show first; "
        "pprof also takes cpu or off_cpu, for Pyroscope",
    )


def run(args: argparse.Namespace) -> int:
    by_suffix = (name for name, known in FORMATS.items() if args.output.lower().endswith(known.suffixes))
    name = args.format or next(by_suffix, None)
    if not name:
        raise UsageError(f"give --format {'|'.join(FORMATS)}, or an output such as -o profile.html")
    is_file = args.output == "-" or (args.output.lower().endswith(".parquet") and not os.path.isdir(args.output))
    is_dataset = name == "parquet" and not is_file
    if not args.output:
        raise UsageError("-o needs a name")
    if args.host and not is_dataset:
        raise UsageError("--host goes with --format parquet and a folder as the output")
    if args.weight and not FORMATS[name].takes_weight:
        raise UsageError(f"--weight does not apply to {name}, which holds every sample as it was taken")
    if args.output == "-" and not FORMATS[name].is_text and sys.stdout.isatty():
        raise UsageError(f"{name} is not for a terminal; add -o profile{FORMATS[name].suffixes[0]}")
    if name == "parquet" and not importlib.util.find_spec("pyarrow"):
        raise HrrdError("Parquet needs pyarrow; install hrrd's extra `parquet`, or: pip install pyarrow")
    if name == "parquet":
        require_address_space(_PYARROW_BYTES, "Parquet")
    exporter = importlib.import_module(f"hrrd.export.{name}")
    selection = selection_of_archives(args)
    with open_query(selection, args, is_named=bool(args.archives)) as opened, contextlib.ExitStack() as files:
        opened.query.selected.require_some()
        for root in opened.query.selected.roots:
            _refuse_to_replace_the_archive(root.path, args.output)
        if args.host and opened.query.selected.has_several_hosts:
            raise UsageError("--host would give several hosts one name; leave it out, or export one host at a time")
        if is_dataset:
            part = _part_name(opened.query, args)

            def create(folder: str) -> IO[bytes]:
                os.makedirs(args.output, 0o700, exist_ok=True)
                os.makedirs(os.path.join(args.output, folder), exist_ok=True)
                return files.enter_context(_output(os.path.join(args.output, folder, part)))

            remarks = exporter.write_dataset(opened.query, create, args.host)
        else:
            options = {"weight": args.weight} if args.weight else {}
            remarks = exporter.write(opened.query, files.enter_context(_output(args.output)), **options)
    for warning in remarks + opened.warnings():
        warn(warning)
    return 0


def _refuse_to_replace_the_archive(path: str, output: str) -> None:
    archive, target = os.path.realpath(path), os.path.realpath(output)
    inside = os.path.relpath(target, archive)
    if output != "-" and re.match(
        r"\.$|pid-[0-9]+(\.prev-[0-9]+)?(/|$)|(events\.bin|manifest\.json)$|segments/", inside
    ):
        raise UsageError(f"{output} is part of the archive that is being read; choose another output")


def _part_name(query: Query, args: argparse.Namespace) -> str:
    """The same choice from the same archive replaces its earlier files, so that no row is there twice."""
    choice = [getattr(args, name) for name in ("pid", "comm", "label", "descendants", "tid", "thread")] + args.uid
    facts = (*(os.path.realpath(root.path) for root in query.selected.roots), query.window.bounds(0), choice)
    return f"part-{hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]}.parquet"


@contextlib.contextmanager
def _output(path: str) -> Iterator[IO[bytes]]:
    """A file appears whole or not at all, and is as private as the archive is."""
    if path == "-":
        yield sys.stdout.buffer
    elif os.path.exists(path) and (not os.path.isfile(path) or path.startswith(("/dev/std", "/dev/fd/", "/proc/"))):
        with open(path, "wb") as special:
            yield special
    else:
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(new_file(os.path.realpath(path), replace=True))
            except OSError as error:
                raise HrrdError(f"cannot write {path}: {error.strerror}") from None
            yield file
