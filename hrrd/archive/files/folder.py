"""A folder held by descriptor. Every file operation in an archive goes through here.

A path is resolved once. After that each name is opened relative to a descriptor, without
following links and without blocking, and is checked on the open descriptor before anything is
changed. So there is no moment between a check and a use at which a name could be swapped.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import stat
from collections.abc import Iterator
from typing import IO, Protocol

_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC | os.O_NOCTTY
_MAX_REMOVE_DEPTH = 8
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class Tree(Protocol):
    """What a reader needs of a folder, which a packed file offers too. Failures are OSErrors."""

    path: str

    def names(self) -> list[str]: ...
    def child(self, name: str) -> Tree: ...
    def read(self, name: str, limit: int) -> bytes: ...
    def stream(self, name: str) -> IO[bytes]: ...
    def size(self, name: str) -> int: ...
    def has(self, name: str) -> bool: ...
    def is_locked(self) -> bool: ...
    def close(self) -> None: ...


def failure(code: int, path: str, why: str = "") -> OSError:
    return OSError(code, os.strerror(code) + (f" ({why})" if why else ""), path)


def describe(error: OSError, path: str = "") -> str:
    return f"{error.filename or path}: {error.strerror}"


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@contextlib.contextmanager
def acting_as(uid: int, gid: int) -> Iterator[None]:
    """Let root's calling thread, and no other, use files as another user. For anyone else it changes nothing."""
    if os.geteuid() != 0 or uid == 0:
        yield
        return
    libc = _libc()
    old_gid, old_uid = libc.setfsgid(gid), libc.setfsuid(uid)
    try:
        if libc.setfsuid(-1) & 0xFFFFFFFF != uid:  # the call has no other way to report a refusal
            raise failure(errno.EPERM, f"uid {uid}", "acting as another user needs CAP_SETUID")
        yield
    finally:
        libc.setfsuid(old_uid)
        libc.setfsgid(old_gid)


