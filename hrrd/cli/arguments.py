"""Argument types and groups that several commands share."""

from __future__ import annotations

import argparse
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import TypeVar

from hrrd.archive.retention import Budget
from hrrd.cli.terminal import printable
from hrrd.quantities import parse_duration, parse_size

T = TypeVar("T")

RECORD_FOLDER = "hrrd.data"
SERVICE_FOLDER = "/var/lib/hrrd"


def service_folder() -> str:
    return os.environ.get("STATE_DIRECTORY", "").partition(":")[0] or SERVICE_FOLDER


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Let a parser's own message reach the user; argparse would replace it."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except (ValueError, re.error, OverflowError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def or_none(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    return typed(lambda text: None if text.lower() == "none" else parse(text))


@typed
def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**62:
        raise ValueError(f"{text!r} is not a whole number above 0")
    return int(text)


@typed
def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None


@typed
def label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", key) or len(value) > 256:
        raise ValueError(f"{text!r} is not a label; write it as name=value, with a value of at most 256 characters")
    return key, os.fsencode(value).decode("utf-8", "backslashreplace")


def add_budget_arguments(parser: argparse.ArgumentParser, default: Budget) -> None:
    group = parser.add_argument_group("budgets (each may be 'none')")
    age_ns = or_none(lambda text: int(parse_duration(text) * 1e9))
    group.add_argument(
        "--max-size", type=or_none(parse_size), default=default.max_bytes, metavar="SIZE", help="of all data (10GiB)"
    )
    group.add_argument("--max-age", type=age_ns, default=default.max_age_ns, metavar="AGE", help="of any data (14d)")
    group.add_argument(
        "--max-processes", type=or_none(positive), default=default.max_processes, metavar="N", help="folders (20000)"
    )


def budget_from(args: argparse.Namespace) -> Budget:
    return Budget(args.max_size, args.max_age, args.max_processes)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"hrrd: {printable(record.message)}"


def log_to_stderr(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    logging.raiseExceptions = False  # a closed stderr must not stop a capture
    logging.getLogger("hrrd").addHandler(handler)
    logging.getLogger("hrrd").setLevel(logging.DEBUG if os.environ.get("HRRD_DEBUG") else level)
