"""System calls that `os` lacks, at least in a Python built against an old C library, such as conda's."""

from __future__ import annotations

import ctypes
import errno
import os

_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_FSOPEN, _FSCONFIG, _FSMOUNT, _PIDFD_OPEN = 430, 431, 432, 434
_CLOEXEC = 1  # for memfd_create, fsopen and fsmount alike
_FSCONFIG_CMD_CREATE, _MOUNT_ATTR_RDONLY = 6, 1

_syscall = ctypes.CDLL(None, use_errno=True).syscall


def _call(number: int | None, *arguments: bytes | int) -> int:
    if number is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    fd: int = _syscall(*(each if isinstance(each, bytes) else ctypes.c_long(each) for each in (number, *arguments)))
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd


def memfd_create(name: str) -> int:
    return _call(_MEMFD_CREATE.get(os.uname().machine), name.encode(), _CLOEXEC)


def pidfd_open(pid: int) -> int:
    return _call(_PIDFD_OPEN, pid, 0)


def mount_detached(filesystem: str) -> int:
    """A descriptor of a read-only mount that is in no folder, and ends when that is closed. It takes CAP_SYS_ADMIN."""
    context = _call(_FSOPEN, filesystem.encode(), _CLOEXEC)
    try:
        _call(_FSCONFIG, context, _FSCONFIG_CMD_CREATE, 0, 0, 0)
        return _call(_FSMOUNT, context, _CLOEXEC, _MOUNT_ATTR_RDONLY)
    finally:
        os.close(context)
