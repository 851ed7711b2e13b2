"""Opens the very file that a process mapped. A path alone may lead to a newer file, or to another root's."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import stat

from hrrd.host.files import read_bytes
from hrrd.host.procfs import parse_mappings
from hrrd.stacks.maps import FileIdentity


class NotFoundError(Exception):
    """The message says why, for the report."""


def open_regular(path: bytes) -> int:
    """Never opens a device or a FIFO, which could have effects or block."""
    handle = os.open(path, os.O_PATH | os.O_CLOEXEC)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "not a regular file")
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
    finally:
        os.close(handle)


def open_mapped(identity: FileIdentity, pids: list[int], start: int, end: int) -> int:
    candidates = [b"/proc/%d/root%s" % (pid, identity.path) for pid in pids]
    candidates += [identity.path, b"/proc/%d/exe" % pids[0], b"/proc/%d/map_files/%x-%x" % (pids[0], start, end)]
    denied = False
    for position, path in enumerate(candidates):
        try:
            fd = open_regular(path)
        except OSError as error:
            denied |= error.errno == errno.EACCES and position <= len(pids)
            continue
        if _is_same_file(fd, identity):
            return fd
        os.close(fd)
    if denied:
        raise NotFoundError("it may not be read; another user's files need CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH")
    raise NotFoundError("it was deleted or replaced, or its process ended in another mount namespace")


def _is_same_file(fd: int, identity: FileIdentity) -> bool:
    found = os.fstat(fd)
    # Rewritten since it was mapped. A modification time in the future alone is only a wrong clock.
    if min(found.st_mtime_ns, found.st_ctime_ns) > identity.seen_wall_ns:
        return False
    if (found.st_dev, found.st_ino) == (identity.device, identity.inode):
        return True
    # On overlayfs and btrfs, stat and a mapping give different numbers for one file. So map it, and compare
    # like with like.
    try:
        with mmap.mmap(fd, 1, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE) as mapped:
            address = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
            own = [m for m in parse_mappings(read_bytes("/proc/self/maps"), b"w") if m.start == address]
    except (OSError, ValueError):
        return False
    return any((mapping.device, mapping.inode) == (identity.device, identity.inode) for mapping in own)
