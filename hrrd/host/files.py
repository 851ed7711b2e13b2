"""Reading the kernel's small files."""

from __future__ import annotations

import os
from pathlib import Path

PROC_ROOT = Path("/proc")
SYS_ROOT = Path("/sys")


def read_bytes(path: str | Path) -> bytes:
    """A whole file, at a third of the cost of `Path.read_bytes`."""
    fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    try:
        chunks = []
        while chunk := os.read(fd, 65536):
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        os.close(fd)


def to_text(raw: bytes) -> str:
    r"""Names from the kernel are bytes; those that are not UTF-8 become `\xNN`, so that all text is valid."""
    return raw.decode("utf-8", "backslashreplace")


def read_text(path: str | Path) -> str | None:
    """A file's stripped text, or None if it cannot be read."""
    try:
        return to_text(read_bytes(path)).strip()
    except OSError:
        return None


def read_int(path: str | Path) -> int | None:
    """The decimal number in a file, or None if there is none."""
    try:
        return int(read_bytes(path))
    except (OSError, ValueError):
        return None
