"""What has been taken from one family's capture, to keep the daemon within its budgets of CPU and memory."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from hrrd.config.capture import CaptureOptions

SELDOM_ROUNDS = 10
_HALVINGS_WITHOUT_WAITS, _HALVINGS_WITHOUT_SAMPLES = 3, 5
_LEAST_PATIENCE_S, _MOST_PATIENCE_S = 30.0, 1800.0


class CutKind(Enum):
    """The ways to make a family cheaper, the mildest first."""

    HALF_RATE = 1
    NO_SAMPLES = 2
    COUNT_SELDOM = 3


class Cut(NamedTuple):
    """One step down. `why` completes "because ..."."""

    kind: CutKind
    why: str


class FamilyCuts:
    """The cuts that are in force for one family. It stays the same object when the family's strategy is replaced.

    The latest may be lifted after a while, which doubles in length each time that it turns out to be too soon.
    """

    def __init__(self) -> None:
        self.changed_s = 0.0
        self._cuts: list[Cut] = []
        self._lifted_s = float("-inf")
        self._patience_s = _LEAST_PATIENCE_S

    @property
    def why(self) -> str | None:
        """None without a cut."""
        return self._cuts[-1].why if self._cuts else None

    @property
    def halvings(self) -> int:
        return sum(cut.kind is CutKind.HALF_RATE for cut in self._cuts)

    @property
    def samples(self) -> bool:
        return len(self._cuts) == self.halvings < _HALVINGS_WITHOUT_SAMPLES

    @property
    def allows_waits(self) -> bool:
        return self.halvings < _HALVINGS_WITHOUT_WAITS

    @property
    def counts_seldom(self) -> bool:
        return bool(self._cuts) and self._cuts[-1].kind is CutKind.COUNT_SELDOM

    def apply(self, options: CaptureOptions) -> CaptureOptions:
        if not self._cuts or options.strategy == "procfs":
            return options
        if not self.samples:
            return replace(options, strategy="counting")
        halvings = self.halvings
        return replace(
            options,
            frequency_hz=max(1, options.frequency_hz >> halvings),
            period=options.period << halvings if options.period else None,
            off_cpu=options.off_cpu and self.allows_waits,
        )

    def add(self, cut: Cut, now_s: float) -> None:
        is_relapse = now_s - self._lifted_s < _LEAST_PATIENCE_S
        if is_relapse:
            self._patience_s, self._lifted_s = min(2 * self._patience_s, _MOST_PATIENCE_S), float("-inf")
        elif not self._cuts:
            self._patience_s = max(_LEAST_PATIENCE_S, self._patience_s / 2)
        self._cuts.append(cut)
        self.changed_s = now_s

    def may_lift(self, now_s: float) -> bool:
        return bool(self._cuts) and now_s - self.changed_s >= self._patience_s

    def lift(self, now_s: float) -> None:
        self._cuts.pop()
        self.changed_s = self._lifted_s = now_s
