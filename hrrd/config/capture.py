"""What a user can choose about a capture."""

from __future__ import annotations

from dataclasses import dataclass

STACKS = ("full", "fp", "none")
WAITS = ("exact", "sampled")
STRATEGIES = ("auto", "group-read", "fallback", "cgroup", "threads", "part-time", "counting", "procfs")


@dataclass(frozen=True)
class CaptureOptions:
    """How the user wants a process to be measured.

    With no `events`, the defaults are used. `period`, if given, replaces `frequency_hz`.

    `off_cpu` is None where nothing was said; `waits` is how it is measured. docs/serve.md compares the strategies.

    Python frames are read unless `python` is False. If it is True, py-spy also reads what hrrd cannot.
    """

    frequency_hz: int = 99
    period: int | None = None
    events: tuple[str, ...] = ()
    stacks: str = "full"
    stack_bytes: int = 32 << 10
    off_cpu: bool | None = None
    waits: str = "exact"
    python: bool | None = None
    until_exec: bool = False
    children: bool = True
    strategy: str = "auto"
    command_line: bool = False
