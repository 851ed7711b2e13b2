"""Reads the listed variables from processes' memory, on a thread of its own."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from hrrd.discovery.launch import listed_variables
from hrrd.host.blocking_reads import BlockingReads
from hrrd.host.costs import Cause, CostLedger
from hrrd.host.live_environment import LiveEnvironment
from hrrd.host.procfs import Procfs
from hrrd.host.threads import start_supervised

_PATIENCE_S, _DEADLINE_S = 0.2, 1
_CLOSE_PATIENCE_S = 0.5


@dataclass(eq=False)
class EnvironmentRead:
    """One look at a program's environment. `variables` stays None unless it has a newer `version`."""

    pid: int
    environment: LiveEnvironment
    version: int | None
    variables: dict[str, str] | None = None
    error: OSError | None = None


class EnvironmentReader:
    """Makes reads that the main thread never waits for. A process has one under way at most, which bounds the queue."""

    def __init__(self, procfs: Procfs, costs: CostLedger) -> None:
        self._procfs, self._costs, self._reads = procfs, costs, BlockingReads(_PATIENCE_S, _DEADLINE_S)
        self._asked: queue.SimpleQueue[EnvironmentRead | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[EnvironmentRead] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def ask(self, read: EnvironmentRead) -> None:
        self._thread = self._thread or start_supervised("environments", self._run)
        self._asked.put(read)

    def take_done(self) -> Iterator[EnvironmentRead]:
        while not self._done.empty():
            yield self._done.get()

    def close(self) -> None:
        """Waits a moment for the reads that were asked for."""
        if self._thread:
            self._asked.put(None)
            self._thread.join(_CLOSE_PATIENCE_S)

    def _run(self) -> None:
        while read := self._asked.get():
            try:
                self._make(read)
            finally:
                self._done.put(read)
        self._reads.close()

    def _make(self, read: EnvironmentRead) -> None:
        def call() -> tuple[int | None, dict[str, str] | None]:
            start_ns = time.thread_time_ns()
            try:
                found = read.environment.read(read.version)
                return (found[0], listed_variables(found[1])) if found else (read.version, None)
            finally:
                self._costs.charge(read.pid, Cause.ROUNDS, time.thread_time_ns() - start_ns)

        try:
            read.version, read.variables = self._reads.call(
                read.pid, call, lambda: self._procfs.effective_ids(read.pid)
            )
        except OSError as error:
            read.error = error.with_traceback(None)
