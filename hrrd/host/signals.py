"""Signals as a descriptor, which also tells who sent each."""

from __future__ import annotations

import ctypes
import os
import signal
import struct
from collections.abc import Iterable
from typing import NamedTuple

_INFO = struct.Struct("I4xi116x")  # struct signalfd_siginfo: number, code
_SI_KERNEL = 0x80


class Signal(NamedTuple):
    """One signal, as read from a signalfd."""

    number: int
    from_terminal: bool


class Signals:
    """Receives signals through a descriptor.

    Make it before any thread is started, so that all inherit the mask and none is interrupted.
    """

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        numbers = list(numbers)
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        mask = (ctypes.c_uint64 * 16)(sum(1 << number - 1 for number in numbers))
        self._fd: int = ctypes.CDLL(None, use_errno=True).signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "signalfd")

    def fileno(self) -> int:
        return self._fd

    def take(self) -> list[Signal]:
        try:
            data = os.read(self._fd, 16 * _INFO.size)
        except BlockingIOError:
            return []
        return [Signal(number, code == _SI_KERNEL) for number, code in _INFO.iter_unpack(data)]
