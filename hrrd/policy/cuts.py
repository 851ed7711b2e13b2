"""What has been taken from one family's capture, to keep within the budgets of CPU, memory and slowdown."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from hrrd.config.capture import CaptureOptions

SELDOM_ROUNDS = 10
_HALVINGS_WITHOUT_SAMPLES = 5
_LEAST_PATIENCE_S, _MOST_PATIENCE_S = 30.0, 1800.0


class CutKind(Enum):
    """The ways to make a family cheaper, the mildest first."""

    HALF_RATE = 1
    NO_WAITS = 2
    NO_SAMPLES = 3
    COUNT_SELDOM = 4


class Cut(NamedTuple):
    """One step down. `why` completes "because ..."."""

    kind: CutKind
    why: str


class SlowdownCut(NamedTuple):
    """What is left out so that the family's own program is slowed less. A larger one leaves out more."""

    is_part_time: bool = False
    drops_waits: bool = False
    halvings: int = 0


NO_SLOWDOWN_CUT = SlowdownCut()


class FamilyCuts:
    """The cuts that are in force for one family. It stays the same object when the family's strategy is replaced.

    The latest may be lifted after a while, which doubles in length each time that it turns out to be too soon.
    The one `for_slowdown` is apart from those, and is replaced whole.
    """

    def __init__(self, now_s: float) -> None:
        self.first_captured_s, self.changed_s = now_s, 0.0
        self.for_slowdown = NO_SLOWDOWN_CUT
        self._why_for_slowdown: str | None = None
        self._cuts: list[Cut] = []
        self._lifted_s = float("-inf")
        self._patience_s = _LEAST_PATIENCE_S

    @property
    def why(self) -> str | None:
        """None without a cut."""
        if not self._cuts:
            return self._why_for_slowdown
        return ", and ".join(filter(None, [self._cuts[-1].why, self._why_for_slowdown]))

    @property
    def halvings(self) -> int:
        return max(self._count(CutKind.HALF_RATE), self.for_slowdown.halvings)

    @property
    def samples(self) -> bool:
        is_stopped = self._count(CutKind.NO_SAMPLES) or self._count(CutKind.COUNT_SELDOM)
        return not is_stopped and self._count(CutKind.HALF_RATE) < _HALVINGS_WITHOUT_SAMPLES

    @property
    def allows_waits(self) -> bool:
        return not (self._count(CutKind.NO_WAITS) or self.for_slowdown.drops_waits)

    @property
    def counts_seldom(self) -> bool:
        return bool(self._cuts) and self._cuts[-1].kind is CutKind.COUNT_SELDOM

    def apply(self, options: CaptureOptions) -> CaptureOptions:
        if not self.why or options.strategy == "procfs":
            return options
        if not self.samples:
            return replace(options, strategy="procfs" if self.for_slowdown.is_part_time else "counting")
        halvings = self.halvings
        return replace(
            options,
            strategy="part-time" if self.for_slowdown.is_part_time else options.strategy,
            frequency_hz=max(1, options.frequency_hz >> halvings),
            period=options.period << halvings if options.period else None,
            off_cpu=options.off_cpu and self.allows_waits,
        )

    def set_for_slowdown(self, cut: SlowdownCut, why: str) -> None:
        self.for_slowdown, self._why_for_slowdown = cut, why if any(cut) else None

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

    def _count(self, kind: CutKind) -> int:
        return sum(cut.kind is kind for cut in self._cuts)
