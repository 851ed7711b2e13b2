"""The sampling events of one family of processes: a group for each CPU, on each of its threads or on its cgroup."""

from __future__ import annotations

import contextlib
import errno
import select
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

from hrrd.capture.events.fd_budget import SAMPLING_SHARE
from hrrd.capture.events.plan import Plan
from hrrd.capture.events.registry import EventInfo, EventRegistry, Owner
from hrrd.capture.events.signal_event import CRASH_FILTER
from hrrd.errors import PerfError
from hrrd.perf import Attr, Event, parse_event

_NOT_INHERITED = parse_event("dummy:u").attr(disabled=1)


class _CpuGroup(NamedTuple):
    """One CPU's events, the leader first, with the position of each among the plan's counters."""

    counter_indexes: tuple[int, ...]
    events: list[Event]


@dataclass(eq=False)
class _TargetEvents:
    """The events opened on one thread or cgroup. They outlive a thread while anything that inherited them lives."""

    target: int
    name: str
    flags: int
    groups: list[_CpuGroup] = field(default_factory=list)
    switch_events: list[Event] = field(default_factory=list)
    signal_events: list[Event] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    lost: int = 0

    def all(self) -> list[Event]:
        return [*(event for group in self.groups for event in group.events), *self.switch_events, *self.signal_events]


