"""Receives the signals of `sigtrap` events.

A Python signal handler will not do: it runs on the main thread only, merges signals, and never sees their details.
"""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import struct
from typing import NamedTuple

_TRAP_PERF = 6
_INFO = struct.Struct("8xi4xQQI")  # siginfo_t: code, address, si_perf_data, si_perf_type
_INFO_BYTES = 128
_MASK = (ctypes.c_uint64 * 16)(1 << signal.SIGTRAP - 1)
_sigtimedwait = ctypes.CDLL(None, use_errno=True).sigtimedwait


class Trap(NamedTuple):
    """One signal from a `sigtrap` event. `address` is a breakpoint's own; `type` is the event's."""

    address: int
    sig_data: int
    type: int


def take_trap() -> Trap | None:
    """The calling thread's pending trap, if it has one. A SIGTRAP from any other sender is dropped.

    The thread must have SIGTRAP blocked. It holds one trap at a time; further ones are lost until that is taken.
    """
    info, no_wait = ctypes.create_string_buffer(_INFO_BYTES), (ctypes.c_long * 2)()
    while _sigtimedwait(_MASK, info, no_wait) >= 0:
        code, *details = _INFO.unpack_from(info)
        if code == _TRAP_PERF:
            return Trap(*details)
    if (failure := ctypes.get_errno()) != errno.EAGAIN:
        raise OSError(failure, os.strerror(failure), "sigtimedwait")
    return None
