"""How long the calls into a GPU's driver take, which is how long they may hold its locks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple


class CallCost(NamedTuple):
    """How often one call was made, and the time of all of them and of the longest."""

    calls: int
    total_ns: int
    longest_ns: int


class CallCosts:
    """Adds up one GPU's calls by name."""

    def __init__(self) -> None:
        self.by_name: dict[str, CallCost] = {}

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started_ns = time.perf_counter_ns()
        try:
            yield
        finally:
            took_ns = time.perf_counter_ns() - started_ns
            calls, total_ns, longest_ns = self.by_name.get(name, (0, 0, 0))
            self.by_name[name] = CallCost(calls + 1, total_ns + took_ns, max(longest_ns, took_ns))
