"""What a user can choose about a capture."""

from __future__ import annotations

from dataclasses import dataclass

STACKS = ("fp", "none")
STRATEGIES = ("auto", "group-read", "fallback")


@dataclass(frozen=True)
class CaptureOptions:
    """With no `events`, the defaults are used. `period`, if given, replaces `frequency_hz`."""

    frequency_hz: int = 99
    period: int | None = None
    events: tuple[str, ...] = ()
    stacks: str = "fp"
    strategy: str = "auto"
    command_line: bool = False
