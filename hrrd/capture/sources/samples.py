"""Turns sample records into samples with stacks. This is the hot path: fields are read in place."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import sub

from hrrd.capture.events.event_set import Origin
from hrrd.capture.rings.sample_runs import TIME, SampleRun
from hrrd.capture.sources.waits import Sighting
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.thread import ThreadState
from hrrd.perf.abi import Misc
from hrrd.records import SourceStatus, StackEnd, StackSample, Thread
from hrrd.stacks.client.unwinder import Unwinder, by_frame_pointers
from hrrd.stacks.protocol import USER
from hrrd.stacks.unwind.machines import NATIVE

_Token = tuple[CapturedProcess, int, Thread, int, Sequence[int]] | Sighting

_BODY = 40
_ABI_64 = 2
_REGISTER_BYTES = 8 * len(NATIVE.sampled)
# How full the unwinder's queue is, and of how many samples one is then kept.
_THINNING = ((0.85, 16), (0.7, 4), (0.5, 2), (0.0, 1))
_THINNED = SourceStatus(
    "sampling rate", "absent", "unwinding fell behind, so fewer samples were kept, each with a greater weight"
)
_word = struct.Struct("Q").unpack_from
_WORDS = [struct.Struct(f"{count}Q").unpack_from for count in range(64)]
_new = tuple.__new__  # a third of the cost of a NamedTuple's own constructor


class Sampler:
    def __init__(self) -> None:
        self.unwinder: Unwinder[_Token] = Unwinder()
        self._keep_every = 1

    def on_sample(
        self,
        process: CapturedProcess,
        ledger: ThreadState,
        origin: Origin,
        time_ns: int,
        cpu: int,
        data: bytes | memoryview,
    ) -> None:
        plan, stream = process.plan, ledger.streams.get(cpu)
        if stream and stream[0] != origin.leader:
            return  # the thread was both attached and had inherited; one group for each CPU is enough
        offset, weight = _BODY, plan.period
        if weight is None:
            weight, offset = _word(data, offset)[0], offset + 8
        if plan.unwinds and not plan.is_watch:
            if ledger.passed_over + 1 < self._keep_every:  # the next one's deltas will span this one too
                ledger.passed_over, ledger.owed = ledger.passed_over + 1, ledger.owed + weight
                process.set_source(time_ns, _THINNED)
                return
            weight, ledger.owed, ledger.passed_over = weight + ledger.owed, 0, 0
        values: Sequence[int] = ()
        deltas: Sequence[int] = ()
        if plan.group_reads:
            layout, places = plan.read_layout, origin.places
            if _word(data, offset)[0] != len(places):
                return  # inherited from a group that was not yet whole; the thread gets one of its own
            offset += 8 * layout.head_words
            values = _WORDS[len(places) * layout.member_words](data, offset)[:: layout.member_words]
            offset += 8 * len(places) * layout.member_words
            if len(places) != len(plan.counters):
                by_place = dict(zip(places, values, strict=True))
                values = [by_place.get(place, 0) for place in range(len(plan.counters))]
            deltas = tuple(map(sub, values, stream[1])) if stream else values
            if min(deltas) < 0:  # a new thread has the tid, and the records that said so were lost
                deltas = values
            if plan.period is None:
                weight = deltas[0]
        if plan.is_watch:
            weight = int(not origin.place)
            if not plan.group_reads:
                before = stream[1] if stream else [0] * len(plan.counters)
                values = [count + (place == origin.place) for place, count in enumerate(before)]
            if origin.place in plan.trailing:
                data = _stepped_back(data, offset, has_chain=plan.has_callchains, has_registers=plan.unwinds)
        ledger.streams[cpu] = (origin.leader, values)
        ledger.weight += weight
        maps = process.maps.layout
        if plan.unwinds:
            chain, copy = _chain_and_copy(data, offset)
            if copy and self.unwinder.submit((process, time_ns, ledger.thread, weight, deltas), maps, chain, copy):
                process.awaited += 1
                return
            stack = by_frame_pointers(maps, chain, StackEnd.CUT_SHORT if copy else StackEnd.NOT_UNWOUND)
        else:
            # Without a callchain, the instruction pointer is a chain of one.
            chain = bytes((plan.has_callchains and data[offset + 8 :]) or data[16:24])
            stack = maps.stacks.get(chain) or maps.stack(chain)
        process.batch.samples.append(_new(StackSample, (time_ns, ledger.thread, stack, weight, deltas)))

    def on_run(self, process: CapturedProcess, ledger: ThreadState, run: SampleRun) -> bool:
        """The samples that follow one which `on_sample` kept. False if they must go there too, one by one."""
        plan, (leader, values), word = process.plan, ledger.streams[run.cpu], _BODY // 8
        if plan.unwinds or plan.is_watch or plan.period is None or not plan.has_callchains:
            return False
        deltas: Iterable[Sequence[int]] = repeat(())
        if plan.group_reads:
            if set(run.column(word)) != {len(plan.counters)}:
                return False
            first, step = word + plan.read_layout.head_words, plan.read_layout.member_words
            word = first + step * len(values)
            columns = [run.column(at) for at in range(first, word, step)]
            rises = [[*map(sub, column, (value, *column))] for value, column in zip(values, columns, strict=True)]
            if min(map(min, rises)) < 0:
                return False
            deltas, ledger.streams[run.cpu] = zip(*rises, strict=True), (leader, [column[-1] for column in columns])
        maps = process.maps.layout
        known = maps.stacks.get
        if not all(chains := run.tails(word + 1)):
            chains = [chain or whole[16:24] for chain, whole in zip(chains, run.tails(0), strict=True)]
        stacks = [known(chain) or maps.stack(chain) for chain in chains]
        ledger.weight += plan.period * len(run)
        rows = zip(run.column(TIME), repeat(ledger.thread), stacks, repeat(plan.period), deltas, strict=False)
        process.batch.samples += map(_new, repeat(StackSample), rows)
        return True

    def on_wait(self, process: CapturedProcess, data: bytes | memoryview) -> Sighting:
        """The stack with which a thread left the CPU."""
        maps = process.maps.layout
        if not process.plan.unwinds:
            return Sighting(maps.stack(bytes(data[_BODY + 8 :]) or bytes(data[16:24])))
        sighting, (chain, copy) = Sighting(), _chain_and_copy(data, _BODY)
        if not (copy and self._keep_every == 1 and self.unwinder.submit(sighting, maps, chain, copy)):
            sighting.give_up()
        return sighting

    def collect(self, wait_s: float = 0) -> None:
        """Hand over the stacks that have been unwound."""
        for token, stack in self.unwinder.take(wait_s):
            if isinstance(token, Sighting):
                token.stack = stack
            else:
                process, time_ns, thread, weight, deltas = token
                process.awaited -= 1
                process.batch.samples.append(_new(StackSample, (time_ns, thread, stack, weight, deltas)))
        fullness = self.unwinder.fullness
        self._keep_every = next(every for level, every in _THINNING if fullness >= level)


def _chain_and_copy(data: bytes | memoryview, offset: int) -> tuple[bytes, memoryview | None]:
    """The kernel's chain, and the registers with the used part of the stack. A 32-bit or exiting task has no copy."""
    end = offset + 8 + 8 * _word(data, offset)[0]
    chain = bytes(data[offset + 8 : end]) or bytes(data[16:24])
    start = end + 8
    if _word(data, end)[0] != _ABI_64:
        return chain, None
    used = _word(data, len(data) - 8)[0] & ~7 if _word(data, start + _REGISTER_BYTES)[0] else 0
    return chain, memoryview(data)[start : start + _REGISTER_BYTES + 8 + used]


def _stepped_back(data: bytes | memoryview, offset: int, *, has_chain: bool, has_registers: bool) -> bytes:
    """x86 traps after a write, at the next instruction, which may be another function's."""
    record = bytearray(data)
    words = memoryview(record).cast("Q")
    if record[4] & Misc.CPUMODE_MASK == Misc.USER:
        at = offset // 8
        words[2] -= 1
        if has_chain and record[offset + 8 : offset + 16] == USER and words[at] > 1:
            words[at + 2] -= 1
        if has_registers and words[at + 1 + words[at]] == _ABI_64:
            words[at + 2 + words[at] + NATIVE.places[2]] -= 1
    return bytes(record)
