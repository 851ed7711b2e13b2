"""Asks the kernel how far the wall clock may be from true time."""

from __future__ import annotations

import ctypes

_NTP_PHASE_LIMIT_US = 16_000_000  # include/linux/timex.h: the error of a clock that nothing keeps in time


class _Timex(ctypes.Structure):
    """The start of `struct timex`, with room for the rest. With `modes` at 0, adjtimex changes nothing."""

    _fields_ = (
        ("modes", ctypes.c_uint),
        ("offset", ctypes.c_long),
        ("freq", ctypes.c_long),
        ("maxerror", ctypes.c_long),
        ("rest", ctypes.c_char * 256),
    )


def max_clock_error_ns() -> int | None:
    """The bound that chrony, ntpd or timesyncd has given the kernel. None if there is none, or a sandbox hides it."""
    timex = _Timex()
    if ctypes.CDLL(None).adjtimex(ctypes.byref(timex)) < 0 or timex.maxerror >= _NTP_PHASE_LIMIT_US:
        return None
    return int(timex.maxerror) * 1000
