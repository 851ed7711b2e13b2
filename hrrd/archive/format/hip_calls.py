"""Reads the HIP calls out of an `events.bin` that HRR wrote. It may be huge, and still growing."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from hrrd.archive.format.framing import EOF_LENGTH, EOF_TYPE, EVENT_HEADER, FILE_HEADER, HRR_MAGIC

_MAX_RECORD_BYTES = 64 << 20
_FIRST_FRAMED_VERSION = 4
_FIRST_NAMED_VERSION = 5  # the API ids were renumbered then, and have only been added to since
_COPY_BODY = 28  # return code, destination, source, bytes
_LAUNCH_START = struct.Struct("<QH")  # stream, length of the kernel's name

_LAUNCHES = {
    308: "hipModuleLaunchKernel",
    388: "hipExtModuleLaunchKernel",
    214: "hipLaunchKernel",
    210: "hipLaunchByPtr",
}
_COPIES = {
    259: "hipMemcpy",
    268: "hipMemcpyAsync",
    287: "hipMemcpyWithStream",
    278: "hipMemcpyHtoD",
    272: "hipMemcpyDtoH",
    270: "hipMemcpyDtoD",
    279: "hipMemcpyHtoDAsync",
    273: "hipMemcpyDtoHAsync",
    271: "hipMemcpyDtoDAsync",
}
_SYNCHRONISATIONS = {66: "hipDeviceSynchronize", 346: "hipStreamSynchronize", 82: "hipEventSynchronize"}
_OTHERS = {
    81: "hipEventRecord",
    90: "hipFree",
    92: "hipFreeAsync",
    166: "hipGraphLaunch",
    194: "hipHostFree",
    197: "hipHostMalloc",
    215: "hipMalloc",
    219: "hipMallocAsync",
    222: "hipMallocManaged",
    288: "hipMemset",
    293: "hipMemsetAsync",
    310: "hipModuleLoadData",
    327: "hipSetDevice",
    334: "hipStreamCreate",
    337: "hipStreamDestroy",
    348: "hipStreamWaitEvent",
}


class HipCall(NamedTuple):
    """One call into the HIP runtime, as HRR recorded it.

    `time_ns` is when the call returned. `kind` is launch, copy, synchronisation or other.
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
        named = (self.version or 0) >= _FIRST_NAMED_VERSION
        for api_id, time_ns, tid, body in self.raw_calls(since_ns, until_ns):
            if named and api_id in _LAUNCHES:
                yield HipCall(time_ns, tid, _LAUNCHES[api_id], "launch", kernel=_kernel_name(body))
            elif named and api_id in _COPIES:
                size = int.from_bytes(body[20:28], "little") if len(body) == _COPY_BODY else None
                yield HipCall(time_ns, tid, _COPIES[api_id], "copy", size=size)
            elif named and api_id in _SYNCHRONISATIONS:
                yield HipCall(time_ns, tid, _SYNCHRONISATIONS[api_id], "synchronisation")
            else:
                yield HipCall(time_ns, tid, (named and _OTHERS.get(api_id)) or f"HIP API {api_id}", "other")

    def _read_body(self, api_id: int, length: int) -> bytes:
        if api_id not in _LAUNCHES or length < _LAUNCH_START.size:
            return self._file.read(min(length, _COPY_BODY if api_id in _COPIES else 0))
        start = self._file.read(_LAUNCH_START.size)
        return start + self._file.read(min(length - len(start), _LAUNCH_START.unpack(start)[1]))


def _kernel_name(body: bytes) -> str | None:
    return body[_LAUNCH_START.size :].decode("utf-8", "backslashreplace") or None
