"""What all captures' events share: the rings, the descriptors, and the meaning of each event id."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.rings.ring_set import RingSet
from hrrd.host.system import Clock

Owner = TypeVar("Owner")

ID_GRACE_NS = 5 * 10**9
_FDS_FOR_A_RING = 2  # its event's, and the copy that Python's mmap keeps


@dataclass(slots=True)
class EventInfo(Generic[Owner]):
    """Says whose event an id belongs to, and how to read the counter values in its records.

    `counter_index` is the event's position among the plan's counters, and `group_indexes` that of each member of
    its group. The events that report context switches and signals are in no group, so they have no `group_indexes`.
    """

    owner: Owner
    counter_index: int = 0
    group_indexes: tuple[int, ...] = ()
    leader_id: int = 0
    reports_signals: bool = False


class EventRegistry(Generic[Owner]):
    """Connects records to the events that wrote them, and owns the rings and the budget of descriptors."""

    def __init__(self, rings: RingSet, clock: Clock) -> None:
        self.rings, self.fds = rings, FdBudget()
        self.by_id: dict[int, EventInfo[Owner]] = {}
        self._clock = clock
        self._closed: deque[tuple[int, list[int]]] = deque()

    def open_rings(self, cpus: Collection[int], *, for_waits: bool = False, for_exits: bool = False) -> None:
        """Give each of these CPUs the rings that it lacks. Raises PerfError."""
        before = len(self.rings)
        self.rings.open(cpus, for_waits=for_waits)
        if for_exits:
            self.rings.open_for_exits()
        self.fds.add(_FDS_FOR_A_RING * (len(self.rings) - before))

    def register(self, event_id: int, info: EventInfo[Owner]) -> None:
        self.by_id[event_id] = info

    def note_closed(self, event_ids: list[int]) -> None:
        """The ids stay known for a while, since the events' last records may still be unread."""
        self._closed.append((self._clock.now_ns(), event_ids))

    def forget_closed(self, drained_ns: int) -> None:
        """This goes by how far the rings have been read, because on a starved host one step can take seconds."""
        while self._closed and self._closed[0][0] + ID_GRACE_NS < drained_ns:
            for event_id in self._closed.popleft()[1]:
                del self.by_id[event_id]
