"""Searches command lines for users' regular expressions, at a bounded cost: a process chooses its command line."""

from __future__ import annotations

import functools
import logging
import re
import signal

from hrrd.host.allowance import Allowance
from hrrd.host.system import Clock

log = logging.getLogger(__name__)

MAX_SEARCH_S = 0.05
_CPU_SHARE, _BURST_S = 0.01, 0.5
_SHORT_TEXT = 1024
_MAX_REMEMBERED = 20_000


@functools.lru_cache(maxsize=4096)
def _without_leading_wildcard(pattern: re.Pattern[str]) -> re.Pattern[str]:
    """To a search, a leading `.*` means nothing, but it makes one that fails take quadratic time."""
    return re.compile(re.sub(r"\A(\.\*(?![+*{])\??)+", "", pattern.pattern), pattern.flags)


class PatternSearch:
    """Remembers each verdict, and cuts a search off when it takes too long. For the main thread."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._allowance = clock, Allowance(_CPU_SHARE, _BURST_S, clock.now_s)
        self._verdicts: dict[tuple[re.Pattern[str], int], bool | None] = {}
        self._is_searching = False

    def is_found(self, pattern: re.Pattern[str], text: str) -> bool | None:
        """None if that cannot be told within the limits. Once the allowance is used up, long texts are not searched."""
        key = (pattern, hash(text))
        if key not in self._verdicts:
            if len(text) > _SHORT_TEXT and self._allowance.left < 0:
                return None
            if len(self._verdicts) >= _MAX_REMEMBERED:
                self._verdicts.clear()
            start_s = self._clock.thread_cpu_s()
            self._verdicts[key] = self._search(pattern, text)
            self._allowance.spend(self._clock.thread_cpu_s() - start_s)
        return self._verdicts[key]

    def _search(self, pattern: re.Pattern[str], text: str) -> bool | None:
        """`re` has no time limit, but it runs the main thread's signal handlers as it goes."""
        signal.signal(signal.SIGVTALRM, self._interrupt)
        try:
            self._is_searching = True
            signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SEARCH_S)
            is_found = _without_leading_wildcard(pattern).search(text) is not None
            self._is_searching = False
        except TimeoutError:
            log.warning("The pattern %r is too slow for some command lines; make it simpler", pattern.pattern)
            return None
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        return is_found

    def _interrupt(self, *_: object) -> None:
        if self._is_searching:
            self._is_searching = False
            raise TimeoutError
