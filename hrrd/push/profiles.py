"""Adds the rows of some records up into profiles, and cuts those to the size that a store accepts."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hrrd.analysis.names import Callee, Names
from hrrd.analysis.query import grouped
from hrrd.analysis.tree import CallTree, sum_by
from hrrd.archive.format.definitions import Definitions
from hrrd.archive.format.window import FOREVER
from hrrd.push.rows import TimedRows
from hrrd.push.series import Labels
from hrrd.records import ROLLUP_TID

MAX_STACKS = 16_000
MAX_DEPTH = 1000
MAX_BYTES = 1_000_000  # half of the burst that Pyroscope allows a tenant; a profile above that would never get in
_MILLISECOND_NS = 10**6


class StoreProfile(NamedTuple):
    """The time of one kind that one series spent in each stack.

    A stack is positions in `callees`, innermost first. `period_ns` divides every value, and is the sampling period
    where that was steady.
    """

    labels: Labels
    kind: str
    start_ns: int
    duration_ns: int
    period_ns: int
    callees: Sequence[Callee]
    stacks: list[tuple[list[int], int]]


@dataclass
class _ProfileSums:
    """One profile while it is being added up. Its keys are a node, and the function that stands for a roll-up."""

    first_ns: int = FOREVER
    first_inside_ns: int = FOREVER
    last_ns: int = 0
    period_ns: int = 0
    weights: Counter[tuple[int, int]] = field(default_factory=Counter)


class ProfileBuilder:
    """Makes the profiles of one series from the records that end in one interval, which starts at `start_ns`.

    Rows a little older than the interval count as part of it. Those that are much older, as in a pack's long records,
    get the profiles of their own intervals.
    """

    def __init__(self, labels: Labels, start_ns: int, interval_ns: int) -> None:
        self._labels, self._slot, self._interval_ns = labels, start_ns // interval_ns, interval_ns
        self._tree = CallTree(Names(by_address=True))
        self._sums: dict[tuple[int, str], _ProfileSums] = defaultdict(_ProfileSums)

    def add(self, kind: str, rows: TimedRows, definitions: Definitions) -> None:
        nodes = self._tree.add(definitions, np.where(rows.node < len(definitions.node_parent), rows.node, 0))
        threads, thread_at = np.unique(rows.thread, return_inverse=True)
        owners = [self._owner(definitions, thread) for thread in threads.tolist()]
        slots = rows.wall_ns // self._interval_ns
        is_long = slots.min() < self._slot - 1
        for slot, chosen in grouped(slots if is_long else np.full_like(slots, self._slot)):
            sums, times, weights = self._sums[slot, kind], rows.wall_ns[chosen], rows.weight_ns[chosen]
            inside = times[times >= slot * self._interval_ns]
            sums.first_inside_ns = min(sums.first_inside_ns, int(inside.min(initial=FOREVER)))
            sums.first_ns = min(sums.first_ns, int(times.min()))
            sums.last_ns = max(sums.last_ns, int(times.max()))
            sums.period_ns = math.gcd(sums.period_ns, int(np.gcd.reduce(weights)))
            keys, at = np.unique(nodes[chosen] * len(threads) + thread_at[chosen], return_inverse=True)
            for key, weight in zip(keys.tolist(), sum_by(at, weights, len(keys)).tolist(), strict=True):
                node, thread = divmod(key, len(threads))
                sums.weights[node, owners[thread]] += weight

    def profiles(self) -> Iterator[StoreProfile]:
        for (_, kind), sums in sorted(self._sums.items()):
            start_ns = min(sums.first_inside_ns, sums.last_ns)  # so that a store's graph has one in each interval
            times = (start_ns, max(_MILLISECOND_NS, sums.last_ns + 1 - sums.first_ns), sums.period_ns)
            stacks = [(self._stack(*key), weight) for key, weight in sums.weights.items()]
            yield StoreProfile(self._labels, kind, *times, self._tree.names.callees, stacks)

    def _owner(self, definitions: Definitions, number: int) -> int:
        if (thread := definitions.thread(number)).tid != ROLLUP_TID:
            return 0
        return self._tree.names.number(Callee(f"[short-lived {thread.name}]", "[unknown]"))

    def _stack(self, node: int, owner: int) -> list[int]:
        path = self._tree.path(node) or [Names.UNKNOWN]
        return [*path[: MAX_DEPTH - 1], owner] if owner else path[:MAX_DEPTH]


def within_limits(profile: StoreProfile, encode: Callable[[StoreProfile], bytes]) -> Iterator[bytes]:
    """Each part gets a millisecond of its own, since a store may take two of one series and time for copies."""
    waiting, start_ns = [profile.stacks], profile.start_ns
    while waiting:
        stacks = waiting.pop()
        body = encode(profile._replace(stacks=stacks, start_ns=start_ns)) if len(stacks) <= MAX_STACKS else None
        if body is not None and (len(body) <= MAX_BYTES or len(stacks) == len(stacks[0][0]) == 1):
            start_ns += _MILLISECOND_NS
            yield body
        elif len(stacks) > 1:
            waiting += [stacks[len(stacks) // 2 :], stacks[: len(stacks) // 2]]
        else:  # one stack of huge names keeps its inner half
            waiting.append([(path[: len(path) // 2], weight) for path, weight in stacks])
