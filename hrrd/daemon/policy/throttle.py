"""Holds the daemon to its CPU budget, by asking for fewer samples: first of those that use no GPU."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from dataclasses import replace

from hrrd.config.capture import CaptureOptions
from hrrd.host.system import System

log = logging.getLogger(__name__)

_WINDOW_S = 3.0
_GPU_GRACE_LEVELS = 2
_COUNTING_LEVEL = 5
_MAX_LEVEL = _COUNTING_LEVEL + _GPU_GRACE_LEVELS
_WORTH_THINNING_A_SECOND = 20
_CALM_SHARE_OF_BUDGET = 0.4  # so that twice the rate should still fit
_LEAST_PATIENCE_S, _MOST_PATIENCE_S = 30.0, 1800.0


class CpuThrottle:
    """Measures the daemon's own CPU time, and sets a level. Each level halves the rates, until only counting is left.

    The level falls again after a calm spell, which doubles in length each time that it turns out to be too soon.
    """

    def __init__(self, system: System) -> None:
        self.level = 0
        self.cpu_seconds = self.share = 0.0
        self._clock, self._procfs = system.clock, system.procfs
        self._window_start = (system.clock.now_s(), self._used_s(()), 0)
        self._was_over = False
        self._calm_since_s = self._lowered_s = 0.0
        self._patience_s = _LEAST_PATIENCE_S

    def apply(self, options: CaptureOptions, *, uses_gpu: bool) -> CaptureOptions:
        level = max(0, self.level - _GPU_GRACE_LEVELS) if uses_gpu else self.level
        if level >= _COUNTING_LEVEL and options.strategy != "procfs":
            return replace(options, strategy="counting")
        if not level:
            return options
        period = options.period << level if options.period else None
        return replace(options, frequency_hz=max(1, options.frequency_hz >> level), period=period)

    def update(self, budget: float, workers: Iterable[int], records: int) -> bool:
        """`records` counts all that have been read. Gives whether the level has changed."""
        now_s, (start_s, used_before_s, records_before) = self._clock.now_s(), self._window_start
        if (window_s := now_s - start_s) < _WINDOW_S:
            return False
        self.cpu_seconds = max(used_before_s, self._used_s(workers))
        self._window_start = (now_s, self.cpu_seconds, records)
        self.share = (self.cpu_seconds - used_before_s) / window_s
        # One expensive window may be a symbol table being read. And without records, thinning them saves nothing.
        is_over = self.share > budget and (records - records_before) / window_s >= _WORTH_THINNING_A_SECOND
        stays_over, self._was_over = is_over and self._was_over, is_over
        if self.share > budget * _CALM_SHARE_OF_BUDGET:
            self._calm_since_s = now_s
        if stays_over and self.level < _MAX_LEVEL:
            self._raise_level(now_s)
            return True
        if self.level and now_s - self._calm_since_s >= self._patience_s:
            self._lower_level(now_s)
            return True
        return False

    def _used_s(self, workers: Iterable[int]) -> float:
        """By ourselves, our living workers, and those that have ended."""
        own = self._procfs.stat(os.getpid())
        living_ns = sum(self._procfs.cpu_ns(pid) or 0 for pid in (os.getpid(), *workers))
        return (living_ns + (own.reaped_cpu_ns if own else 0)) / 1e9

    def _raise_level(self, now_s: float) -> None:
        if now_s - self._lowered_s < self._patience_s:
            self._patience_s = min(2 * self._patience_s, _MOST_PATIENCE_S)
        self.level += 1
        log.warning(
            "hrrd used %.2g%% of a CPU, above max_cpu; sampling is cut to level %d", 100 * self.share, self.level
        )

    def _lower_level(self, now_s: float) -> None:
        self.level -= 1
        self._calm_since_s = self._lowered_s = now_s
        if not self.level:
            self._patience_s = max(_LEAST_PATIENCE_S, self._patience_s / 2)
        log.info("hrrd is well within max_cpu; sampling is raised to level %d", self.level)
