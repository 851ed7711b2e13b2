"""The sampling events that cover one family of processes: a group for each attached thread and CPU."""

from __future__ import annotations

import contextlib
import errno
import select
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.events.plan import Plan
from hrrd.capture.rings.ring_set import RingSet
from hrrd.capture.strategies.unattributed import SHORT_LIVED, Remainder
from hrrd.errors import PerfError
from hrrd.perf import Attr, Event, parse_event
from hrrd.records import Counts, Thread

if TYPE_CHECKING:
    from hrrd.capture.tasks.process import CapturedProcess

SAMPLING_SHARE = 0.8
MAX_EVENTS = 8000  # for one family: about 12 MB in the kernel, and 0.12 s to open
_ID_GRACE_NS = 5 * 10**9
_NOT_INHERITED = parse_event("dummy:u").attr(disabled=1)


class Origin(NamedTuple):
    """What an event id stands for. `places` are where each member of its group belongs among the counters.

    The events that follow waits are in no group, and have no places.
    """

    attachment: Attachment
    place: int
    places: tuple[int, ...]
    leader: int


@dataclass
class Wiring:
    """What all attachments share. An id is kept for a while after its event, whose records may still be unread."""

    rings: RingSet
    descriptors: FdBudget
    origins: dict[int, Origin] = field(default_factory=dict)
    retired: deque[tuple[int, list[int]]] = field(default_factory=deque)

    def forget_retired(self, drained_ns: int) -> None:
        """By how far the rings have been read, and not by the clock: on a starved host one step can take seconds."""
        while self.retired and self.retired[0][0] + _ID_GRACE_NS < drained_ns:
            for event_id in self.retired.popleft()[1]:
                del self.origins[event_id]


class _Anchor:
    """The groups opened on one thread. They outlive it for as long as anything that inherited them lives."""

    def __init__(self, target: int) -> None:
        self.target = target
        self.groups: list[tuple[tuple[int, ...], list[Event]]] = []
        self.for_waits: list[Event] = []
        self.ids: list[int] = []
        self.lost = 0


