"""Logging the changes in the states of data sources."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from hrrd.records import SourceStatus

log = logging.getLogger(__name__)


class StatusLog:
    """Logs each status when it is new. Sources that work from the start are not worth a line."""

    def __init__(self, failure_level: int) -> None:
        self._failure_level = failure_level
        self._last: list[SourceStatus] | None = None

    def update(self, statuses: Iterable[SourceStatus]) -> None:
        before, self._last = self._last, list(statuses)
        for status in self._last:
            is_news = status.state != "working" if before is None else status not in before
            if is_news:
                level = self._failure_level if status.state == "failed" else logging.INFO
                log.log(level, "%s: %s", status.source, status.reason or status.state)
