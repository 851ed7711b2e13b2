"""Turns sample records into samples with stacks. This is the hot path: fields are read in place."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import sub

from hrrd.capture.events.plan import Plan
from hrrd.capture.events.registry import EventInfo
from hrrd.capture.rings.record_format import IP_BYTES, SAMPLE_BODY
from hrrd.capture.rings.sample_runs import TIME, SampleRun
from hrrd.capture.sources.stacks import StackSource
from hrrd.capture.strategies.base import Strategy
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.table import ProcessTable
from hrrd.capture.tasks.thread import ThreadState
from hrrd.records import SourceStatus, StackSample
from hrrd.stacks.client.sample_fields import read_word

_THINNED = SourceStatus(
    "sampling rate", "absent", "unwinding fell behind, so fewer samples were kept, each with a greater weight"
)
_WORDS = [struct.Struct(f"{count}Q").unpack_from for count in range(64)]
_new = tuple.__new__  # a third of the cost of a NamedTuple's own constructor


@dataclass
class SampleDecoder:
    """Works out the weight and the counters' deltas of samples that a period or a frequency triggers."""

    table: ProcessTable
    stacks: StackSource

    def on_sample(
        self,
        process: CapturedProcess,
        thread: ThreadState,
        event: EventInfo[Strategy],
        time_ns: int,
        cpu: int,
        data: bytes | memoryview,
    ) -> None:
        plan, history = process.plan, thread.samples
        latest = history.latest.get(cpu)
        if latest and latest[0] != event.leader_id and plan.layout.inherit:
            return  # the thread was both attached and had inherited; one group for each CPU is enough
        offset, weight = SAMPLE_BODY, plan.period
        if weight is None:
            weight, offset = read_word(data, offset)[0], offset + 8
        if plan.unwinds:
            if history.skipped + 1 < self.stacks.keep_every.get(process, 1):  # the next one's deltas span this one
                history.skipped += 1
                history.skipped_weight += weight
                self.table.set_status(process, time_ns, _THINNED)
                return
            weight += history.skipped_weight
            history.skipped = history.skipped_weight = 0
        values: Sequence[int] = ()
        deltas: Sequence[int] = ()
        if plan.sample_read:
            if (read := read_group(plan, event, data, offset, latest[1] if latest else ())) is None:
                return
            values, deltas, offset = read
            if plan.period is None:
                weight = deltas[0]
        history.latest[cpu] = (event.leader_id, values)
        history.weight += weight
        self.stacks.add_sample(process, time_ns, thread.thread, weight, deltas, data, offset)

    def on_run(self, process: CapturedProcess, thread: ThreadState, run: SampleRun) -> bool:
        """The samples that follow one which `on_sample` kept. False if they must go there too, one by one."""
        plan, history, word = process.plan, thread.samples, SAMPLE_BODY // 8
        if plan.unwinds or plan.period is None or not plan.has_callchains:
            return False
        deltas: Iterable[Sequence[int]] = repeat(())
        if plan.sample_read:
            if set(run.column(word)) != {len(plan.counters)}:
                return False
            leader_id, values = history.latest[run.cpu]
            first, step = word + plan.read_layout.head_words, plan.read_layout.member_words
            word = first + step * len(values)
            columns = [run.column(at) for at in range(first, word, step)]
            rises = [[*map(sub, column, (value, *column))] for value, column in zip(values, columns, strict=True)]
            if min(map(min, rises)) < 0:
                return False
            deltas = zip(*rises, strict=True)
            history.latest[run.cpu] = (leader_id, [column[-1] for column in columns])
        mappings = process.maps.mappings
        known = mappings.stacks.get
        if not all(chains := run.tails(word + 1)):
            chains = [chain or whole[IP_BYTES] for chain, whole in zip(chains, run.tails(0), strict=True)]
        stacks = [known(chain) or mappings.stack(chain) for chain in chains]
        history.weight += plan.period * len(run)
        rows = zip(run.column(TIME), repeat(thread.thread), stacks, repeat(plan.period), deltas, strict=False)
        process.batch.samples += map(_new, repeat(StackSample), rows)
        return True


def read_group(
    plan: Plan, event: EventInfo[Strategy], data: bytes | memoryview, offset: int, before: Sequence[int]
) -> tuple[Sequence[int], Sequence[int], int] | None:
    """A sample's PERF_SAMPLE_READ field: each counter's value, its rise from `before`, and the offset that follows.

    None for a group that was inherited before it was whole. That thread gets a group of its own.
    """
    layout, indexes = plan.read_layout, event.group_indexes
    if read_word(data, offset)[0] != len(indexes):
        return None
    offset += 8 * layout.head_words
    words = len(indexes) * layout.member_words
    values: Sequence[int] = _WORDS[words](data, offset)[:: layout.member_words]
    if len(indexes) != len(plan.counters):
        by_index = dict(zip(indexes, values, strict=True))
        values = [by_index.get(index, 0) for index in range(len(plan.counters))]
    deltas = tuple(map(sub, values, before)) if before else values
    if min(deltas) < 0:  # a new thread has the tid, and the records that said so were lost
        deltas = values
    return values, deltas, offset + 8 * words
