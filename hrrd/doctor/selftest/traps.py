"""Checks of `sigtrap`: threads write a byte under an inherited breakpoint, and take the signal after each write."""

from __future__ import annotations

import ctypes
import mmap
import signal
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from hrrd.doctor.selftest.trial import THREADS, Check, Trial, expect
from hrrd.perf import Event, EventType, Trap, breakpoint_event, take_trap

_ACCESSES = 3000
_FIRST_DATA, _SECOND_DATA = 0xFEED_0000_0000_0001, 0xFEED_0000_0000_0002  # all 64 bits must arrive
_MOVED = 64

Seen = Counter[Trap | None]


class _WatchedThreads:
    """The breakpoint, the threads that write, and one that inherited it but never writes."""

    def __init__(self, trial: Trial, *, disabled: bool = False) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTRAP])
        self._memory = mmap.mmap(-1, mmap.PAGESIZE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.trap = Trap(self.address, _FIRST_DATA, EventType.BREAKPOINT)
        fields = {"inherit": 1, "inherit_thread": 1, "remove_on_exec": 1, "sigtrap": 1, "sig_data": _FIRST_DATA}
        self.event = Event(trial.attr(breakpoint_event(self.address, 1), sample_period=1, disabled=disabled, **fields))
        self._bystander, *self._writers = (ThreadPoolExecutor(1) for _ in range(THREADS + 1))
        for thread in (self._bystander, *self._writers):
            thread.submit(int).result()  # they exist, with their copies of the event, before it is changed

    def write(self, times: int, offset: int = 0) -> Seen:
        """What the calling thread got after each write."""
        seen: Seen = Counter()
        for _ in range(times):
            self._memory[offset] = 1
            seen[take_trap()] += 1
        return seen

    def start(self, work: Callable[[], Seen]) -> list[Future[Seen]]:
        return [thread.submit(work) for thread in self._writers]

    def expect_each_gets(self, wanted: Trap | None, times: int = 1, offset: int = 0) -> None:
        for seen in [future.result() for future in self.start(lambda: self.write(times, offset))]:
            expect(
                seen == {wanted: times}, f"a thread got {_describe(seen)}, not {_describe(Counter({wanted: times}))}"
            )
        self.expect_no_strays()

    def expect_no_strays(self) -> None:
        strays = [take_trap(), *(thread.submit(take_trap).result() for thread in (self._bystander, *self._writers))]
        expect(not any(strays), "a signal came late, or went to a thread that had not written")


def _describe(seen: Seen) -> str:
    return " and ".join(
        f"{count:,} x " + (f"address {trap.address:#x} with sig_data {trap.sig_data:#x}" if trap else "no signal")
        for trap, count in seen.most_common(3)
    )


def _disabled(trial: Trial) -> str:
    _WatchedThreads(trial, disabled=True).expect_each_gets(None)
    return f"a disabled event signals none of {THREADS} threads"


def _enabled(trial: Trial) -> str:
    rig = _WatchedThreads(trial, disabled=True)
    rig.event.enable()
    rig.expect_each_gets(rig.trap)
    return f"each of {THREADS} threads gets its own signal, with the right address and sig_data"


def _modified(trial: Trial) -> str:
    rig = _WatchedThreads(trial)
    moved = rig.trap._replace(address=rig.address + _MOVED, sig_data=_SECOND_DATA)
    rig.event.modify(**trial.kept(bp_addr=moved.address, sig_data=moved.sig_data))
    rig.expect_each_gets(moved, offset=_MOVED)
    rig.expect_each_gets(None)
    return f"a new address and sig_data reach all {THREADS} threads"


def _counted(trial: Trial) -> str:
    rig = _WatchedThreads(trial)
    rig.expect_each_gets(rig.trap, _ACCESSES)
    count = rig.event.read().values[0]
    expect(count == THREADS * _ACCESSES, f"the event counted {count:,} of {THREADS * _ACCESSES:,} accesses")
    return f"{_ACCESSES:,} accesses in each of {THREADS} threads give {count:,} signals"


def _toggled(trial: Trial) -> str:
    rig = _WatchedThreads(trial)
    futures, toggles = rig.start(lambda: rig.write(_ACCESSES)), 0
    while not all(future.done() for future in futures):
        rig.event.disable()
        rig.event.enable()
        toggles += 1
    seen: Seen = sum((future.result() for future in futures), Counter())
    expect(seen.keys() <= {rig.trap, None}, f"the threads got {_describe(seen)}")
    rig.expect_no_strays()
    count = rig.event.read().values[0]
    expect(seen[rig.trap] <= count, f"{count:,} counted accesses gave {seen[rig.trap]:,} signals")
    rig.expect_each_gets(rig.trap)
    return f"{seen[rig.trap]:,} signals during {toggles:,} toggles all went to the thread that wrote"


_NEEDS = ("hardware breakpoints", "inherit_thread", "sigtrap")
CHECKS = {
    "sigtrap.disabled": Check(_disabled, _NEEDS),
    "sigtrap.enabled": Check(_enabled, _NEEDS),
    "sigtrap.modified": Check(_modified, _NEEDS),
    "sigtrap.counted": Check(_counted, _NEEDS),
    "sigtrap.toggled": Check(_toggled, _NEEDS),
}
