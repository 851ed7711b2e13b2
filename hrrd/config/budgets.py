"""Reads budgets, where a slip such as a forgotten unit would delete the history or starve the capture."""

from __future__ import annotations

import re

from hrrd.archive.files.space import Reserve
from hrrd.quantities import lacks_unit, parse_duration, parse_size

_FEWEST_PLAIN_BYTES = 32 << 10
_SMALLEST_ARCHIVE_BYTES = 128 << 10  # a few of the smallest segments
_LEAST_AMBIGUOUS_SHARE = 0.25
_SHARE = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?|\.[0-9]+)\s*([%m]?)")


def byte_count(text: str) -> int:
    """A size. A small number without a unit was surely not meant as bytes."""
    size, number = parse_size(text), text.strip()
    if lacks_unit(text) and 0 < float(number) < _FEWEST_PLAIN_BYTES:
        raise ValueError(f"{text!r} has no unit, so it would be bytes; write {number}GiB or {number}MiB")
    return size


def age_ns(text: str) -> int:
    """An age. A number without a unit is seconds, unless it looks like a count of days, as 30 and 3650 do."""
    seconds, number = parse_duration(text), text.strip()
    if lacks_unit(text) and (0 < seconds < 3600 or (seconds < 86400 and seconds % 60)):
        raise ValueError(f"{text!r} has no unit, so it would be seconds; write {number}d for days, or {number}s")
    return int(seconds * 1e9)


def standing_size(text: str) -> int:
    """The size that a daemon keeps its archive to."""
    if (size := byte_count(text)) < _SMALLEST_ARCHIVE_BYTES:
        least = f"{_SMALLEST_ARCHIVE_BYTES >> 10}KiB"
        raise ValueError(f"{text!r} would delete data as it is written; give at least {least}, such as 10GiB")
    return size


def standing_age_ns(text: str) -> int:
    """The age that a daemon keeps its archive to."""
    if (age := age_ns(text)) < 10**9:
        raise ValueError(f"{text!r} would delete data as it is written; give at least 1s, such as 14d")
    return age


def locked_bytes(text: str) -> int:
    if not (size := byte_count(text)):
        raise ValueError(f"{text!r} leaves no room for samples; give a size such as 64MiB")
    return size


def disk_reserve(text: str) -> Reserve:
    """A size, or a percentage of the filesystem."""
    match = _SHARE.fullmatch(text.strip())
    if not match or match[2] != "%":
        try:
            return Reserve.of(byte_count(text))
        except ValueError as error:
            raise ValueError(f"{error}, or a share such as 5%") from None
    if float(match[1]) >= 100:
        raise ValueError(f"{text!r} leaves no room to write in; give the share that stays free, such as 5%")
    return Reserve(float(match[1]), at_most=None)


def cpu_share(text: str) -> float:
    """CPUs, from `20%`, `0.2` or Kubernetes' `200m`."""
    match = _SHARE.fullmatch(text.strip())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a share of a CPU; write it as 20%, 0.2 or 200m")
    return float(match[1]) / {"": 1, "%": 100, "m": 1000}[match[2]]


def slowdown(text: str) -> float:
    """A share of a job's time, from `1%` or `0.01`."""
    match = _SHARE.fullmatch(text.strip())
    if not match or match[2] == "m" or not float(match[1]):
        raise ValueError(f"{text!r} is not a share of a job's time; write it as 1% or 0.01")
    if not match[2] and float(match[1]) >= _LEAST_AMBIGUOUS_SHARE:
        raise ValueError(f"{text!r} has no %, so it would be {100 * float(match[1]):g}%; write {match[1]}%")
    return float(match[1]) / (100 if match[2] else 1)
