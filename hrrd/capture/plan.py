"""The events that every thread of a capture gets, worked out once by asking the kernel."""

from __future__ import annotations

import errno
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from hrrd.capture.counters import CPU_TIME, Counter, choose_counters
from hrrd.capture.options import CaptureOptions
from hrrd.errors import PerfError, UsageError
from hrrd.host.files import SYS_ROOT
from hrrd.perf import Attr, Decoder, Event, Group, ReadFormat, SampleType
from hrrd.perf.counts import ReadLayout
from hrrd.perf.explain import sample_rate_problem
from hrrd.records import CaptureInfo

# Every event that writes to the shared rings starts its samples, and ends its other records, alike.
COMMON_SAMPLE_TYPE = SampleType.IDENTIFIER | SampleType.IP | SampleType.TID | SampleType.TIME
COMMON_FIELDS = {"sample_id_all": 1, "use_clockid": 1, "clockid": time.CLOCK_MONOTONIC}
_READ_FORMAT = ReadFormat.GROUP | ReadFormat.ID | ReadFormat.TOTAL_TIME_ENABLED | ReadFormat.TOTAL_TIME_RUNNING
_SIDE_BAND = {"task": 1, "comm": 1, "comm_exec": 1, "mmap": 1, "mmap2": 1}


@dataclass(eq=False)
class Plan:
    """`period` is None when the kernel adjusts it to keep up a frequency; each sample then states its own."""

    options: CaptureOptions
    counters: list[Counter]
    absent: dict[str, str]
    period: int | None
    group_reads: bool = True
    counts_lost: bool = True
    _members: dict[tuple[int, bool], list[tuple[int, Attr]]] = field(default_factory=dict)

    @classmethod
    def make(cls, options: CaptureOptions, sys_root: Path = SYS_ROOT) -> Plan:
        if options.period is None and (problem := sample_rate_problem(options.frequency_hz)):
            raise UsageError(problem)
        counters, absent = choose_counters(options.events, sys_root)
        period = options.period or (10**9 // options.frequency_hz if counters[0].info.is_time else None)
        if period and counters[0].info.is_time and (problem := sample_rate_problem(10**9 // period)):
            raise UsageError(f"a period of {period} ns is too short: {problem}")
        group_reads = {"auto": (True, False), "group-read": (True,), "fallback": (False,)}[options.strategy]
        plans = [cls(options, counters, absent, period, reads, lost) for reads in group_reads for lost in (True, False)]
        for plan in plans:
            try:
                plan._try_on_ourselves()
            except PerfError as error:
                if error.errno != errno.EINVAL or plan is plans[-1]:
                    raise
            else:
                break
        return plan

    def _try_on_ourselves(self) -> None:
        cpus = self.counters[0].variants[0].cpus or os.sched_getaffinity(0)
        members = self.members(min(cpus), on_exec=True)
        Event(members[0][1], cpu=min(cpus), name=f"{self.counters[0].info.name} for sampling").close()
        Group((attr for _, attr in members), cpu=min(cpus)).close()

    def __post_init__(self) -> None:
        self.read_format = _READ_FORMAT | (ReadFormat.LOST if self.counts_lost else 0)
        self.read_layout = ReadLayout(self.read_format)
        self.has_callchains = self.options.stacks != "none"
        self.multiplexable = [at for at, counter in enumerate(self.counters) if counter.info.multiplexable]
        self.cpu_time_index = [counter.info.name for counter in self.counters].index(CPU_TIME)
        self.decoder = Decoder(Attr(sample_type=COMMON_SAMPLE_TYPE, read_format=self.read_format, **COMMON_FIELDS))
        self.info = CaptureInfo(
            strategy="group-read" if self.group_reads else "fallback",
            counters=tuple(counter.info for counter in self.counters),
            stacks=self.options.stacks,
            frequency_hz=None if self.options.period else self.options.frequency_hz,
            period=self.period,
            absent_counters=self.absent,
        )

    def members(self, cpu: int, *, on_exec: bool) -> list[tuple[int, Attr]]:
        """One CPU's group, with each member's place among the counters. Empty if the trigger cannot count there."""
        if (cpu, on_exec) not in self._members:
            fields = dict(COMMON_FIELDS, inherit=1, inherit_stat=1, read_format=self.read_format)
            members = [
                (at, spec.attr(sample_type=COMMON_SAMPLE_TYPE, **fields))
                for at, counter in enumerate(self.counters)
                if (spec := counter.on_cpu(cpu))
            ]
            if members and members[0][0] == 0:
                members[0] = (0, self._leader(members[0][1], on_exec))
            else:
                members = []
            self._members[cpu, on_exec] = members
        return self._members[cpu, on_exec]

    def _leader(self, attr: Attr, on_exec: bool) -> Attr:
        sample_type = COMMON_SAMPLE_TYPE
        sample_type |= SampleType.READ if self.group_reads else 0
        sample_type |= SampleType.CALLCHAIN if self.has_callchains else 0
        # With a fixed period, PERIOD would make a software event take a sample at every occurrence.
        sample_type |= 0 if self.period else SampleType.PERIOD
        rate = {"sample_period": self.period} if self.period else {"freq": 1, "sample_freq": self.options.frequency_hz}
        return attr.replace(sample_type=sample_type, disabled=1, enable_on_exec=on_exec, **rate, **_SIDE_BAND)
