"""A packed file seen as a folder. It is a zip file without compression, in the layout of a base folder."""

from __future__ import annotations

import errno
import io
import os
import struct
import zipfile
from typing import IO, Any

from hrrd.archive.files.folder import failure

_MAX_DIRECTORY_BYTES = 8 << 20
_MAX_DEPTH = 6
_LOCAL_HEADER = struct.Struct("<26xHH")
_ZIP_ERRORS = (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error, OverflowError)


class _Slice(io.RawIOBase):
    """Part of a file, with a position of its own."""

    def __init__(self, fd: int, start: int, size: int) -> None:
        self._fd, self._start, self._size, self._position = fd, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._size - self._position)
        data = os.pread(self._fd, wanted, self._start + self._position) if wanted > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Directory(_Slice):
    """What zipfile may read. It builds an object for each entry, so the table of contents must be bounded."""

    def read(self, size: int = -1) -> bytes:
        if size > _MAX_DIRECTORY_BYTES:
            raise ValueError("its table of contents is too large")
        return super().read(size) or b""


class PackedFolder:
    """Lets readers open a packed file as they would a folder."""

    def __init__(self, fd: int, path: str, entries: dict[str, Any], *, is_root: bool = False) -> None:
        self.path = path
        self._fd, self._entries, self._is_root = fd, entries, is_root

    @classmethod
    def open(cls, path: str) -> PackedFolder:
        return cls.of_descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC), path)

    @classmethod
    def of_descriptor(cls, fd: int, path: str) -> PackedFolder:
        """Takes the descriptor over."""
        root: dict[str, Any] = {}
        try:
            with zipfile.ZipFile(_Directory(fd, 0, os.fstat(fd).st_size)) as packed:
                end = 0
                for info in sorted(packed.infolist(), key=lambda info: info.header_offset):
                    if info.header_offset < end:  # else a small file could name the same bytes many times
                        raise ValueError("its files overlap")
                    end = info.header_offset + _LOCAL_HEADER.size + info.compress_size
                    _insert(root, info)
        except (*_ZIP_ERRORS, OSError) as error:
            os.close(fd)
            raise OSError(errno.EINVAL, f"not a file made by hrrd archive pack ({error})", path) from None
        return cls(fd, path, root, is_root=True)

    def names(self) -> list[str]:
        return list(self._entries)

    def child(self, name: str) -> PackedFolder:
        return PackedFolder(self._fd, f"{self.path}/{name}", self._entry(name, dict))

    def stream(self, name: str) -> IO[bytes]:
        info = self._entry(name, zipfile.ZipInfo)
        file_size = os.fstat(self._fd).st_size
        header = os.pread(self._fd, _LOCAL_HEADER.size, min(info.header_offset, file_size))
        if len(header) < _LOCAL_HEADER.size:
            raise failure(errno.EIO, f"{self.path}/{name}", "the packed file is cut short")
        start = info.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
        return io.BufferedReader(_Slice(self._fd, start, max(0, min(info.compress_size, file_size - start))))

    def read(self, name: str, limit: int) -> bytes:
        size = self.size(name)
        if size > limit:
            raise failure(errno.EFBIG, f"{self.path}/{name}", f"the limit is {limit} bytes")
        with self.stream(name) as file:
            return file.read(size)

    def size(self, name: str) -> int:
        return int(self._entry(name, zipfile.ZipInfo).compress_size)

    def has(self, name: str) -> bool:
        return name in self._entries

    def is_locked(self) -> bool:
        return False

    def close(self) -> None:
        if self._is_root:
            self._is_root = False
            os.close(self._fd)

    def _entry(self, name: str, kind: type) -> Any:
        if not isinstance(entry := self._entries.get(name), kind):
            raise failure(errno.ENOENT, f"{self.path}/{name}")
        return entry


def _insert(root: dict[str, Any], info: zipfile.ZipInfo) -> None:
    *folders, name = info.filename.split("/")
    if not name:
        return
    if info.compress_type != zipfile.ZIP_STORED:
        raise ValueError("its files are compressed")
    if len(folders) > _MAX_DEPTH:
        raise ValueError("its folders are nested too deeply")
    for folder in folders:
        root = root.setdefault(folder, {})
        if not isinstance(root, dict):
            raise ValueError("a name is both a file and a folder")
    root[name] = info
