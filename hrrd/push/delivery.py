"""Decides when a request is made again, and keeps requests under a rate."""

from __future__ import annotations

import random
from collections.abc import Callable

from hrrd.errors import HrrdError
from hrrd.host.allowance import Allowance
from hrrd.push.client import RequestOutcome, StoreReply
from hrrd.push.pace import Pace
from hrrd.push.reporter import PushReporter

MAX_BYTES_PER_S = 1_000_000  # uncompressed; a quarter of what Pyroscope allows a tenant
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 30
MISCONFIGURED_PAUSE_S = 60
_LONGEST_ASKED_PAUSE_S = 3600


class Delivery:
    """Gets profiles into a store, one at a time. It tries for `patience_s` in a row or, with None, for ever."""

    def __init__(
        self, post: Callable[[bytes], StoreReply], pace: Pace, reporter: PushReporter, patience_s: float | None
    ) -> None:
        self._post, self._pace, self._reporter, self._patience_s = post, pace, reporter, patience_s
        self._bytes = Allowance(MAX_BYTES_PER_S, MAX_BYTES_PER_S, pace.now_s)

    def deliver(self, body: bytes, expiry_ns: int | None) -> tuple[str, str] | None:
        """None if it was accepted, or else why it is given up: one of SKIP_REASONS, and a detail.

        `expiry_ns` is when it becomes too old for the store. Raises HrrdError when the patience has run out.
        """
        started_s, longest_s = self._pace.now_s(), FIRST_PAUSE_S
        while expiry_ns is None or self._pace.wall_ns() < expiry_ns:
            self._bytes.spend(len(body))
            self._pace.rest(self._bytes.debt_s)
            reply = self._post(body)
            if reply.outcome is RequestOutcome.ACCEPTED:
                self._reporter.note_accepted(reply.sent_bytes)
                return None
            if reply.outcome is RequestOutcome.REFUSED:
                self._reporter.note_failure(reply.reason)
                return "refused", reply.reason
            if reply.outcome is RequestOutcome.MISCONFIGURED:
                pause_s: float = MISCONFIGURED_PAUSE_S
            else:  # with jitter, so that a fleet does not come back all at once
                pause_s = max(min(reply.retry_after_s, _LONGEST_ASKED_PAUSE_S), longest_s * random.uniform(0.5, 1))
                longest_s = min(2 * longest_s, LONGEST_PAUSE_S)
            if self._patience_s is not None and (
                reply.outcome is RequestOutcome.MISCONFIGURED
                or self._pace.now_s() + pause_s > started_s + self._patience_s
            ):
                raise HrrdError(reply.reason)
            self._reporter.note_failure(reply.reason, will_retry=True)
            self._pace.wait(pause_s)
        return "too_old", ""
