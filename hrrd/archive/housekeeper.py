"""Prunes the archive and rewrites its index, on a thread of its own and no more often than is cheap."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import replace

from hrrd.archive.catalog import Catalog
from hrrd.archive.folder import Folder, describe
from hrrd.archive.retention import Budget, prune, used_bytes
from hrrd.archive.space import Reserve

log = logging.getLogger(__name__)

_ROUTINE_INTERVAL_S = 600.0
_MIN_REST_S = 1.0
_REST_FOR_EACH_SECOND_WORKED = 200


class Housekeeper:
    def __init__(self, base: Folder, budget: Budget | None, reserve: Reserve) -> None:
        self.used_bytes: int | None = None
        self._catalog = Catalog(base)
        self._budget, self._reserve = budget, reserve
        self._written = 0
        self._last_problem = ""
        self._due, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="housekeeping", daemon=True)
        self._thread.start()

    def notice(self, written_bytes: int, *, index_changed: bool) -> None:
        self._written += written_bytes
        limit = self._budget and self._budget.max_bytes
        if index_changed or (limit and self._written > min(limit, self._reserve.at_most or limit) // 32):
            self._due.set()

    def close(self) -> None:
        self._stop.set()
        self._due.set()
        self._thread.join()

    def _run(self) -> None:
        age_ns = self._budget and self._budget.max_age_ns
        routine_s = min(_ROUTINE_INTERVAL_S, age_ns / 8e9) if age_ns else _ROUTINE_INTERVAL_S
        while True:
            stopping = self._stop.is_set()
            self._due.clear()
            started_s = time.thread_time()
            self._tidy()
            if stopping:
                return
            self._stop.wait(
                min(60.0, max(_MIN_REST_S, (time.thread_time() - started_s) * _REST_FOR_EACH_SECOND_WORKED))
            )
            if not self._stop.is_set():
                self._due.wait(routine_s)

    def _tidy(self) -> None:
        self._written = 0
        try:
            self._catalog.refresh()
            if self._budget:
                pruned = prune(self._catalog, self._fitted(self._budget))
                if pruned.problems:
                    self._complain(pruned.problems[0])
            self.used_bytes = used_bytes(self._catalog.holdings.values())
            self._catalog.write_root_manifest()
        except OSError as error:
            self._complain(describe(error, self._catalog.base.path))

    def _fitted(self, budget: Budget) -> Budget:
        """Near the reserve, stop growing: new data then replaces old.

        Below the reserve someone else has filled the disk, and removing our history would only feed them.
        """
        room = self._reserve.measure(self._catalog.base)
        if room is None or self.used_bytes is None or not room[1] <= room[0] < 2 * room[1]:
            return budget
        return replace(budget, max_bytes=min(budget.max_bytes or self.used_bytes, self.used_bytes))

    def _complain(self, problem: str) -> None:
        if problem != self._last_problem:
            log.log(logging.WARNING if self._budget else logging.DEBUG, "Cannot prune or index: %s", problem)
        self._last_problem = problem
