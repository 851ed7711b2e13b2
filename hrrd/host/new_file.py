"""Writes a private file that appears whole or not at all, and leaves nothing behind if its writer is killed."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import IO

_WRITE = os.O_WRONLY | os.O_CLOEXEC


@contextlib.contextmanager
def new_file(path: str, *, replace: bool) -> Iterator[IO[bytes]]:
    """A file of mode 0600 that gets the name `path` once the block has ended well.

    Until then it has no name or, on a file system that cannot do that, a hidden one. Without `replace`, a name that
    is taken raises FileExistsError.
    """
    name, hidden = os.path.basename(path), f".hrrd-{os.urandom(6).hex()}"
    with contextlib.ExitStack() as stack:
        with _naming(path):
            folder = os.open(os.path.dirname(path) or ".", os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC)
            stack.callback(os.close, folder)
            if not replace:
                _require_free(path)
            stack.callback(_remove, folder, hidden)
            nameless = _open_nameless(folder)
            fd = (
                os.open(hidden, _WRITE | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder) if nameless is None else nameless
            )
            stack.callback(os.close, fd)
        with contextlib.suppress(OSError):  # the umask may have taken too much; FAT has no modes
            os.fchmod(fd, 0o600)
        with open(os.dup(fd), "wb") as file:  # NFS reports a failed write at close, which must come before the name
            yield file
        with _naming(path):
            if nameless is not None:
                with contextlib.suppress(FileExistsError):
                    os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=folder)
                    return
                os.link(f"/proc/self/fd/{fd}", hidden, dst_dir_fd=folder)  # only a rename can replace a file
            if not replace:
                _require_free(path)
            os.rename(hidden, name, src_dir_fd=folder, dst_dir_fd=folder)


def _open_nameless(folder: int) -> int | None:
    """Without procfs such a file could never be named. A fault of the folder is met again by the other way."""
    if os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(".", _WRITE | os.O_TMPFILE, 0o600, dir_fd=folder)
    return None


def _require_free(path: str) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))


def _remove(folder: int, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(name, dir_fd=folder)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
