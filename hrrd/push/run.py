"""Runs a pusher: once over an archive, or for as long as the archive grows."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import replace

from hrrd.analysis.selection import Selected, Selection
from hrrd.archive.files.folder import describe
from hrrd.config.destination import find_destination
from hrrd.config.push import PushSettings
from hrrd.errors import ArchiveError, HrrdError
from hrrd.push.changes import FolderChanges
from hrrd.push.client import StoreClient
from hrrd.push.cursor import CursorInUseError, PushCursor
from hrrd.push.delivery import Delivery
from hrrd.push.pace import Pace, StoppedError
from hrrd.push.pusher import Pusher, PusherParts
from hrrd.push.reporter import PushReporter
from hrrd.push.series import SeriesLimit

log = logging.getLogger(__name__)

PATIENCE_S = 30
_SETTLING_NS = 3 * 10**9  # the recorder writes a row within 2 s
_MAX_OPEN_FOLDERS = 600
_LIST_ALL_EVERY_S = 3600
_CURSOR_RETRY_S = 2


class PushRun:
    """Puts a pusher together for one archive and one store. Raises UsageError for settings that cannot work."""

    def __init__(self, selection: Selection, settings: PushSettings, pace: Pace, reporter: PushReporter) -> None:
        self._selection, self._settings, self._pace, self._reporter = selection, settings, pace, reporter
        self._archive = selection.paths[0]
        self.destination = destination = find_destination(settings)
        self._client = StoreClient(destination)
        self._series = SeriesLimit(settings.max_series, destination.labels)
        if "authorization" in destination.headers() and not (destination.tls or destination.is_loopback):
            log.warning("The store's address starts with http://, so the credentials travel in the clear")

    def open_cursor(self) -> PushCursor:
        return PushCursor.open(self._archive, self.destination, self._settings.cursor)

    def once(self, *, again: bool = False) -> bool:
        """Gives whether all could be read. A range of time is sent as it is asked for, and so has no cursor."""
        selection = self._selection
        has_range = bool(selection.since or selection.until or selection.last) and not self._settings.cursor
        with selection.open() as selected, contextlib.closing(self._client):
            selected.require_some()
            self._tell_of(selected)
            with contextlib.closing(PushCursor() if has_range else self.open_cursor()) as cursor:
                if again:
                    cursor.reset()
                self._forget_pruned(pusher := self._pusher(cursor, is_following=False), selected)
                try:
                    return not pusher.push(selected.entries, selected.window)
                finally:
                    self._reporter.tell_of_skipped()

    def follow(self, cursor: PushCursor | None = None) -> None:
        """Until the word to stop. Without a cursor it waits for one, as for the pusher of a daemon that has died."""
        with contextlib.closing(self._client), contextlib.suppress(StoppedError):
            while not self._pace.is_stopping:
                with contextlib.closing(cursor or self._await_cursor()) as opened:
                    self._follow_with(opened)
                cursor = None
        self._reporter.tell_of_skipped()

    def _await_cursor(self) -> PushCursor:
        while True:
            try:
                if not os.path.exists(self._archive):
                    raise ArchiveError(f"the archive {self._archive} is not there")
                return self.open_cursor()
            except HrrdError as error:
                self._reporter.note_failure(str(error), will_retry=True)
                self._pace.wait(_CURSOR_RETRY_S if isinstance(error, CursorInUseError) else self._settings.interval)

    def _follow_with(self, cursor: PushCursor) -> None:
        pusher, changes = self._pusher(cursor, is_following=True), FolderChanges(self._archive)
        interval_ns, unfinished, listed_s = int(self._settings.interval * 1e9), set[str](), self._pace.now_s()
        self._reporter.note_working()
        while not cursor.is_deleted:
            is_last, failures = self._pace.is_stopping, self._reporter.progress.failures
            until_ns = (self._pace.wall_ns() - _SETTLING_NS) // interval_ns * interval_ns
            try:
                if self._pace.now_s() - listed_s > _LIST_ALL_EVERY_S:  # so that the cursor forgets what was pruned
                    changes.forget()
                    listed_s = self._pace.now_s()
                unfinished = self._round(pusher, changes.take(), unfinished, until_ns)
            except (OSError, HrrdError) as error:
                changes.forget()
                reason = describe(error, self._archive) if isinstance(error, OSError) else str(error)
                self._reporter.note_failure(reason, will_retry=True)
            else:
                self._reporter.note_done_until(until_ns)
            if self._reporter.progress.failures == failures:
                self._reporter.note_working()
            self._reporter.tell_of_skipped()
            if is_last:
                return
            self._pace.rest((until_ns + interval_ns + _SETTLING_NS - self._pace.wall_ns()) / 1e9)

    def _round(self, pusher: Pusher, changed: list[str] | None, unfinished: set[str], until_ns: int) -> set[str]:
        """Gives the folders that need another look even if they do not change."""
        names = None if changed is None else unfinished.union(changed)
        if names is not None and not names:
            return set()
        with self._open(names) as (selected, is_everything):
            self._tell_of(selected)
            if names is None:
                self._forget_pruned(pusher, selected)
            left = pusher.push(selected.entries, selected.window, until_ns)
            return {e.route[0] if is_everything and e.route else os.path.basename(e.root.path) for e in left}

    def _forget_pruned(self, pusher: Pusher, selected: Selected) -> None:
        """One listing can miss a folder that is being moved aside, so a process must be missing from two."""
        missing = pusher.missing_from(selected.entries)
        for _ in range(2 if self._selection.is_filtered else 1):
            if missing:
                with Selection([self._archive]).open() as everything:
                    missing &= set() if everything.problems else pusher.missing_from(everything.entries)
        pusher.forget(missing)

    @contextlib.contextmanager
    def _open(self, names: set[str] | None) -> Iterator[tuple[Selected, bool]]:
        """Some folders if that can be done, or else the whole archive; and whether it is that."""
        with contextlib.ExitStack() as stack:
            selected = None
            if names and len(names) <= _MAX_OPEN_FOLDERS and not self._selection.descendants:
                paths = [os.path.join(self._archive, name) for name in names]
                with contextlib.suppress(ArchiveError):  # one has just been pruned or moved
                    selected = stack.enter_context(replace(self._selection, paths=paths).open())
            yield selected or stack.enter_context(self._selection.open()), selected is None

    def _pusher(self, cursor: PushCursor, *, is_following: bool) -> Pusher:
        delivery = Delivery(self._client.post, self._pace, self._reporter, None if is_following else PATIENCE_S)
        parts = PusherParts(
            self._archive, self._settings, self._client.encode, delivery, self._series, self._pace, self._reporter
        )
        return Pusher(parts, cursor, is_following=is_following)

    def _tell_of(self, selected: Selected) -> None:
        for problem in selected.problems:
            log.warning("Skipped %s", problem)
