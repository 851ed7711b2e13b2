"""hrrd serve"""

from __future__ import annotations

import argparse

from hrrd.archive.retention import Budget
from hrrd.cli.arguments import (
    add_budget_arguments,
    budget_from,
    log_to_stderr,
    pattern,
    positive,
    service_folder,
    typed,
)
from hrrd.cli.capture_arguments import add_capture_arguments, capture_options_from
from hrrd.discovery.selector import Selector
from hrrd.quantities import parse_address
from hrrd.service.daemon import ServeSettings, serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", default=service_folder(), metavar="DIR", help="the archive (%(default)s)")
    parser.add_argument("--listen", type=typed(parse_address), default="127.0.0.1:9713", metavar="HOST:PORT")
    group = parser.add_argument_group("which processes")
    group.add_argument("--pid", type=positive, action="append", default=[], metavar="N")
    group.add_argument("--comm", type=pattern, action="append", default=[], metavar="REGEX")
    group.add_argument("--cgroup", action="append", default=[], metavar="GLOB")
    group.add_argument("--uid", type=int, action="append", default=[], metavar="N")
    parser.add_argument("--hold-xe", action="store_true")
    add_capture_arguments(parser, frequency_hz=19)
    add_budget_arguments(parser, Budget())


def run(args: argparse.Namespace) -> int:
    log_to_stderr()
    serve(
        ServeSettings(
            output=args.output,
            listen=args.listen,
            capture=capture_options_from(args),
            pids=tuple(args.pid),
            selector=Selector(tuple(args.comm), tuple(args.uid), tuple(args.cgroup)),
            labels=dict(args.label),
            hrr_bases=tuple(args.hrr_base),
            budget=budget_from(args),
            reserve=args.reserve,
            gpu_interval_s=args.gpu_interval,
            hold_xe=args.hold_xe,
        )
    )
    return 0
