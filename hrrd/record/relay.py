"""Makes hrrd transparent to signals: the command gets what it would have got if it stood in hrrd's place."""

from __future__ import annotations

import logging
import os
import signal
from collections.abc import Iterable

from hrrd.host.signals import STOPPING, Signal

log = logging.getLogger(__name__)

_FOR_THE_FOREGROUND = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *STOPPING}
_AT_A_HANG_UP = {signal.SIGHUP, signal.SIGCONT}
_AT_OUR_OWN_LIMITS = {signal.SIGXCPU, signal.SIGXFSZ}


class SignalRelay:
    """Passes signals on to a child of ours, and follows it into a stop, so that a shell's job control works."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._stop_asked_by: int | None = None

    def pass_on(self, received: Iterable[Signal]) -> None:
        """Call it after every wait, until the child has been reaped. It returns only when the job is not suspended."""
        for one in received:
            if one.number in STOPPING or one.number == signal.SIGCONT:
                self._stop_asked_by = one.number if one.number in STOPPING else None
            try:
                self._deliver(one)
            except OSError as error:  # as when it has become another user
                log.warning("Signal %d cannot be passed on to process %d: %s", one.number, self._pid, error.strerror)
        # Not when the child alone was stopped: whoever did that would not know to continue us.
        if self._stop_asked_by and self._is_child_stopped() and signal.SIGCONT not in signal.sigpending():
            number, self._stop_asked_by = self._stop_asked_by, None
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])  # we stop here
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _deliver(self, one: Signal) -> None:
        if one.number == signal.SIGCHLD or (one.origin.is_kernel and one.number in _AT_OUR_OWN_LIMITS):
            return
        if one.origin.pid in (os.getpid(), self._pid):  # our own broken pipe, or the child's `kill 0`
            return
        group = os.getpgid(self._pid)
        has_left_our_group = group != os.getpgrp()  # as `timeout` does
        if one.origin.is_kernel and _went_to_our_group(one.number):
            if has_left_our_group:
                os.killpg(group, one.number)
        elif one.number == signal.SIGCONT and has_left_our_group:  # or the rest of that group would stay stopped
            os.killpg(group, one.number)
        else:
            one.send_to(self._pid)

    def _is_child_stopped(self) -> bool:
        found = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        return found is not None and found.si_code == os.CLD_STOPPED


def _went_to_our_group(number: int) -> bool:
    """For a signal from the kernel. A terminal that hangs up tells only its session's leader."""
    return number in _FOR_THE_FOREGROUND or (number in _AT_A_HANG_UP and os.getsid(0) != os.getpid())
