"""Makes the standard streams safe to use when whoever started hrrd has closed them, or they cannot be written."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
from typing import Any


class _ClosedOutput(io.RawIOBase):
    """Stands in for a closed standard output. A command fails only if it has something to print."""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        raise OSError(errno.EBADF, "cannot write to standard output, as it is closed")


class _DiscardedOutput(io.StringIO):
    """Stands in for a closed standard error, as print() would otherwise send messages to standard output."""

    def write(self, text: str) -> int:
        return len(text)


def replace_closed_streams() -> None:
    """Their descriptors are taken too, so that no file of ours gets one. A program that we run finds them closed."""
    for fd in range(3):
        try:
            os.fstat(fd)
        except OSError:
            os.open("/", os.O_PATH | os.O_CLOEXEC)
    sys.stdin = sys.stdin or io.StringIO()
    sys.stdout = sys.stdout or io.TextIOWrapper(_ClosedOutput(), "utf-8", write_through=True)
    sys.stderr = sys.stderr or _DiscardedOutput()


def flush_or_discard() -> None:
    """After a failure. Python would flush again as it exits, complain, and change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
