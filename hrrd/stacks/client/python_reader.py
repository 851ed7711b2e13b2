"""Runs the Python resolver in a thread that can be left behind, as a read of another process may never return."""

from __future__ import annotations

import logging
import queue
import threading

from hrrd.host.memory import ReadAbandonedError
from hrrd.host.threads import start_thread
from hrrd.stacks.python.resolver import PythonAnswer, PythonQuery, PythonResolver

log = logging.getLogger(__name__)

PATIENCE_S = 0.25
MAX_BLOCKED_THREADS = 16


class _ReaderThread:
    """Answers one batch after another, until it is given None or a read of its is abandoned."""

    def __init__(self, resolver: PythonResolver) -> None:
        self.batches: queue.SimpleQueue[tuple[dict[int, PythonQuery], bool] | None] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[dict[int, PythonAnswer]] = queue.SimpleQueue()
        self._resolver = resolver
        self.thread: threading.Thread = start_thread("python", self._run)

    def _run(self) -> None:
        while batch := self.batches.get():
            try:
                self.answers.put(self._resolver.resolve(batch[0], is_hurried=batch[1]))
            except ReadAbandonedError:
                return
            except Exception:
                log.exception("Reading Python frames failed, so %d samples lack them", len(batch[0]))
                self.answers.put({})
            del batch  # or the last processes' interpreters would be kept while there is nothing to do


class PythonReader:
    """For one thread, which waits for the answers, but not for a process that blocks a read."""

    def __init__(self) -> None:
        self._resolver = PythonResolver()
        self._current: _ReaderThread | None = None
        self._blocked: list[_ReaderThread] = []

    def resolve(self, queries: dict[int, PythonQuery], *, is_hurried: bool) -> dict[int, PythonAnswer]:
        """As `PythonResolver.resolve`. A process that blocks is answered from what was learned of it before."""
        self._blocked = [reader for reader in self._blocked if reader.thread.is_alive()]
        targets = {query.origin.target for query in queries.values()}
        while queries:
            if len(self._blocked) >= MAX_BLOCKED_THREADS:
                for target in targets:
                    self._resolver.note_blocked(target)
            reader = self._current = self._current or _ReaderThread(self._resolver)
            reader.batches.put((queries, is_hurried))
            while self._current:
                try:
                    return reader.answers.get(timeout=PATIENCE_S / 2)
                except queue.Empty:
                    for target in targets:
                        if not target.memory.is_blocked and target.memory.abandon_if_blocked(PATIENCE_S):
                            self._resolver.note_blocked(target)
                            self._blocked.append(reader)
                            self._current = None
        return {}

    def close(self) -> None:
        if self._current:
            self._current.batches.put(None)