class EventSet(Generic[Owner]):
    """Opens, stops and closes a family's events, and reads what they have counted and lost."""

    def __init__(self, plan: Plan, registry: EventRegistry[Owner]) -> None:
        self.open_count = 0
        self.reports_switches = self.reports_signals = True
        self.signals_problem: str | None = None
        """Why the kernel refused an event for signals. The capture goes on without."""
        self._plan, self._registry = plan, registry
        self._targets: list[_TargetEvents] = []
        self._counted_by_closed = [0] * len(plan.counters)
        self._lost_by_closed = self._lost_reported = 0
        self.lost_is_readable = plan.counts_lost

    @property
    def count_for_a_target(self) -> int:
        return self._plan.event_count(self._registry.rings.by_cpu)

    def open_on_thread(self, owner: Owner, tid: int, *, on_exec: bool = False) -> None:
        """Open a thread's groups, on every CPU or on none. Raises PerfError.

        A thread that it starts meanwhile may inherit a copy that stays disabled, and the kernel may swap that with
        the original at a context switch. It swaps nothing while the thread has an event that is not inherited
        (kernel/events/core.c, perf_event_init_context and context_equiv).
        """
        name = f"events on task {tid}"
        with Event(_NOT_INHERITED, tid, name=name) if self._plan.layout.inherit else contextlib.nullcontext():
            self.open(owner, tid, name, on_exec=on_exec)

    def open_on_cpu(self, owner: Owner, tid: int, cpu: int, period: int) -> None:
        """Sample a thread only while it runs on one CPU, with a period of its own. Raises PerfError."""
        if cpu in self._registry.rings.by_cpu:
            group = [(at, attr.replace(sample_period=period)) for at, attr in self._plan.members(cpu, on_exec=False)]
            self._open(owner, _TargetEvents(tid, f"events on task {tid}", 0), {cpu: group}, on_exec=False)

    def open(self, owner: Owner, target: int, name: str, *, flags: int = 0, on_exec: bool = False) -> None:
        """`target` and `flags` are as for perf_event_open. Raises PerfError."""
        members = {cpu: self._plan.members(cpu, on_exec=on_exec) for cpu in self._registry.rings.by_cpu}
        self._open(owner, _TargetEvents(target, name, flags), members, on_exec=on_exec)

    def _open(
        self, owner: Owner, opened: _TargetEvents, members: dict[int, list[tuple[int, Attr]]], *, on_exec: bool
    ) -> None:
        members = {cpu: group for cpu, group in members.items() if group}
        switch_attrs, signal_attr = self._plan.switch_events(on_exec=on_exec), self._plan.signal_event(on_exec=on_exec)
        needed = sum(len(group) + len(switch_attrs) + (signal_attr is not None) for group in members.values())
        self._registry.fds.take(needed, SAMPLING_SHARE)
        try:
            for cpu, group in members.items():
                try:
                    self._open_group(owner, opened, cpu, group)
                    self._open_switch_events(owner, opened, cpu, switch_attrs)
                    if signal_attr is not None:
                        self._open_signal_event(owner, opened, cpu, signal_attr)
                except PerfError as error:
                    if error.errno != errno.ENODEV:  # which means that the CPU has gone offline
                        raise
            if not on_exec:
                self._enable(opened)
        except PerfError:
            self._registry.fds.give_back(needed - len(opened.all()))
            self._close(opened)
            raise
        self._registry.fds.give_back(needed - len(opened.all()))
        if opened.groups:
            self._targets.append(opened)

    def _open_group(self, owner: Owner, opened: _TargetEvents, cpu: int, members: list[tuple[int, Attr]]) -> None:
        rings, group = self._registry.rings, _CpuGroup(tuple(index for index, _ in members), [])
        leader_id = 0
        for index, attr in members:
            leader = group.events[0] if group.events else None
            event = Event(attr, opened.target, cpu, leader=leader, flags=opened.flags, name=opened.name)
            if leader is None:
                opened.groups.append(group)
            group.events.append(event)
            self.open_count += 1
            writes_only_exits = self._plan.has_one_exit_record and not attr.sample_period
            (rings.for_exits if writes_only_exits and cpu in rings.for_exits else rings.by_cpu)[cpu].connect(event)
            opened.ids.append(event_id := event.id)
            leader_id = leader_id or event_id
            self._registry.register(event_id, EventInfo(owner, index, group.counter_indexes, leader_id))

    def _open_switch_events(self, owner: Owner, opened: _TargetEvents, cpu: int, attrs: list[Attr]) -> None:
        rings = self._registry.rings
        for attr, ring_by_cpu in zip(attrs, (rings.by_cpu, rings.for_waits), strict=False):
            if cpu in ring_by_cpu:
                event = Event(attr, opened.target, cpu, flags=opened.flags, name=opened.name)
                opened.switch_events.append(event)
                self.open_count += 1
                ring_by_cpu[cpu].connect(event)
                opened.ids.append(event_id := event.id)
                self._registry.register(event_id, EventInfo(owner))

    def _open_signal_event(self, owner: Owner, opened: _TargetEvents, cpu: int, attr: Attr) -> None:
        try:
            with contextlib.ExitStack() as on_failure:
                event = on_failure.enter_context(Event(attr, opened.target, cpu, flags=opened.flags, name=opened.name))
                event.set_filter(CRASH_FILTER)
                self._registry.rings.by_cpu[cpu].connect(event)
                on_failure.pop_all()
        except PerfError as error:
            if error.errno in (errno.ESRCH, errno.ENODEV):
                raise
            self.signals_problem = error.reason
            return
        opened.signal_events.append(event)
        self.open_count += 1
        opened.ids.append(event_id := event.id)
        self._registry.register(event_id, EventInfo(owner, reports_signals=True))

    def _enable(self, opened: _TargetEvents) -> None:
        for group in opened.groups:
            group.events[0].enable()
        if self.reports_switches:
            for event in opened.switch_events:
                event.enable()
        if self.reports_signals:
            for event in opened.signal_events:
                event.enable()

    def enable_signals(self) -> None:
        self.reports_signals = True
        for event in self._signal_events():
            event.enable()

    def disable_signals(self) -> None:
        self.reports_signals = False
        for event in self._signal_events():
            event.disable()

    def enable_switches(self) -> None:
        self.reports_switches = True
        for event in self._switch_events():
            event.enable()

    def disable_switches(self) -> None:
        self.reports_switches = False
        for event in self._switch_events():
            event.disable()

    def read_totals(self) -> list[int] | None:
        """What the events have counted, inherited copies included. None if a CPU has gone offline."""
        try:
            return self._add_counts(self._counted_by_closed, self._groups())
        except PerfError:
            return None

    def note_estimated_loss(self, lost: int) -> None:
        """`take_lost` will not give these again."""
        self._lost_reported += lost

    def take_lost(self) -> int:
        """How many records the kernel has dropped since the last call."""
        total = self._lost_by_closed + sum(map(self._read_lost, self._targets))
        before, self._lost_reported = self._lost_reported, max(total, self._lost_reported)
        return self._lost_reported - before

    def close_on_thread(self, tid: int) -> None:
        for opened in [opened for opened in self._targets if opened.target == tid]:
            self._read_and_close(opened)

    def close_hung_up(self) -> None:
        """Close the groups whose thread has ended, once nothing that inherited them lives: they then give POLLHUP."""
        poller, by_fd = select.poll(), {opened.groups[0].events[0].fileno(): opened for opened in self._targets}
        for fd in by_fd:
            poller.register(fd, 0)
        for fd, _ in poller.poll(0):
            self._read_and_close(by_fd[fd])

    def stop(self) -> None:
        """Stop sampling, here and in every inherited copy."""
        for group in self._groups():
            group.events[0].disable()
        for event in (*self._switch_events(), *self._signal_events()):
            event.disable()

    def close(self) -> None:
        while self._targets:
            self._close(self._targets.pop())

    def _groups(self) -> Iterator[_CpuGroup]:
        return (group for opened in self._targets for group in opened.groups)

    def _switch_events(self) -> Iterator[Event]:
        return (event for opened in self._targets for event in opened.switch_events)

    def _signal_events(self) -> Iterator[Event]:
        return (event for opened in self._targets for event in opened.signal_events)

    def _add_counts(self, start: list[int], groups: Iterable[_CpuGroup]) -> list[int]:
        sums = list(start)
        for group in groups:
            for index, value in zip(group.counter_indexes, group.events[0].read().values, strict=False):
                if index not in self._plan.multiplexable:
                    sums[index] += value
        return sums

    def _read_lost(self, opened: _TargetEvents) -> int:
        if self._plan.counts_lost:
            try:
                opened.lost = sum(count.lost or 0 for group in opened.groups for count in group.events[0].read().counts)
            except PerfError:
                # A thread inherited a group that was not yet whole (kernel/events/core.c, __perf_read_group_add).
                self.lost_is_readable = False
        return opened.lost

    def _read_and_close(self, opened: _TargetEvents) -> None:
        self._lost_by_closed += self._read_lost(opened)
        if self._plan.loses_exits:
            with contextlib.suppress(PerfError):
                self._counted_by_closed = self._add_counts(self._counted_by_closed, opened.groups)
        self._targets.remove(opened)
        self._close(opened)

    def _close(self, opened: _TargetEvents) -> None:
        events = opened.all()
        for event in events:
            event.close()
        self.open_count -= len(events)
        self._registry.fds.give_back(len(events))
        self._registry.note_closed(opened.ids)
