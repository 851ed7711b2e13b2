"""The options that `record` and `serve` share."""

from __future__ import annotations

import argparse
import os

from hrrd.archive.space import Reserve
from hrrd.capture.options import STACKS, STRATEGIES, CaptureOptions
from hrrd.cli.arguments import label, positive, typed
from hrrd.perf.names import split_event_list
from hrrd.quantities import parse_duration, parse_size


@typed
def _events(text: str) -> list[str]:
    if not (names := split_event_list(text)):
        raise ValueError("no event is named; try task-clock or page-faults")
    return names


@typed
def _gpu_interval(text: str) -> float:
    if not 0.01 <= (seconds := parse_duration(text)) <= 60:
        raise ValueError(f"{text!r} is not between 10ms and 60s")
    return seconds


def add_capture_arguments(parser: argparse.ArgumentParser, frequency_hz: int) -> None:
    group = parser.add_argument_group("what is measured")
    rate = group.add_mutually_exclusive_group()
    rate.add_argument(
        "-F", "--frequency", type=positive, default=frequency_hz, metavar="HZ", help="samples a second (%(default)s)"
    )
    rate.add_argument("-c", "--period", type=positive, metavar="N", help="sample every Nth event instead")
    group.add_argument(
        "-e",
        "--events",
        type=_events,
        action="extend",
        metavar="EVENT,...",
        help="perf's event names; the first triggers the samples (task-clock, page-faults, context-switches, "
        "and cycles and instructions where they count)",
    )
    group.add_argument("--stacks", choices=STACKS, default="fp", help="by frame pointers, or none (%(default)s)")
    group.add_argument(
        "--strategy", choices=STRATEGIES, default="auto", help="fallback: no counter values in samples, as before 6.12"
    )
    group.add_argument(
        "--gpu-interval", type=_gpu_interval, default=0.1, metavar="TIME", help="between GPU readings (100ms)"
    )
    group = parser.add_argument_group("what is stored")
    group.add_argument("--command-line", action="store_true", help="store command lines, which may hold secrets")
    group.add_argument(
        "--label", type=label, action="append", default=[], metavar="NAME=VALUE", help="label every process"
    )
    group.add_argument(
        "--reserve",
        type=typed(lambda text: Reserve.of(parse_size(text))),
        default=Reserve(),
        metavar="SIZE",
        help="disk space to leave free (5%% of the filesystem, at most 1GiB)",
    )
    group.add_argument(
        "--hrr-base",
        type=os.path.abspath,
        action="append",
        default=[],
        metavar="DIR",
        help="join the HRR captures in DIR",
    )


def capture_options_from(args: argparse.Namespace) -> CaptureOptions:
    return CaptureOptions(
        args.frequency, args.period, tuple(args.events or ()), args.stacks, args.strategy, args.command_line
    )
