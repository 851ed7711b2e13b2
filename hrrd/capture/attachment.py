"""The sampling events that cover one family of processes: a group for each attached thread and CPU."""

from __future__ import annotations

import errno
import select
import time
from typing import NamedTuple

from hrrd.capture.descriptors import Descriptors
from hrrd.capture.plan import Plan
from hrrd.capture.rings import Rings
from hrrd.errors import PerfError
from hrrd.perf import Attr, Group

_SAMPLING_SHARE = 0.8
_ID_GRACE_NS = 5 * 10**9


class Origin(NamedTuple):
    """What an event id stands for. `places` are where each member of its group belongs among the counters."""

    attachment: Attachment
    place: int
    places: tuple[int, ...]


class _Anchor:
    """The groups opened on one thread. They outlive it for as long as anything that inherited them lives."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.ids: list[int] = []
        self.lost = 0

    def is_over(self) -> bool:
        poller = select.poll()
        poller.register(self.groups[0].leader, 0)
        return bool(poller.poll(0))


class Attachment:
    def __init__(self, plan: Plan, rings: Rings, descriptors: Descriptors, origins: dict[int, Origin]) -> None:
        self.plan = plan
        self.lost_in_records = 0
        self.strays = 0
        """Samples of processes that came and went while records were being lost."""
        self._rings, self._descriptors, self._origins = rings, descriptors, origins
        self._anchors: list[_Anchor] = []
        self._retired: list[tuple[int, list[int]]] = []
        self._lost_by_closed = self._lost_reported = 0
        self._lost_is_readable = plan.counts_lost

    @property
    def is_over(self) -> bool:
        return not self._anchors and not self._retired

    def cover(self, tid: int, *, on_exec: bool = False) -> None:
        """Open a thread's groups, on every CPU or on none."""
        members = {cpu: found for cpu in self._rings.by_cpu if (found := self.plan.members(cpu, on_exec=on_exec))}
        needed = sum(map(len, members.values()))
        self._descriptors.take(needed, _SAMPLING_SHARE)
        anchor = _Anchor()
        try:
            for cpu, found in members.items():
                self._open_group(anchor, tid, cpu, found)
            if not on_exec:
                for group in anchor.groups:
                    group.leader.enable()
        except PerfError:
            self._close(anchor)
            raise
        finally:
            self._descriptors.give_back(needed - sum(len(group.events) for group in anchor.groups))
        if anchor.groups:
            self._anchors.append(anchor)

    def _open_group(self, anchor: _Anchor, tid: int, cpu: int, members: list[tuple[int, Attr]]) -> None:
        places = tuple(place for place, _ in members)
        try:
            group = Group([attr for _, attr in members], tid, cpu, name=f"events on task {tid}")
        except PerfError as error:
            if error.errno == errno.ENODEV:  # the CPU has gone offline
                return
            raise
        anchor.groups.append(group)
        for place, event in zip(places, group.events, strict=True):
            # Members too: each writes its own exit record, and the leader's no longer holds their values.
            event.redirect(self._rings.by_cpu[cpu].event)
            anchor.ids.append(event.id)
            self._origins[anchor.ids[-1]] = Origin(self, place, places)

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
                anchor.lost = sum(count.lost or 0 for group in anchor.groups for count in group.read().counts)
            except PerfError:  # a thread inherited a group that was not yet whole
                self._lost_is_readable = False
        return anchor.lost

    def release_finished(self) -> None:
        """Close the groups that nothing is left to inherit from, and later forget their ids."""
        for anchor in [anchor for anchor in self._anchors if anchor.is_over()]:
            self._lost_by_closed += self._read_lost(anchor)
            self._anchors.remove(anchor)
            self._close(anchor)
        while self._retired and self._retired[0][0] + _ID_GRACE_NS < time.monotonic_ns():
            for event_id in self._retired.pop(0)[1]:
                del self._origins[event_id]

    def stop(self) -> None:
        """Stop sampling, here and in every inherited copy."""
        for anchor in self._anchors:
            for group in anchor.groups:
                group.leader.disable()

    def close(self) -> None:
        while self._anchors:
            self._close(self._anchors.pop())

    def _close(self, anchor: _Anchor) -> None:
        for group in anchor.groups:
            group.close()
            self._descriptors.give_back(len(group.events))
        self._retired.append((time.monotonic_ns(), anchor.ids))
