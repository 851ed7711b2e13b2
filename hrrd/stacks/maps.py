"""A process's executable mappings, which turn a callchain's addresses into frames."""

from __future__ import annotations

import bisect
import time
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from hrrd.host.files import to_text
from hrrd.host.procfs import Mapping
from hrrd.records import Frame, Function, Module, Stack

KERNEL = b"[kernel]"
VDSO = b"[vdso]"
_DELETED = b" (deleted)"
_CONTEXT_MARKERS = 2**64 - 4095
_KERNEL_HALF = 2**63
_MAX_STACKS = 20_000
_MAX_FRAMES = 100_000
_SHARE_NS = 5 * 10**9


class FileIdentity(NamedTuple):
    """What was mapped. `seen_wall_ns` tells the file from a later one that got the same inode."""

    path: bytes
    device: int
    inode: int
    seen_wall_ns: int


@dataclass(eq=False)
class MappedFile:
    """`identity` is None for code that no file backs."""

    module: Module
    identity: FileIdentity | None
    frames: dict[int, Frame] = field(default_factory=dict)


class Unnamed(NamedTuple):
    """A frame that needs a name, and where its file might be found: in `pid`, mapped from `start` to `end`."""

    file: MappedFile
    frame: Frame
    pid: int
    start: int
    end: int


class Files:
    """Lets processes that map the same file at about the same time share its frames and their names."""

    def __init__(self, *, kernel_names: bool) -> None:
        self.unnamed: list[Unnamed] = []
        problem = None if kernel_names else "kernel function names need CAP_SYSLOG and kernel.kptr_restrict below 2"
        identity = FileIdentity(KERNEL, 0, 0, 0) if kernel_names else None
        self.kernel = MappedFile(Module(to_text(KERNEL), problem=problem), identity)
        self.unknown = MappedFile(Module("[unknown]"), None)
        self._anonymous = MappedFile(Module("[anonymous]"), None)
        self._recent: dict[tuple[bytes, int, int, int], MappedFile] = {}
        self._recent_since_ns = 0

    def get(self, mapping: Mapping, generation: int = 0) -> MappedFile:
        if not mapping.inode and mapping.path != VDSO:
            return self._anonymous
        # A file that is overwritten in place keeps its inode, so sharing must not last.
        if (now_ns := time.time_ns()) - self._recent_since_ns > _SHARE_NS:
            self._recent, self._recent_since_ns = {}, now_ns
        path = mapping.path.removesuffix(_DELETED)
        key = (path, mapping.device, mapping.inode, generation)
        if key not in self._recent:
            self._recent[key] = MappedFile(Module(to_text(path)), FileIdentity(*key[:3], now_ns))
        return self._recent[key]


class _Range(NamedTuple):
    start: int
    end: int
    file_offset: int
    file: MappedFile


class AddressSpace:
    def __init__(self, files: Files, pid: int) -> None:
        self._files, self._pid = files, pid
        self._ranges: list[_Range] = []
        self._starts: list[int] = []
        self._stacks: dict[bytes, Stack] = {}

    def fork(self, pid: int) -> AddressSpace:
        child = AddressSpace(self._files, pid)
        child._ranges, child._starts = self._ranges.copy(), self._starts.copy()
        return child

    def add(self, mapping: Mapping, generation: int = 0) -> None:
        """A new mapping replaces whatever part of older ones it covers."""
        start, end = mapping.start, mapping.end
        first, last = bisect.bisect_right(self._starts, start), bisect.bisect_left(self._starts, end)
        if first and self._ranges[first - 1].end > start:
            first -= 1
        pieces = [_Range(start, end, mapping.file_offset, self._files.get(mapping, generation))]
        if first < last:
            left, right = self._ranges[first], self._ranges[last - 1]
            if left.start < start:
                pieces.insert(0, left._replace(end=start))
            if right.end > end:
                pieces.append(right._replace(start=end, file_offset=right.file_offset + end - right.start))
            self._stacks.clear()
        self._ranges[first:last] = pieces
        self._starts[first:last] = [piece.start for piece in pieces]

    def stack(self, chain: bytes) -> Stack:
        """The stack for a callchain, given as the kernel's 64-bit words."""
        stack = self._stacks.get(chain)
        if stack is None:
            if len(self._stacks) >= _MAX_STACKS:
                self._stacks.clear()
            stack = self._stacks[chain] = Stack(tuple(self._frames(array("Q", chain))))
        return stack

    def _frames(self, addresses: array[int]) -> list[Frame]:
        frames: list[Frame] = []
        back = 0  # a return address may lie just past its function, so callers are looked up one byte earlier
        in_user = False
        for address in addresses:
            if address >= _CONTEXT_MARKERS:
                back = 0
                continue
            if address >= _KERNEL_HALF and not in_user:
                frame = self._frame(self._files.kernel, address - back - _KERNEL_HALF, 0, 0)
                if not frames or self._files.kernel.identity:
                    frames.append(frame)
            elif (at := bisect.bisect_right(self._starts, address) - 1) >= 0 and address < self._ranges[at].end:
                start, end, file_offset, file = self._ranges[at]
                frames.append(self._frame(file, max(0, address - back - start + file_offset), start, end))
                in_user = True
            else:
                # Without frame pointers the kernel walks into data; no code is mapped there.
                if not back:
                    frames.append(self._frame(self._files.unknown, 0, 0, 0))
                break
            back = 1
        return frames

    def _frame(self, file: MappedFile, offset: int, start: int, end: int) -> Frame:
        if file.identity is None:
            offset = 0  # there is nothing to look up later, and an address would reveal the memory layout
        frame = file.frames.get(offset)
        if frame is None:
            if len(file.frames) >= _MAX_FRAMES:
                file.frames.clear()
            frame = file.frames[offset] = Frame(file.module, offset % _KERNEL_HALF)
            if file.identity is None:
                frame.function = Function(0, None)
            else:
                self._files.unnamed.append(Unnamed(file, frame, self._pid, start, end))
        return frame
