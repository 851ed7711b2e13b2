"""Keeps a fault in one part of hrrd from ending the others, and from going unnoticed."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator

from hrrd.records import SourceStatus

log = logging.getLogger(__name__)

_REPORTED_FOR_S = 60
_latest: dict[str, tuple[float, str]] = {}
_quiet_until_s: dict[str, float] = {}


def report_fault(part: str, error: Exception) -> None:
    """For an exception that nothing expected. `part` completes "a fault in ...". Any thread may call it."""
    _latest[part] = (time.monotonic(), repr(error))
    if time.monotonic() >= _quiet_until_s.get(part, 0):
        _quiet_until_s[part] = time.monotonic() + _REPORTED_FOR_S
        log.error("An internal error in %s: %r", part, error, exc_info=error)


@contextlib.contextmanager
def contain_faults(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report_fault(part, error)


def fault_status() -> SourceStatus:
    """It is `failed` for a minute after any fault in this process."""
    since_s = time.monotonic() - _REPORTED_FOR_S
    recent = [f"an error in {part}: {error}" for part, (at_s, error) in _latest.copy().items() if at_s > since_s]
    return SourceStatus("internal", "failed" if recent else "working", "; ".join(recent))
