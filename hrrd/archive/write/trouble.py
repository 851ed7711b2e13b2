"""Why a process's data cannot be written, when to try again, and what to log of it."""

from __future__ import annotations

import errno
import logging
import time
from dataclasses import dataclass

from hrrd.archive.files.folder import NO_SPACE, describe

log = logging.getLogger(__name__)

_REFUSALS = (errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENXIO, errno.EISDIR)
_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.05, 2.0
_REST_FOR_EACH_SECOND_WORKED = 20
_FORGIVEN_AFTER_S = 10.0
_KEEP_ENDED_S = 600.0
_QUIET_S = 60.0


@dataclass(frozen=True)
class WriteProblem:
    """One failure. `cause` names no path, so it is the same for all processes, and may go into their archives."""

    text: str
    cause: str
    code: int | None
    was_writing: bool

    @classmethod
    def of(cls, error: Exception, path: str, *, was_writing: bool) -> WriteProblem:
        if isinstance(error, OSError):
            return cls(describe(error, path), error.strerror or repr(error), error.errno, was_writing)
        return cls(f"internal error: {error!r}", f"an internal error ({type(error).__name__})", None, was_writing)

    @property
    def is_lack_of_room(self) -> bool:
        return self.code in NO_SPACE

    @property
    def keep_ended_s(self) -> float:
        """How long the data of a process that has ended waits for this to pass."""
        return float("inf") if self.is_lack_of_room else 0.0 if self.code in _REFUSALS else _KEEP_ENDED_S


class BackOff:
    """Spaces attempts out. A success does not shorten the delay at once, since the next write may fail again."""

    def __init__(self) -> None:
        self._delay_s = self._next_s = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_s

    def note_failure(self, worked_s: float) -> None:
        now_s = time.monotonic()
        is_fresh = now_s - self._next_s > _FORGIVEN_AFTER_S
        self._delay_s = _FIRST_DELAY_S if is_fresh else min(2 * self._delay_s, _LONGEST_DELAY_S)
        self._next_s = now_s + max(self._delay_s, min(worked_s * _REST_FOR_EACH_SECOND_WORKED, 2 * _LONGEST_DELAY_S))


class ProblemLog:
    """Logs each cause once, however many processes it hits, and again only after a minute without it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._last_seen_s: dict[tuple[str, str], float] = {}
        self._owes_all_clear = self._has_recovered = False

    def note(self, problem: WriteProblem, *, is_final: bool = False) -> None:
        if problem.is_lack_of_room and not is_final:
            is_news = self._is_news("paused", "")
            headline = "Writing paused until there is room"
        else:
            is_news = self._is_news("failed", "" if problem.is_lack_of_room else problem.cause)
            headline = "Capture stopped" if problem.was_writing else "Capture disabled"
        if is_news:
            log.warning("%s: %s", headline, problem.text)
            self._owes_all_clear = True

    def note_recovery(self) -> None:
        self._has_recovered = True

    def note_once(self, message: str) -> None:
        if self._is_news("other", message):
            log.warning("%s", message)

    def note_all_clear(self) -> None:
        """A problem also goes away when its process does, which is not worth a line."""
        if self._owes_all_clear and self._has_recovered:
            log.warning("Writing resumed in %s", self._path)
        self._owes_all_clear = self._has_recovered = False

    def _is_news(self, kind: str, cause: str) -> bool:
        now_s = time.monotonic()
        is_news = now_s - self._last_seen_s.get((kind, cause), -_QUIET_S) >= _QUIET_S
        if is_news:
            self._last_seen_s = {key: at_s for key, at_s in self._last_seen_s.copy().items() if now_s - at_s < _QUIET_S}
        self._last_seen_s[kind, cause] = now_s
        return is_news