class Attachment:
    """`totals` adds up the counters of all its members, past and present."""

    def __init__(self, plan: Plan, wiring: Wiring) -> None:
        self.plan = plan
        self.members: dict[CapturedProcess, None] = {}
        self.totals = [0] * len(plan.counters)
        self.max_events = MAX_EVENTS
        self.births = 0
        self.lost_in_records = 0
        self.strays = 0
        """Samples of processes that came and went while records were being lost."""
        self.switch_records = self.switches_since_ns = 0
        self.is_resting = False
        """Whether waits are not followed for now."""
        self.is_closed = False
        self.successor: Attachment | None = None
        self.unmetered_in: set[int] = set()
        """Up to two pids in which a thread has ended with neither a meter nor an exit record; 0 for a main thread."""
        self.counts_others = False
        """Whether its events also count a process that is not wanted, or some thread twice."""
        self._released = [0] * len(plan.counters)
        self._remainder = Remainder(Thread(0, SHORT_LIVED), time.monotonic_ns())
        self._remainder.take(time.monotonic_ns(), self._released, self.totals)
        self._wiring = wiring
        self._anchors: list[_Anchor] = []
        self._opened = 0
        self._lost_by_closed = self._lost_reported = 0
        self._lost_is_readable = plan.counts_lost

    @property
    def is_over(self) -> bool:
        return not self.members and not self._anchors

    @property
    def events_for_a_thread(self) -> int:
        return self.plan.event_count(self._wiring.rings.by_cpu)

    @property
    def events(self) -> int:
        """How many events the kernel holds for it, inherited copies included."""
        threads = sum(len(process.threads) for process in self.members) if self.plan.inherits else 0
        return max(self._opened, threads * self.events_for_a_thread)

    def cover(self, tid: int, *, on_exec: bool = False) -> None:
        """Open a thread's groups, on every CPU or on none.

        A thread that it starts meanwhile may inherit a copy that stays disabled, and the kernel may swap that with
        the original at a switch. It swaps nothing while the thread has an event that is not inherited.
        """
        name = f"events on task {tid}"
        with Event(_NOT_INHERITED, tid, name=name) if self.plan.inherits else contextlib.nullcontext():
            self._open(tid, name, on_exec=on_exec)

    def uncover(self, tid: int) -> None:
        for anchor in [anchor for anchor in self._anchors if anchor.target == tid]:
            self._release(anchor)

    def _open(self, target: int, name: str, *, on_exec: bool = False, flags: int = 0) -> None:
        rings, descriptors = self._wiring.rings.by_cpu, self._wiring.descriptors
        members = {cpu: found for cpu in rings if (found := self.plan.members(cpu, on_exec=on_exec))}
        for_waits = self.plan.wait_events(on_exec=on_exec)
        needed = sum(len(found) + len(for_waits) for found in members.values())
        descriptors.take(needed, SAMPLING_SHARE)
        anchor, before = _Anchor(target), self._opened
        try:
            for cpu, found in members.items():
                try:
                    self._open_group(anchor, cpu, found, name, flags)
                    self._open_for_waits(anchor, cpu, for_waits, name, flags)
                except PerfError as error:
                    if error.errno != errno.ENODEV:  # which means that the CPU has gone offline
                        raise
            if not on_exec:
                for _, group in anchor.groups:
                    group[0].enable()
                for event in () if self.is_resting else anchor.for_waits:
                    event.enable()
        except PerfError:
            descriptors.give_back(needed - (self._opened - before))
            self._close(anchor)
            raise
        descriptors.give_back(needed - (self._opened - before))
        if anchor.groups:
            self._anchors.append(anchor)

    def _open_group(self, anchor: _Anchor, cpu: int, members: list[tuple[int, Attr]], name: str, flags: int) -> None:
        places = tuple(place for place, _ in members)
        events: list[Event] = []
        rings = self._wiring.rings
        for place, attr in members:
            event = Event(attr, anchor.target, cpu, leader=events[0] if events else None, flags=flags, name=name)
            if not events:
                anchor.groups.append((places, events))
            events.append(event)
            self._opened += 1
            only_exits = self.plan.has_one_exit_record and not attr.sample_period and cpu in rings.for_exits
            (rings.for_exits if only_exits else rings.by_cpu)[cpu].connect(event)
            anchor.ids.append(event.id)
            self._wiring.origins[anchor.ids[-1]] = Origin(self, place, places, anchor.ids[-len(events)])

    def _open_for_waits(self, anchor: _Anchor, cpu: int, attrs: list[Attr], name: str, flags: int) -> None:
        rings = self._wiring.rings
        for attr, table in zip(attrs, (rings.by_cpu, rings.for_waits), strict=False):
            if cpu in table:
                anchor.for_waits.append(event := Event(attr, anchor.target, cpu, flags=flags, name=name))
                self._opened += 1
                table[cpu].connect(event)
                anchor.ids.append(event.id)
                self._wiring.origins[anchor.ids[-1]] = Origin(self, -1, (), 0)

    def follow_waits(self, now_ns: int) -> None:
        self.is_resting, self.switch_records, self.switches_since_ns = False, 0, now_ns
        for anchor in self._anchors:
            for event in anchor.for_waits:
                event.enable()

    def rest_from_waits(self, now_ns: int) -> None:
        self.is_resting, self.switches_since_ns = True, now_ns
        for anchor in self._anchors:
            for event in anchor.for_waits:
                event.disable()

    def _groups(self) -> Iterator[tuple[tuple[int, ...], list[Event]]]:
        return (pair for anchor in self._anchors for pair in anchor.groups)

    def take_remainder(self, now_ns: int, *, last: bool = False) -> Counts | None:
        """What its events have counted beyond its processes' totals, which may miss the short-lived."""
        try:
            whole = self._add_counts(self._released, self._groups())
        except PerfError:  # a CPU has gone offline, and the events are about to be opened anew
            return None
        return self._remainder.take(now_ns, whole, self.totals, last=last)

    def _add_counts(self, start: list[int], groups: Iterable[tuple[tuple[int, ...], list[Event]]]) -> list[int]:
        sums = list(start)
        for places, group in groups:
            for place, value in zip(places, group[0].read().values, strict=False):
                sums[place] += value * (place not in self.plan.multiplexable)
        return sums

    def take_lost(self) -> int:
        """How many records the kernel has dropped since the last call."""
        total = self._lost_by_closed + sum(map(self._read_lost, self._anchors))
        if not self._lost_is_readable:
            total = max(total, self.lost_in_records)
        total += self.strays
        new, self._lost_reported = max(0, total - self._lost_reported), max(total, self._lost_reported)
        return new

    def _read_lost(self, anchor: _Anchor) -> int:
        if self.plan.counts_lost:
            try:
                anchor.lost = sum(count.lost or 0 for _, group in anchor.groups for count in group[0].read().counts)
            except PerfError:  # a thread inherited a group that was not yet whole
                self._lost_is_readable = False
        return anchor.lost

    def release_finished(self) -> None:
        """Close the groups that nothing is left to inherit from."""
        poller, by_fd = select.poll(), {anchor.groups[0][1][0].fileno(): anchor for anchor in self._anchors}
        for fd in by_fd:
            poller.register(fd, 0)
        for fd, _ in poller.poll(0):
            self._release(by_fd[fd])

    def stop(self) -> None:
        """Stop sampling, here and in every inherited copy."""
        for _, group in self._groups():
            group[0].disable()
        for anchor in self._anchors:
            for event in anchor.for_waits:
                event.disable()

    def close(self) -> None:
        self.is_closed = True
        while self._anchors:
            self._close(self._anchors.pop())

    def _release(self, anchor: _Anchor) -> None:
        self._lost_by_closed += self._read_lost(anchor)
        if self.plan.loses_exits:
            with contextlib.suppress(PerfError):
                self._released = self._add_counts(self._released, anchor.groups)
        self._anchors.remove(anchor)
        self._close(anchor)

    def _close(self, anchor: _Anchor) -> None:
        for group in (*(group for _, group in anchor.groups), anchor.for_waits):
            for event in group:
                event.close()
            self._opened -= len(group)
            self._wiring.descriptors.give_back(len(group))
        self._wiring.retired.append((time.monotonic_ns(), anchor.ids))
