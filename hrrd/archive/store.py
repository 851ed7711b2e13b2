"""The archive as a capture sees it. All file work happens on other threads, so no call here waits for a disk."""

from __future__ import annotations

import logging
import os
import threading

from hrrd.archive import layout
from hrrd.archive.folder import NO_SPACE, Folder, describe
from hrrd.archive.housekeeper import Housekeeper
from hrrd.archive.outlet import Outlet
from hrrd.archive.retention import Budget
from hrrd.archive.syncer import Syncer
from hrrd.archive.writer import WriterOptions
from hrrd.errors import ArchiveError
from hrrd.records import Batch, CaptureInfo, Note, ProcessInfo, SourceStatus

log = logging.getLogger(__name__)

MAX_WAITING_ROWS = 100_000  # about 30 MB
_URGENT_INTERVAL_S = 0.05
_IDLE_INTERVAL_S = 1.0


def _open_base(path: str) -> Folder:
    """Fails at once where nothing could ever be written. A full disk may pass, so that is let through."""
    base = None
    try:
        base = Folder.open(path, create=True)
        probe = f"{layout.MANIFEST}.{os.urandom(3).hex()}.tmp"
        os.close(base.create(probe))
        base.unlink(probe)
    except OSError as error:
        if base is None or error.errno not in NO_SPACE:
            if base:
                base.close()
            raise ArchiveError(f"Capture disabled: {path}: {error.strerror}; choose another folder with -o") from None
    return base


class Store:
    """Without a budget, nothing is ever removed."""

    def __init__(self, path: str, options: WriterOptions | None = None, budget: Budget | None = None) -> None:
        self.path = path
        self.failures = 0
        self.dropped_samples = 0
        self.bytes_written = 0
        self._options = options or WriterOptions()
        self._base = _open_base(path)
        self._syncer = Syncer()
        self._housekeeper = Housekeeper(self._base, budget, self._options.reserve)
        self._outlets: dict[Outlet, None] = {}
        self._waiting_rows = 0
        self._no_space: str | None = None
        self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="archive", daemon=True)
        self._thread.start()

    @property
    def status(self) -> SourceStatus:
        return (
            SourceStatus("archive", "failed", self._no_space) if self._no_space else SourceStatus("archive", "working")
        )

    def open(self, process: ProcessInfo, capture: CaptureInfo, start_ns: int) -> Outlet:
        outlet = Outlet(process, capture, start_ns)
        self._outlets[outlet] = None
        return outlet

    def put(self, outlet: Outlet, batch: Batch) -> None:
        has_room = self._waiting_rows < MAX_WAITING_ROWS
        outlet.put(batch, has_room=has_room)
        if has_room:
            self._waiting_rows += len(batch)
        else:
            self.dropped_samples += len(batch.samples)

    def finish(self, outlet: Outlet, end: Note) -> None:
        outlet.close(end)

    def wake(self) -> None:
        """Start on what has been put; until then it waits, so that one round of work serves many processes."""
        self._wake.set()

    def close(self) -> None:
        """Write everything out. Every outlet must have been finished."""
        self._closing = True
        self._wake.set()
        self._thread.join()
        self._syncer.close()
        self._housekeeper.close()
        self._base.close()

    def _run(self) -> None:
        while not self._closing or self._outlets:
            urgent = not self._no_space and any(outlet.is_urgent for outlet in list(self._outlets))
            self._wake.wait(_URGENT_INTERVAL_S if urgent or self._closing else _IDLE_INTERVAL_S)
            self._wake.clear()
            problems = [problem for outlet in list(self._outlets) if (problem := self._service(outlet))]
            self._waiting_rows = sum(outlet.waiting_rows for outlet in list(self._outlets))
            if problems and not self._no_space:
                log.warning("Writing paused until there is room: %s", problems[0])
                self._housekeeper.notice(0, index_changed=True)
            elif self._no_space and not problems and not self._closing:
                log.warning("Writing resumed in %s", self.path)
            self._no_space = problems[0] if problems else None

    def _service(self, outlet: Outlet) -> str | None:
        """Gives the problem if the outlet is waiting for space."""
        before = outlet.bytes_written
        try:
            outlet.service(self._base, self._options, self._syncer)
        except Exception as error:  # a fault in one capture must not stop the others
            log.debug("Unexpected failure", exc_info=True)
            outlet.problem = describe(error) if isinstance(error, OSError) else f"internal error: {error!r}"
            outlet.give_up()
        hopeless = self._closing or (outlet.is_closed and self._waiting_rows >= MAX_WAITING_ROWS)
        if outlet.problem and not outlet.is_done and hopeless:
            outlet.give_up()
        self.bytes_written += outlet.bytes_written - before
        self._housekeeper.notice(outlet.bytes_written - before, index_changed=outlet.is_done)
        if not outlet.is_done:
            return outlet.problem
        self.failures += outlet.problem is not None
        del self._outlets[outlet]
        return None
