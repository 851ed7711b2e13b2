"""Log lines for a terminal or for journald."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections import OrderedDict

from hrrd.printable import printable

_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}
_SAME_LINE_S = 3600
_SAME_KIND_S = 600
_SAME_KIND_BURST = 20
_REMEMBERED_LINES = 1000


def _writes_to_journal() -> bool:
    try:
        found = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"


class _Formatter(logging.Formatter):
    """Formats log lines for a terminal or for the journal.

    journald adds the time and the name itself, and takes the priority from a prefix.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_journal = _writes_to_journal()

    def formatMessage(self, record: logging.LogRecord) -> str:
        prefix = f"<{_PRIORITIES.get(record.levelno, 3)}>" if self._is_journal else "hrrd: "
        return prefix + printable(record.message)


class NoRepeats(logging.Filter):
    """A line is said once an hour, and lines of one kind twenty times in ten minutes; the next says how many
    were left out. The answer to an operator's own act, which carries `always`, is never held back."""

    def __init__(self) -> None:
        super().__init__()
        self._said: OrderedDict[str, float] = OrderedDict()
        self._kinds: dict[tuple[str, int], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno <= logging.DEBUG or getattr(record, "always", False):
            return True
        now_s, line, kind = time.monotonic(), record.getMessage(), (record.pathname, record.lineno)
        if line in self._said and now_s - self._said[line] < _SAME_LINE_S:
            return False
        since_s, count = self._kinds.get(kind, (now_s, 0))
        if now_s - since_s >= _SAME_KIND_S:
            if count > _SAME_KIND_BURST:
                record.msg, record.args = f"{line} ({count - _SAME_KIND_BURST} lines like it were left out)", ()
            since_s, count = now_s, 0
        self._kinds[kind] = (since_s, count + 1)
        if count >= _SAME_KIND_BURST:
            return False
        self._said[line] = now_s
        if len(self._said) > _REMEMBERED_LINES:
            self._said.popitem(last=False)
        return True


def log_to_stderr(level: int = logging.INFO, *, without_repeats: bool = False) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    if without_repeats:
        handler.addFilter(NoRepeats())
    logging.raiseExceptions = False  # a closed stderr must not stop a capture
    logging.getLogger("hrrd").addHandler(handler)
    logging.getLogger("hrrd").setLevel(logging.DEBUG if os.environ.get("HRRD_DEBUG") else level)