class Folder:
    """Reads and writes below one folder, without following a link out of it.

    `owner` is the user whom everything written or claimed below must belong to.
    """

    def __init__(self, fd: int, path: str, owner: int) -> None:
        self.fd = fd
        self.path = path
        self.owner = owner

    @classmethod
    def open(cls, path: str, *, create: bool = False) -> Folder:
        """Open a path that the user named, links and all. It need not be readable."""
        made = False
        if create and not os.path.isdir(path):
            path = os.path.normpath(path)
            with contextlib.suppress(FileExistsError):  # then the open below gives the true errno
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
                made = True
        fd = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC | (os.O_NOFOLLOW if made else 0))
        if made:
            os.chmod(f"/proc/self/fd/{fd}", 0o700)
        return cls(fd, path, os.geteuid())

    @classmethod
    def open_without_links(cls, path: str, *, create: bool) -> Folder:
        """Open a path a name at a time. With `create`, those that are missing are made, for the owner alone."""
        folder = cls.open("/" if os.path.isabs(path) else ".")
        for name in filter(None, path.split("/")):
            with folder as parent:
                is_new = create and parent.stat(name) is None and parent.make(name)
                fd = parent._open(name, os.O_PATH | os.O_DIRECTORY)
                folder = cls(fd, parent.path_of(name), parent.owner)
            if is_new:
                with contextlib.suppress(OSError):
                    os.chmod(f"/proc/self/fd/{fd}", 0o700)
        return folder

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def path_of(self, name: str) -> str:
        return self.path if name == "." else f"{self.path.rstrip('/')}/{name}"

    # Reading

    def names(self) -> list[str]:
        with self.child(".") as readable, self._naming("."):
            return os.listdir(readable.fd)

    def child(self, name: str) -> Folder:
        return Folder(self._open(name, os.O_RDONLY | os.O_DIRECTORY), self.path_of(name), self.owner)

    def stat(self, name: str) -> os.stat_result | None:
        """What is at a name, be it a link."""
        try:
            return os.stat(name, dir_fd=self.fd, follow_symlinks=False)
        except FileNotFoundError:
            return None
        except OSError as error:
            error.filename = self.path_of(name)
            raise

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.fd, effective_ids=True, follow_symlinks=False)

    def size(self, name: str) -> int:
        found = self.stat(name)
        if found is None:
            raise failure(errno.ENOENT, self.path_of(name))
        self._check_file(name, found, own=False)
        return found.st_size

    def stream(self, name: str, *, own: bool = False) -> IO[bytes]:
        return open(self._open_file(name, os.O_RDONLY, own), "rb")

    def read(self, name: str, limit: int, *, own: bool = False) -> bytes:
        """A whole file of at most `limit` bytes; with `own`, only if it is the owner's."""
        fd = self._open(name, os.O_RDONLY)
        try:
            found = os.fstat(fd)
            self._check_file(name, found, own)
            if found.st_size > limit:
                raise failure(errno.EFBIG, self.path_of(name), f"the limit is {limit} bytes")
            data = os.read(fd, found.st_size)
            while len(data) < found.st_size and (more := os.read(fd, found.st_size - len(data))):
                data += more
            return data
        except OSError as error:
            error.filename = self.path_of(name)
            raise
        finally:
            os.close(fd)

    # Locking. The lock is on the folder itself, so it ends with the process that holds it.

    def try_lock(self) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def is_locked(self) -> bool:
        with self.child(".") as probe:
            try:
                fcntl.flock(probe.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    # Writing

    def make(self, name: str) -> bool:
        """Make a folder, and say whether it is new."""
        try:
            with self._naming(name):
                os.mkdir(name, 0o700, dir_fd=self.fd)
        except FileExistsError:
            return False
        return True

    def claim(self, name: str) -> Folder:
        """Open a folder of the owner's, made if need be, with its mode set to 0700."""
        self.make(name)
        # O_PATH first, because under some umasks a new folder cannot be opened for reading.
        with Folder(self._open(name, os.O_PATH | os.O_DIRECTORY), self.path_of(name), self.owner) as folder:
            found = os.fstat(folder.fd)
            if found.st_uid != self.owner:
                raise failure(errno.EPERM, folder.path, f"it belongs to uid {found.st_uid}")
            if stat.S_IMODE(found.st_mode) != 0o700:
                with self._naming(name):
                    os.chmod(f"/proc/self/fd/{folder.fd}", 0o700)
            return folder.child(".")

    def create(self, name: str) -> int:
        """A descriptor that appends to a new file."""
        return self._open_file(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, own=True)

    def reopen(self, name: str) -> int:
        """A descriptor that appends to an existing file of the owner's."""
        return self._open_file(name, os.O_WRONLY | os.O_APPEND, own=True)

    def overwrite_start(self, name: str, data: bytes) -> None:
        """Change the first bytes of a file of the owner's."""
        fd = self._open_file(name, os.O_WRONLY, own=True)
        try:
            with self._naming(name):
                write_all(fd, data)
        finally:
            os.close(fd)

    def check_replaceable(self, name: str) -> None:
        """Refuse a name at which there is anything but a plain file of the owner's."""
        if found := self.stat(name):
            self._check_file(name, found, own=True)

    def replace(self, name: str, data: bytes, *, sync: bool = False) -> None:
        """Give a name new content in one step. What was there is unlinked, never written to."""
        temporary = f"{name}.{os.urandom(3).hex()}.tmp"
        fd = self.create(temporary)
        try:
            with self._naming(name):
                write_all(fd, data)
                if sync:
                    os.fsync(fd)
            self.rename(temporary, self, name)
        except OSError:
            self.unlink(temporary)
            raise
        finally:
            os.close(fd)

    def rename(self, name: str, target: Folder, new_name: str) -> None:
        with target._naming(new_name):
            os.rename(name, new_name, src_dir_fd=self.fd, dst_dir_fd=target.fd)

    def unlink(self, name: str) -> None:
        with self._naming(name), contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.fd)

    def remove_if_empty(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(name, dir_fd=self.fd)

    def empty(self, depth: int = _MAX_REMOVE_DEPTH) -> None:
        """Remove all that is in this folder. A link is removed itself; its target is left alone."""
        for name in self.names():
            try:
                self.unlink(name)
            except IsADirectoryError:
                if depth:
                    with self.child(name) as child:
                        child.empty(depth - 1)
                self.remove_if_empty(name)

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = self.path_of(name)
            raise

    def _open(self, name: str, flags: int) -> int:
        try:
            return os.open(name, flags | _SAFELY, 0o600, dir_fd=self.fd)
        except OSError as error:
            error.filename = self.path_of(name)
            raise

    def _open_file(self, name: str, flags: int, own: bool) -> int:
        fd = self._open(name, flags)
        try:
            self._check_file(name, os.fstat(fd), own)
            if flags & os.O_WRONLY:
                with self._naming(name):
                    os.fchmod(fd, 0o600)
        except OSError:
            os.close(fd)
            raise
        return fd

    def _check_file(self, name: str, found: os.stat_result, own: bool) -> None:
        if not stat.S_ISREG(found.st_mode):
            raise failure(errno.EPERM, self.path_of(name), "it is not a regular file")
        if found.st_nlink > 1:
            raise failure(errno.EPERM, self.path_of(name), "it has a hard link")
        if own and found.st_uid != self.owner:
            raise failure(errno.EPERM, self.path_of(name), f"it belongs to uid {found.st_uid}")
