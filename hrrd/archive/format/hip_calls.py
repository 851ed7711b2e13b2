"""Reads the HIP calls out of an `events.bin` that HRR wrote. It may be huge, and still growing."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from hrrd.archive.format.framing import EOF_LENGTH, EOF_TYPE, EVENT_HEADER, FILE_HEADER, HRR_MAGIC
from hrrd.archive.format.hip_apis import APIS, KERNEL_LAUNCHES, SIZE_FACTORS

_MAX_RECORD_BYTES = 64 << 20
_FIRST_FRAMED_VERSION = 4
_FIRST_NAMED_VERSION = 5  # the API ids were renumbered then, and have only been added to since
_LAUNCH_START = struct.Struct("<QH")  # stream, length of the kernel's name


class HipCall(NamedTuple):
    """One call into the HIP runtime, as HRR recorded it.

    `time_ns` is when the call returned. `kind` is launch, copy, synchronisation or other. `kernel` and
    `size` are None where the record does not tell them.
    """

    time_ns: int
    tid: int
    api: str
    kind: str
    kernel: str | None = None
    size: int | None = None


class RawCall(NamedTuple):
    """A record cut down to the part that describes the call, without a launch's arguments."""

    api_id: int
    time_ns: int
    tid: int
    body: bytes


class HrrFile:
    """Reads the calls of one of HRR's own `events.bin` files."""

    def __init__(self, file: IO[bytes]) -> None:
        """`version` is None if this is not a file that we can read; an empty one is merely not written yet."""
        self._file = file
        self.header = file.read(FILE_HEADER.size)
        self.version: int | None = None
        self.closed = False
        if len(self.header) == FILE_HEADER.size:
            magic, version, _ = FILE_HEADER.unpack(self.header)
            self.version = version if magic == HRR_MAGIC and version >= _FIRST_FRAMED_VERSION else None
        self._has_names = (self.version or 0) >= _FIRST_NAMED_VERSION

    def raw_calls(self, since_ns: int, until_ns: int) -> Iterator[RawCall]:
        """Stops at the end record or at a torn one. Times may step back between threads, so all are looked at."""
        if self.version is None:
            return
        left = self._file.seek(0, io.SEEK_END) - FILE_HEADER.size
        self._file.seek(FILE_HEADER.size)
        while len(header := self._file.read(EVENT_HEADER.size)) == EVENT_HEADER.size:
            api_id, _, time_ns, tid, length = EVENT_HEADER.unpack(header)
            if not EVENT_HEADER.size <= length <= min(left, _MAX_RECORD_BYTES):
                return
            if (api_id, length) == (EOF_TYPE, EOF_LENGTH):
                self.closed = True
                return
            left -= length
            unread = length - EVENT_HEADER.size
            if since_ns <= time_ns < until_ns:
                body = self._read_body(api_id, unread)
                unread -= len(body)
                yield RawCall(api_id, time_ns, tid, body)
            self._file.seek(unread, io.SEEK_CUR)

    def calls(self, since_ns: int, until_ns: int) -> Iterator[HipCall]:
        for api_id, time_ns, tid, body in self.raw_calls(since_ns, until_ns):
            if self._has_names and api_id in APIS:
                kernel = _kernel_name(body) if api_id in KERNEL_LAUNCHES else None
                yield HipCall(time_ns, tid, *APIS[api_id], kernel, _size(api_id, body))
            else:
                yield HipCall(time_ns, tid, f"HIP API {api_id}", "other")

    def _read_body(self, api_id: int, length: int) -> bytes:
        if not self._has_names:
            return b""
        if api_id not in KERNEL_LAUNCHES or length < _LAUNCH_START.size:
            return self._file.read(min(length, SIZE_FACTORS[api_id][-1] + 8 if api_id in SIZE_FACTORS else 0))
        start = self._file.read(_LAUNCH_START.size)
        return start + self._file.read(min(length - len(start), _LAUNCH_START.unpack(start)[1]))


def _size(api_id: int, body: bytes) -> int | None:
    if not (places := SIZE_FACTORS.get(api_id)) or len(body) < places[-1] + 8:
        return None
    return math.prod(int.from_bytes(body[at : at + 8], "little") for at in places)


def _kernel_name(body: bytes) -> str | None:
    return body[_LAUNCH_START.size :].decode("utf-8", "backslashreplace") or None
