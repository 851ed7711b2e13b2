"""Signals as a descriptor, which also tells who sent each."""

from __future__ import annotations

import ctypes
import os
import signal
import struct
from collections.abc import Iterable
from typing import NamedTuple

CATCHABLE = frozenset(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
STOPPING = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
FATAL = CATCHABLE - STOPPING - {signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH}
"""Those that end a process that does nothing about them."""

_INFO = struct.Struct("I4xiI32xQ72x")  # struct signalfd_siginfo: number, code, pid, value
_SI_KERNEL, _SI_QUEUE = 0x80, -1
_libc = ctypes.CDLL(None, use_errno=True)


class SignalOrigin(NamedTuple):
    """Who sent a signal, and how. `pid` is 0 for the kernel, and for a process outside our pid namespace."""

    code: int
    pid: int
    value: int

    @property
    def is_kernel(self) -> bool:
        """A terminal's signals count as the kernel's."""
        return self.code == _SI_KERNEL


class Signal(NamedTuple):
    """One signal, as read from a signalfd."""

    number: int
    origin: SignalOrigin

    def send_to(self, pid: int) -> None:
        """Send another like it, with the value that sigqueue(3) gave it. Raises OSError."""
        if self.origin.code != _SI_QUEUE:
            os.kill(pid, self.number)
        elif _libc.sigqueue(pid, self.number, ctypes.c_void_p(self.origin.value)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Signals:
    """Receives signals through a descriptor.

    Make it before any thread is started, so that all inherit the mask and none is interrupted.
    """

    def __init__(self, numbers: Iterable[int]) -> None:
        numbers = list(numbers)
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        mask = (ctypes.c_uint64 * 16)(sum(1 << number - 1 for number in numbers))
        self._fd: int = _libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "signalfd")

    def fileno(self) -> int:
        return self._fd

    def take(self) -> list[Signal]:
        try:
            data = os.read(self._fd, 16 * _INFO.size)
        except BlockingIOError:
            return []
        return [Signal(number, SignalOrigin(*origin)) for number, *origin in _INFO.iter_unpack(data)]
