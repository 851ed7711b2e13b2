"""Holds the daemon to its CPU budget, by asking for fewer samples: first of those that use no GPU."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterable
from dataclasses import replace

from hrrd.config.capture import CaptureOptions
from hrrd.host.procfs import process_cpu_ns

log = logging.getLogger(__name__)

_WINDOW_S = 3.0
_GPU_GRACE_LEVELS = 2
_COUNTING_LEVEL = 5
_MAX_LEVEL = _COUNTING_LEVEL + _GPU_GRACE_LEVELS
_WORTH_THINNING_A_SECOND = 20
_PATIENCE_S = (30.0, 1800.0)


class CpuThrottle:
    """Each level halves the rates, until only counting is left."""

    def __init__(self) -> None:
        self.level = 0
        self.cpu_seconds = self.share = 0.0
        self._since = (time.monotonic(), time.process_time(), 0)
        self._was_over = False
        self._calm_since_s = self._lowered_s = 0.0
        self._patience_s = _PATIENCE_S[0]

    def apply(self, options: CaptureOptions, *, uses_gpu: bool) -> CaptureOptions:
        level = max(0, self.level - _GPU_GRACE_LEVELS * uses_gpu)
        if level >= _COUNTING_LEVEL and options.strategy != "procfs":
            return replace(options, strategy="counting")
        if not level:
            return options
        period = options.period and options.period << level
        return replace(options, frequency_hz=max(1, options.frequency_hz >> level), period=period)

    def update(self, budget: float, workers: Iterable[int], records: int) -> bool:
        """Measure ourselves and our workers. Gives whether the level has changed."""
        now_s, (since_s, cpu_s, earlier_records) = time.monotonic(), self._since
        if now_s - since_s < _WINDOW_S:
            return False
        ended = os.times()
        living = sum(process_cpu_ns(pid) or 0 for pid in workers) / 1e9
        self.cpu_seconds = max(cpu_s, time.process_time() + ended.children_user + ended.children_system + living)
        self._since = (now_s, self.cpu_seconds, records)
        self.share = share = (self.cpu_seconds - cpu_s) / (now_s - since_s)
        # One dear window may be a symbol table being read. And without records, thinning them saves nothing.
        is_over = share > budget and (records - earlier_records) / (now_s - since_s) >= _WORTH_THINNING_A_SECOND
        stays_over, self._was_over = is_over and self._was_over, is_over
        if share > budget / 2.5:
            self._calm_since_s = now_s
        if stays_over and self.level < _MAX_LEVEL:
            relapsed = now_s - self._lowered_s < self._patience_s
            self._patience_s = min(2 * self._patience_s, _PATIENCE_S[1]) if relapsed else self._patience_s
            self.level += 1
            log.warning(
                "hrrd used %.2g%% of a CPU, above max_cpu; sampling is cut to level %d", 100 * share, self.level
            )
            return True
        if self.level and now_s - self._calm_since_s >= self._patience_s:
            self.level -= 1
            self._calm_since_s = self._lowered_s = now_s
            self._patience_s = self._patience_s if self.level else max(_PATIENCE_S[0], self._patience_s / 2)
            log.info("hrrd is well within max_cpu; sampling is raised to level %d", self.level)
            return True
        return False
