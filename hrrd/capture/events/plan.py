"""The events that every thread of a capture gets, worked out once by asking the kernel."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from hrrd.capture.events.counters import CPU_TIME, Counter, choose_counters, may_count_kernel, procfs_counters
from hrrd.capture.events.exit_records import has_exit_records
from hrrd.config.capture import CaptureOptions
from hrrd.errors import PerfError, UsageError
from hrrd.host.files import PROC_ROOT, SYS_ROOT, read_text
from hrrd.perf import Attr, Decoder, Event, Group, ReadFormat, SampleType, parse_event
from hrrd.perf.abi import Breakpoint
from hrrd.perf.counts import ReadLayout
from hrrd.perf.explain import max_sample_rate, sample_rate_problem
from hrrd.records import CaptureInfo
from hrrd.stacks.unwind.machines import NATIVE, X86_64

# Every event that writes to the shared rings starts its samples, and ends its other records, alike.
COMMON_SAMPLE_TYPE = SampleType.IDENTIFIER | SampleType.IP | SampleType.TID | SampleType.TIME
COMMON_FIELDS = {"sample_id_all": 1, "use_clockid": 1, "clockid": time.CLOCK_MONOTONIC}
_READ_FORMAT = ReadFormat.GROUP | ReadFormat.ID | ReadFormat.TOTAL_TIME_ENABLED | ReadFormat.TOTAL_TIME_RUNNING
SIDE_BAND = {"task": 1, "comm": 1, "comm_exec": 1, "mmap": 1, "mmap2": 1}

_INHERITED = ("group-read", "fallback")
_MAX_STACK_BYTES = 65528
_SHIFTED_CLOCK = "a time namespace shifts the monotonic clock away from the kernel's records; run hrrd outside it"
_NO_WAIT_STACKS = "where threads wait is unknown: that needs CAP_PERFMON or kernel.perf_event_paranoid=1"


def clock_problem() -> str | None:
    """Records bear the host's time, which must be ours for them to be put in order."""
    offsets = (read_text(PROC_ROOT / "self/timens_offsets") or "").split()
    return _SHIFTED_CLOCK if offsets[:1] == ["monotonic"] and offsets[1:3] != ["0", "0"] else None


