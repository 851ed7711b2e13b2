"""The events that every thread of a capture gets, worked out once by asking the kernel."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from hrrd.capture.counters import CPU_TIME, Counter, choose_counters, procfs_counters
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
SIDE_BAND = {"task": 1, "comm": 1, "comm_exec": 1, "mmap": 1, "mmap2": 1}


_INHERITED = ("group-read", "fallback")


@dataclass(eq=False)
class Plan:
    """`period` is None when the kernel adjusts it to keep up a frequency; each sample then states its own."""

    options: CaptureOptions
    counters: list[Counter]
    absent: dict[str, str]
    period: int | None
    strategy: str
    counts_lost: bool = True
    _members: dict[tuple[int, bool], list[tuple[int, Attr]]] = field(default_factory=dict)

    @classmethod
    def make(cls, options: CaptureOptions, sys_root: Path = SYS_ROOT) -> Plan:
        if options.period is None and (problem := sample_rate_problem(options.frequency_hz)):
            raise UsageError(problem)
        if options.strategy == "procfs":
            return cls(options, procfs_counters(), {}, None, "procfs")
        counters, absent = choose_counters(options.events, sys_root)
        period = options.period or (10**9 // options.frequency_hz if counters[0].info.is_time else None)
        if period and counters[0].info.is_time and (problem := sample_rate_problem(10**9 // period)):
            raise UsageError(f"a period of {period} ns is too short: {problem}")
        strategies = _INHERITED if options.strategy == "auto" else (options.strategy,)
        plans = [cls(options, counters, absent, period, name, lost) for name in strategies for lost in (True, False)]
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
        cpu = min(self.counters[0].variants[0].cpus or os.sched_getaffinity(0))
        if members := self.members(cpu, on_exec=False):
            Event(members[0][1], cpu=cpu, name=f"{self.counters[0].info.name} for sampling").close()
            Group((attr for _, attr in members), cpu=cpu).close()

    def __post_init__(self) -> None:
        self.group_reads = self.strategy == "group-read"
        self.inherits = self.strategy in _INHERITED
        self.is_polled = not self.inherits and self.strategy != "cgroup"
        """Whether births and exits must be found in procfs, for want of records."""
        self.samples = self.strategy not in ("counting", "procfs")
        self.read_format = _READ_FORMAT | (ReadFormat.LOST if self.counts_lost else 0)
        self.read_layout = ReadLayout(self.read_format)
        self.has_callchains = self.options.stacks != "none"
        self.multiplexable = [at for at, counter in enumerate(self.counters) if counter.info.multiplexable]
        self.cpu_time_index = [counter.info.name for counter in self.counters].index(CPU_TIME)
        self.decoder = Decoder(Attr(sample_type=COMMON_SAMPLE_TYPE, read_format=self.read_format, **COMMON_FIELDS))
        self.info = CaptureInfo(
            strategy=self.strategy,
            counters=tuple(counter.info for counter in self.counters),
            stacks=self.options.stacks if self.samples else "none",
            frequency_hz=self.options.frequency_hz if self.samples and not self.options.period else None,
            period=self.period if self.samples else None,
            absent_counters=self.absent,
        )

    def from_procfs(self, cpu_ns: int | None, faults: int, context_switches: int = 0) -> list[int]:
        """Figures from procfs, each in its counter's place."""
        known = {CPU_TIME: cpu_ns or 0, "page-faults": faults, "context-switches": context_switches}
        # procfs includes faults taken in kernel mode, so it overstates a user-only count. It is still
        # better than nothing where samples carry no values.
        return [known.get(c.info.name, 0) * (not c.info.user_only or not self.group_reads) for c in self.counters]

    def event_count(self, cpus: Collection[int]) -> int:
        """How many events it takes to cover one thread, or one cgroup."""
        return len(cpus) * len(self._places())

    def _places(self) -> list[int]:
        """Without inheritance nothing leaves exit records, so members would serve only a cgroup's own totals."""
        places = range(len(self.counters) if self.inherits or self.strategy == "cgroup" else self.samples)
        return [at for at in places if self.inherits or not at or at not in self.multiplexable]

    def members(self, cpu: int, *, on_exec: bool) -> list[tuple[int, Attr]]:
        """One CPU's group, with each member's place among the counters. Empty if the trigger cannot count there."""
        if (cpu, on_exec) not in self._members:
            fields = dict(COMMON_FIELDS, inherit=self.inherits, inherit_stat=self.inherits)
            members = [
                (at, spec.attr(sample_type=COMMON_SAMPLE_TYPE, read_format=self.read_format, **fields))
                for at in self._places()
                if (spec := self.counters[at].on_cpu(cpu))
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
        return attr.replace(
            sample_type=sample_type,
            disabled=1,
            enable_on_exec=on_exec,
            exclude_callchain_kernel=attr.exclude_kernel,  # without it, newer kernels refuse ordinary users
            **rate,
            **SIDE_BAND,
        )
