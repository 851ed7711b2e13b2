"""Plans by options, each worked out once, and what to do where perf_event is refused."""

from __future__ import annotations

import errno
from dataclasses import replace

from hrrd.capture.events.plan import Plan
from hrrd.config.capture import CaptureOptions
from hrrd.errors import PerfError, UsageError
from hrrd.records import SourceStatus

_REFUSALS = (errno.EACCES, errno.EPERM, errno.ENOSYS, errno.ETIME)


class Planner:
    """`refusal` says why perf_event cannot be used at all, if it cannot."""

    def __init__(self) -> None:
        self.refusal: str | None = None
        self._plans: dict[CaptureOptions, Plan] = {}
        self._absent: dict[str, str] = {}

    def check(self, options: CaptureOptions) -> None:
        """Raises HrrdError if options ask for what this host can never give, such as an unknown event."""
        try:
            if options not in self._plans:
                self._plans[options] = Plan.make(options)
            self._absent |= self._plans[options].absent
            self.refusal = None
        except PerfError as error:
            if error.errno not in _REFUSALS:
                raise
            self.refusal = error.reason

    def plan(self, options: CaptureOptions, strategy: str | None = None) -> Plan:
        """For options that have passed `check`. The host may have changed since, which is a PerfError at worst."""
        options = replace(options, strategy=strategy or options.strategy)
        if options not in self._plans:
            try:
                self._plans[options] = Plan.make(options, may_lower_rate=True)
            except UsageError as error:  # as when the PMU of an event has gone
                raise PerfError(errno.EINVAL, str(error)) from None
        return self._plans[options]

    def statuses(self) -> list[SourceStatus]:
        if self.refusal:
            return [SourceStatus("perf", "failed", f"{self.refusal}. Until then only procfs and fdinfo are read")]
        absent = (SourceStatus(f"counter {name}", "absent", reason) for name, reason in self._absent.items())
        return [SourceStatus("perf", "working"), *absent]
