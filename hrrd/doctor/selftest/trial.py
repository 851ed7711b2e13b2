"""What the checks share. Each runs in a process of its own, so none has to tidy up."""

from __future__ import annotations

import errno
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from hrrd.errors import PerfError
from hrrd.perf import Attr, Event, EventSpec, SampleType, breakpoint_event, parse_event

THREADS = 5

_DUMMY = parse_event("dummy")
_GROUP_READS = {"inherit": 1, "sample_period": 1, "sample_type": SampleType.READ | SampleType.TID}
_FEATURES: dict[str, tuple[EventSpec, dict[str, int], str]] = {
    "hardware breakpoints": (breakpoint_event(0x10000), {}, ""),
    "inherit_thread": (_DUMMY, {"inherit": 1, "inherit_thread": 1}, "5.13"),
    "remove_on_exec": (_DUMMY, {"remove_on_exec": 1}, "5.13"),
    "sigtrap": (_DUMMY, {"remove_on_exec": 1, "sigtrap": 1}, "5.13"),
    "inherited group reads": (_DUMMY, _GROUP_READS, "6.12"),
}


class FailedError(Exception):
    """A self-check has failed. The message says what the kernel did instead."""


@dataclass(frozen=True)
class Trial:
    """What one self-check runs with. It can leave an attribute out, to show that the check fails without it."""

    leave_out: Collection[str] = ()

    def kept(self, **fields: int) -> dict[str, int]:
        return {name: value for name, value in fields.items() if name not in self.leave_out}

    def attr(self, spec: EventSpec, **fields: int) -> Attr:
        """In user mode only, which needs no privilege."""
        return spec.attr(exclude_kernel=1, exclude_hv=1, **self.kept(**fields))


class Check(NamedTuple):
    """One self-check of a perf_event feature. `run` says what it saw, or raises FailedError."""

    run: Callable[[Trial], str]
    needs: tuple[str, ...] = ()


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise FailedError(otherwise)


def missing_feature(names: Iterable[str]) -> str | None:
    """Why the first of these features that cannot be had is missing."""
    features = {"perf events": (_DUMMY, {}, ""), **{name: _FEATURES[name] for name in names}}
    for name, (spec, fields, since) in features.items():
        try:
            Event(Trial().attr(spec, disabled=1, **fields), name=name).close()
        except PerfError as error:
            if since and error.errno in (errno.EINVAL, errno.E2BIG):
                return f"this kernel lacks {name}, added in Linux {since}"
            return str(error)
    return None
