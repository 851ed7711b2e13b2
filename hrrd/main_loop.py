"""Waits for the next thing to do: a full ring, a signal, or the timer."""

from __future__ import annotations

import gc
import select
import time

from hrrd.capture.recorder import Recorder
from hrrd.host.signals import Signal, Signals

_YOUNG_OBJECTS = 20_000


class MainLoop:
    def __init__(self, recorder: Recorder, signals: Signals, interval_s: float) -> None:
        self._recorder, self._signals, self.interval_s = recorder, signals, interval_s
        self._next_step_s = 0.0
        # Samples hold no cycles and go within a second or two. Looking for cycles among them was a third of their cost.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS, 3, 3)

    def turn(self, longest_s: float | None = None) -> list[Signal]:
        """Drain until the recorder's next step is done, or until a signal comes."""
        poller = select.poll()
        poller.register(self._signals, select.POLLIN)
        for ring in self._recorder.rings.to_poll():
            poller.register(ring, select.POLLIN)
        until_s = self._next_step_s if longest_s is None else min(self._next_step_s, time.monotonic() + longest_s)
        while (left_s := until_s - time.monotonic()) > 0:
            if ready := poller.poll(left_s * 1000):
                if any(fd == self._signals.fileno() for fd, _ in ready):
                    return self._signals.take()
                self._recorder.drain()
        self._next_step_s = time.monotonic() + self.interval_s
        self._recorder.step()
        return self._signals.take()
