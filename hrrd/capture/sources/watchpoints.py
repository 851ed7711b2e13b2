"""Decodes the samples of `hrrd watch`, each of which is one hit of one hardware breakpoint."""

from __future__ import annotations

from collections.abc import Sequence

from hrrd.capture.events.counters import Counter
from hrrd.capture.events.plan import Plan
from hrrd.capture.events.registry import EventInfo
from hrrd.capture.rings.record_format import IP_BYTES, SAMPLE_BODY
from hrrd.capture.rings.sample_runs import SampleRun
from hrrd.capture.sources.samples import SampleDecoder, read_group
from hrrd.capture.strategies.base import Strategy
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.thread import ThreadState
from hrrd.perf.abi import Breakpoint, Misc
from hrrd.stacks.client.sample_fields import REGS_ABI_64
from hrrd.stacks.protocol import USER
from hrrd.stacks.unwind.machines import NATIVE, X86_64

_MISC_BYTE = 4
_IP_WORD = IP_BYTES.start // 8


class WatchpointDecoder(SampleDecoder):
    """Keeps every hit, whichever member of the group it comes from, and places it at the instruction that made it."""

    def on_sample(
        self,
        process: CapturedProcess,
        thread: ThreadState,
        event: EventInfo[Strategy],
        time_ns: int,
        cpu: int,
        data: bytes | memoryview,
    ) -> None:
        plan, history, offset = process.plan, thread.samples, SAMPLE_BODY
        leader_id, before = history.latest.get(cpu, (event.leader_id, [0] * len(plan.counters)))
        if leader_id != event.leader_id:
            return
        deltas: Sequence[int] = ()
        if not plan.sample_read:
            values: Sequence[int] = [hits + 1 if at == event.counter_index else hits for at, hits in enumerate(before)]
        elif read := read_group(plan, event, data, offset, before):
            values, deltas, offset = read
        else:
            return
        if _traps_after_writing(plan.counters[event.counter_index]):
            data = _stepped_back(plan, data, offset)
        weight = 1 if event.counter_index == 0 else 0  # a weight is always of the first counter
        history.latest[cpu] = (leader_id, values)
        history.weight += weight
        self.stacks.add_sample(process, time_ns, thread.thread, weight, deltas, data, offset)

    def on_run(self, process: CapturedProcess, thread: ThreadState, run: SampleRun) -> bool:
        return False


def _traps_after_writing(counter: Counter) -> bool:
    return NATIVE is X86_64 and counter.variants[0].fields["bp_type"] == Breakpoint.W


def _stepped_back(plan: Plan, data: bytes | memoryview, offset: int) -> bytes:
    """x86 traps after a write, at the next instruction, which may be another function's. So take one from the IP."""
    record = bytearray(data)
    words = memoryview(record).cast("Q")
    if record[_MISC_BYTE] & Misc.CPUMODE_MASK == Misc.USER:
        words[_IP_WORD] -= 1
        chain = offset // 8  # its length, and then its entries
        if plan.has_callchains and record[offset + 8 : offset + 16] == USER and words[chain] > 1:
            words[chain + 2] -= 1
        if plan.unwinds and words[abi := chain + 1 + words[chain]] == REGS_ABI_64:
            words[abi + 1 + NATIVE.places[2]] -= 1
    return bytes(record)
