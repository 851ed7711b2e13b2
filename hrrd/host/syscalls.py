"""System calls that `os` lacks in a Python built against an old C library, such as conda's."""

from __future__ import annotations

import ctypes
import errno
import os

_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1

_syscall = ctypes.CDLL(None, use_errno=True).syscall


def _call(number: int | None, first: bytes | ctypes.c_long, flags: int) -> int:
    if number is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    fd: int = _syscall(ctypes.c_long(number), first, ctypes.c_long(flags))
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd


def memfd_create(name: str) -> int:
    return _call(_MEMFD_CREATE.get(os.uname().machine), name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return _call(_PIDFD_OPEN, ctypes.c_long(pid), 0)