@dataclass(eq=False)
class Plan:
    """`period` is None when the kernel adjusts it to keep up a frequency; each sample then states its own."""

    options: CaptureOptions
    counters: list[Counter]
    absent: dict[str, str]
    period: int | None
    strategy: str
    counts_lost: bool = True
    rate_problem: str | None = None
    """Why the rate is lower than was asked for."""
    _members: dict[tuple[int, bool], list[tuple[int, Attr]]] = field(default_factory=dict)

    @classmethod
    def make(cls, options: CaptureOptions, sys_root: Path = SYS_ROOT, *, may_lower_rate: bool = False) -> Plan:
        """A rate above the kernel's limit is a UsageError, unless it may be lowered."""
        if options.strategy == "procfs":
            return cls(options, procfs_counters(), {}, None, "procfs")
        if problem := clock_problem():
            raise PerfError(errno.ETIME, problem)
        counters, absent = choose_counters(options.events, sys_root)
        options, rate_problem = _within_max_sample_rate(options, is_clock=counters[0].info.is_time)
        if rate_problem and not may_lower_rate:
            raise UsageError(rate_problem)
        period = options.period or (10**9 // options.frequency_hz if counters[0].info.is_time else None)
        strategies = _INHERITED if options.strategy == "auto" else (options.strategy,)
        plans = [
            cls(options, counters, absent, period, name, counts_lost, rate_problem)
            for name in strategies
            for counts_lost in (True, False)
        ]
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
        self.loses_exits = self.inherits and not has_exit_records()
        self.has_one_exit_record = self.group_reads and not self.loses_exits
        """Whether only a group's last member reports an exit. The kernel takes it out first, so it has all values.
        Without group reads every member needs `inherit_stat`, to get its count back when events are swapped."""
        self.is_polled = not self.inherits and self.strategy != "cgroup"
        """Whether births and exits must be found in procfs, for want of records."""
        self.samples = self.strategy not in ("counting", "procfs")
        self.read_format = _READ_FORMAT | (ReadFormat.LOST if self.counts_lost else 0)
        self.read_layout = ReadLayout(self.read_format)
        self.has_callchains = self.options.stacks != "none"
        self.unwinds = self.options.stacks == "full"
        self.is_watch = self.period == 1 and self.counters[0].is_breakpoint
        """Whether every hit of every breakpoint is a sample."""
        self.trailing = {at for at, counter in enumerate(self.counters) if _traps_after_writing(counter)}
        self.follows_waits = bool(self.options.off_cpu) and not self.is_polled
        self.has_wait_stacks = self.follows_waits and self.has_callchains and may_count_kernel()
        self.wait_period_ns = 10**9 // self.options.frequency_hz if self.options.waits == "sampled" else 0
        self.waits_problem = None
        if self.options.off_cpu and not self.follows_waits:
            self.waits_problem = f"waits are not recorded with the strategy {self.strategy}"
        elif self.follows_waits and self.has_callchains and not self.has_wait_stacks:
            self.waits_problem = _NO_WAIT_STACKS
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
        return len(cpus) * (len(self._places()) + self.follows_waits + self.has_wait_stacks)

    def _places(self) -> list[int]:
        """Without inheritance nothing leaves exit records, so members would serve only a cgroup's own totals."""
        places = range(len(self.counters) if self.inherits or self.strategy == "cgroup" else self.samples)
        return [at for at in places if self.inherits or not at or at not in self.multiplexable]

    def members(self, cpu: int, *, on_exec: bool) -> list[tuple[int, Attr]]:
        """One CPU's group, with each member's place among the counters. Empty if the trigger cannot count there."""
        if (cpu, on_exec) not in self._members:
            fields = dict(self._fields(), inherit_stat=self.inherits and not self.has_one_exit_record)
            members = [
                (at, spec.attr(sample_type=COMMON_SAMPLE_TYPE, read_format=self.read_format, **fields))
                for at in self._places()
                if (spec := self.counters[at].on_cpu(cpu))
            ]
            if members and members[0][0] == 0:
                members = [(at, self._sampling(attr) if self._triggers(at) else attr) for at, attr in members]
                members[0] = (0, members[0][1].replace(disabled=1, enable_on_exec=on_exec, **SIDE_BAND))
                if self.has_one_exit_record:
                    members[-1] = (members[-1][0], members[-1][1].replace(inherit_stat=1))
            else:
                members = []
            self._members[cpu, on_exec] = members
        return self._members[cpu, on_exec]

    def wait_events(self, *, on_exec: bool) -> list[Attr]:
        """The event that reports switches and, if there can be one, the event that takes a stack at each."""
        fields = dict(self._fields(), disabled=1, enable_on_exec=on_exec, sample_type=COMMON_SAMPLE_TYPE)
        events = [parse_event("dummy:u").attr(context_switch=1, **fields)] if self.follows_waits else []
        if self.has_wait_stacks:
            events.append(self._with_stacks(parse_event("context-switches").attr(sample_period=1, **fields)))
        return events

    def _fields(self) -> dict[str, int]:
        return dict(COMMON_FIELDS, inherit=self.inherits, inherit_thread=self.inherits and not self.options.children)

    def _triggers(self, place: int) -> bool:
        return not place or (self.is_watch and self.counters[place].is_breakpoint)

    def _sampling(self, attr: Attr) -> Attr:
        sample_type = COMMON_SAMPLE_TYPE | (SampleType.READ if self.group_reads else 0)
        # With a fixed period, PERIOD would make a software event take a sample at every occurrence.
        sample_type |= 0 if self.period else SampleType.PERIOD
        rate = {"sample_period": self.period} if self.period else {"freq": 1, "sample_freq": self.options.frequency_hz}
        return self._with_stacks(attr.replace(sample_type=sample_type, **rate))

    def _with_stacks(self, attr: Attr) -> Attr:
        if self.has_callchains:
            # Without the exclusion, newer kernels refuse ordinary users.
            sample_type = attr.sample_type | SampleType.CALLCHAIN
            attr = attr.replace(sample_type=sample_type, exclude_callchain_kernel=attr.exclude_kernel)
        if self.unwinds:
            attr = attr.replace(
                sample_type=attr.sample_type | SampleType.REGS_USER | SampleType.STACK_USER,
                sample_regs_user=NATIVE.perf_mask,
                sample_stack_user=min(self.options.stack_bytes, _MAX_STACK_BYTES) & ~7,
            )
        return attr


def _within_max_sample_rate(options: CaptureOptions, *, is_clock: bool) -> tuple[CaptureOptions, str | None]:
    """The options with a rate that the kernel allows and, if that is a lower one, the reason."""
    limit = max_sample_rate()
    if not limit or options.strategy == "counting":
        return options, None
    if options.period is None:
        problem = sample_rate_problem(options.frequency_hz, limit)
        return replace(options, frequency_hz=min(options.frequency_hz, limit)), problem
    if is_clock and (problem := sample_rate_problem(10**9 // options.period, limit)):
        return replace(options, period=10**9 // limit), f"a period of {options.period} ns is too short: {problem}"
    return options, None


def _traps_after_writing(counter: Counter) -> bool:
    return NATIVE is X86_64 and counter.is_breakpoint and counter.variants[0].fields["bp_type"] == Breakpoint.W
