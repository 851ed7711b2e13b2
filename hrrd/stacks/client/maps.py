"""A process's executable mappings, which turn a callchain's addresses into frames."""

from __future__ import annotations

import bisect
import itertools
import time
import weakref
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from hrrd.host.files import to_text
from hrrd.host.procfs import DELETED, Mapping
from hrrd.records import GENERATED_MODULE, Frame, Function, Module, Stack, StackEnd
from hrrd.stacks.protocol import KERNEL, MARKERS, USER, VDSO, FileIdentity, MappedFileRef, PerfMapOwner, Region
from hrrd.stacks.python.interpreter import GAP, Insertion

MAX_RANGES = 16_384
"""The executable mappings that are kept of one process. A PyTorch job has a few hundred."""

_SLACK_RANGES = 512
_RANGE_BYTES, _FRAME_BYTES = 200, 200
_ANONYMOUS = (b"/dev/zero", b"/anon_hugepage")
_HUGE_PAGE_BYTES = 2 << 20
_KERNEL_HALF = 2**63
_MAX_FRAMES = 100_000
_MAX_PERF_MAP_OWNERS = 4
_CACHE_BYTES = 12 << 20
_ENTRY_BYTES = 200
_SHARE_NS = 5 * 10**9
_ENDS = {MARKERS + end: end for end in StackEnd}
_serials = itertools.count()


@dataclass(eq=False)
class MappedFile:
    """A file that processes have mapped, with the frames that have been found in it.

    `identity` is None for code that no file backs. `perf_map_owners` may have named such code in a perf map.
    """

    module: Module
    identity: FileIdentity | None
    perf_map_owners: tuple[PerfMapOwner, ...] = ()
    frames: dict[int, Frame] = field(default_factory=dict)


class UnnamedFrame(NamedTuple):
    """A frame that needs a name, its place in the file or in memory, and a process's mapping of the file."""

    file: MappedFile
    frame: Frame
    place: int
    pid: int
    start: int
    end: int


def _is_anonymous(mapping: Mapping) -> bool:
    """A JIT that writes its code through a second mapping shares a memfd or a deleted file. A loader shares nothing."""
    if mapping.path.endswith(DELETED) and mapping.is_shared:
        return True
    return mapping.path.removesuffix(DELETED) in _ANONYMOUS or not (mapping.inode or mapping.path == VDSO)


def _may_be_moved_text(mapping: Mapping) -> bool:
    """Some programs copy their code to anonymous huge pages at the same address, to spare the TLB."""
    return _is_anonymous(mapping) and not (mapping.start % _HUGE_PAGE_BYTES or mapping.end % _HUGE_PAGE_BYTES)


class MappedFiles:
    """Lets processes that map the same file at about the same time share its frames and their names."""

    def __init__(self, *, kernel_names: bool) -> None:
        self._unnamed: list[UnnamedFrame] = []
        problem = None if kernel_names else "kernel function names need CAP_SYSLOG and kernel.kptr_restrict below 2"
        identity = FileIdentity(KERNEL, 0, 0, 0) if kernel_names else None
        self.kernel = MappedFile(Module(to_text(KERNEL), problem=problem), identity)
        self.named_kernel_frames: dict[str, Frame] = {}
        self.unknown = MappedFile(Module("[unknown]"), None)
        self._recent: dict[tuple[bytes, int, int, int], MappedFile] = {}
        self._recent_since_ns = 0
        self._caching: weakref.WeakKeyDictionary[MappingTable, int] = weakref.WeakKeyDictionary()
        self._cached_bytes = 0

    def get(self, mapping: Mapping, generation: int = 0) -> MappedFile | None:
        """None for anonymous memory."""
        if _is_anonymous(mapping):
            return None
        path = mapping.path.removesuffix(DELETED)
        # A file that is overwritten in place keeps its inode, so sharing must not last.
        if (now_ns := time.time_ns()) - self._recent_since_ns > _SHARE_NS:
            self._recent, self._recent_since_ns = {}, now_ns
        key = (path, mapping.device, mapping.inode, generation)
        if key not in self._recent:
            self._recent[key] = MappedFile(Module(to_text(path)), FileIdentity(*key[:3], now_ns))
        return self._recent[key]

    def add_unnamed(self, frame: UnnamedFrame) -> None:
        self._unnamed.append(frame)

    def take_unnamed(self) -> list[UnnamedFrame]:
        """The frames that have been met since the last call, and need names."""
        unnamed, self._unnamed = self._unnamed, []
        return unnamed

    def make_room(self, mappings: MappingTable, size_bytes: int) -> None:
        """The stacks that all processes have cached share one budget. Those who have most lose theirs."""
        self._caching[mappings] = self._caching.get(mappings, 0) + size_bytes
        self._cached_bytes += size_bytes
        if self._cached_bytes > _CACHE_BYTES:
            smallest_first = sorted(self._caching.items(), key=lambda item: item[1])
            self._cached_bytes = sum(size for _, size in smallest_first)
            while self._cached_bytes > _CACHE_BYTES // 2:
                table, size = smallest_first.pop()
                table.forget_stacks()
                self._cached_bytes -= size
                del self._caching[table]


class _Range(NamedTuple):
    """One executable mapping."""

    start: int
    end: int
    file_offset: int
    file: MappedFile | None


class MappingTable:
    """Mappings that only grow: what it says of an address, it says for good. So a sample can be unwound later."""

    def __init__(self, files: MappedFiles, generated: MappedFile, ranges: list[_Range]) -> None:
        self.serial, self.version = next(_serials), 0
        self.stacks: dict[bytes, Stack] = {}
        self.generated, self.ranges = generated, ranges
        self.starts = [piece.start for piece in ranges]
        self._files, self.pid = files, generated.perf_map_owners[0].pid
        self._callers: dict[int, Frame] = {}
        self._tails: dict[bytes, Stack] = {}
        self._with_python: dict[tuple[Stack, tuple[Insertion, ...], tuple[Frame, ...]], Stack] = {}

    def regions(self) -> list[Region]:
        return [
            Region(
                start,
                end,
                offset,
                MappedFileRef(file.identity, (self.pid,), start, end) if file and file.identity else None,
            )
            for start, end, offset, file in self.ranges.copy()
        ]

    def forget_stacks(self) -> None:
        for cache in (self.stacks, self._callers, self._tails, self._with_python):
            cache.clear()

    def stack(self, chain: bytes) -> Stack:
        """The stack for a callchain, given as the kernel's 64-bit words. A last marker may say how it ended."""
        stack = self.stacks.get(chain)
        if stack is None:
            self._files.make_room(self, _ENTRY_BYTES + 2 * len(chain))
            stack = self.stacks[chain] = self._new_stack(chain)
        return stack

    def with_python(self, native: Stack, insertions: tuple[Insertion, ...], outer: tuple[Frame, ...] = (GAP,)) -> Stack:
        """One of this table's stacks, with Python frames among its own. `outer` follow it unless it is whole."""
        stack = self._with_python.get((native, insertions, outer))
        if stack is None:
            frames, first = list(native.frames), self.kernel_depth(native)
            if native.end not in (StackEnd.COMPLETE, StackEnd.GUESSED):
                frames += outer
            for depth, python, replaces_trampoline in reversed(insertions):
                frames[first + depth + 1 : first + depth + 1 + replaces_trampoline] = python
            self._files.make_room(self, 2 * _ENTRY_BYTES + 8 * (len(frames) + len(insertions)))
            stack = self._with_python[native, insertions, outer] = Stack(tuple(frames), native.end)
        return stack

    def kernel_depth(self, stack: Stack) -> int:
        return next((at for at, frame in enumerate(stack.frames) if frame.module is not self._files.kernel.module), 0)

    def named_kernel_frames(self, names: list[str]) -> list[Frame]:
        """For functions of which procfs tells only the names."""
        known, module = self._files.named_kernel_frames, self._files.kernel.module
        return [known.get(name) or known.setdefault(name, Frame(module, 0, Function(0, name))) for name in names]

    def _new_stack(self, chain: bytes) -> Stack:
        kernel_part, marker, user_part = chain.partition(USER)
        if not marker and chain[7:8] < b"\x80":  # a bare address
            kernel_part, user_part = b"", chain
        frames = self._kernel_frames(kernel_part) if kernel_part else ()
        address = int.from_bytes(user_part[:8], "little")
        if address >= MARKERS or not (address or user_part[8:]):
            return Stack(frames, _ENDS.get(address, StackEnd.NOT_UNWOUND))
        # Many samples differ only in where their innermost function was.
        tail = self._tails.get(user_part[8:]) or self._new_tail(user_part[8:])
        if leaf := self._user_frame(address):
            return Stack((*frames, leaf, *tail.frames), tail.end)
        callers = tail.frames if tail.end in (StackEnd.GUESSED, StackEnd.CUT_SHORT) else ()
        return Stack((*frames, self._frame(self._files.unknown, 0), *callers), tail.end)

    def _new_tail(self, words: bytes) -> Stack:
        addresses = array("Q", words)
        end = _ENDS[addresses.pop()] if addresses and addresses[-1] in _ENDS else StackEnd.NOT_UNWOUND
        frames = []
        known = self._callers
        for address in addresses:
            if address not in known:
                # A return address may lie just past its function, so callers are looked up one byte earlier.
                frame = self._user_frame(address - 1)
                if frame is None:
                    break  # without frame pointers the kernel walks into data; no code is mapped there
                known[address] = frame
            frames.append(known[address])
        self._files.make_room(self, _ENTRY_BYTES + 2 * len(words))
        tail = self._tails[words] = Stack(tuple(frames), end)
        return tail

    def _kernel_frames(self, words: bytes) -> tuple[Frame, ...]:
        kernel = self._files.kernel
        offsets = [address - _KERNEL_HALF for address in array("Q", words) if _KERNEL_HALF <= address < MARKERS]
        offsets = [*offsets[:1], *(max(0, offset - 1) for offset in offsets[1:] if kernel.identity)]
        return tuple([kernel.frames.get(offset) or self._frame(kernel, offset) for offset in offsets])

    def _user_frame(self, address: int) -> Frame | None:
        at = bisect.bisect_right(self.starts, address) - 1
        if at < 0 or address >= self.ranges[at].end:
            return None
        start, end, file_offset, file = self.ranges[at]
        if file is None:
            return self._frame(self.generated, address)
        return self._frame(file, address - start + file_offset, start, end)

    def _frame(self, file: MappedFile, place: int, start: int = 0, end: int = 0) -> Frame:
        has_names = file.identity or file.perf_map_owners
        frame = file.frames.get(place if has_names else 0)
        if frame is None:
            if len(file.frames) >= _MAX_FRAMES:
                file.frames.clear()
            # Only a file has offsets. An address would tell where code is mapped, and the kernel's would defeat KASLR.
            offset = place if file.identity and file is not self._files.kernel else 0
            frame = file.frames[place if has_names else 0] = Frame(file.module, offset)
            if has_names:
                self._files.add_unnamed(UnnamedFrame(file, frame, place, self.pid, start, end))
            else:
                frame.function = Function(0, None)
        return frame


class AddressSpace:
    """One process's executable mappings."""

    def __init__(self, files: MappedFiles, pid: int, parent: MappingTable | None = None) -> None:
        self._files = files
        perf_map_owners = (PerfMapOwner(pid, time.time_ns()), *(parent.generated.perf_map_owners if parent else ()))[
            :_MAX_PERF_MAP_OWNERS
        ]
        generated = MappedFile(Module(GENERATED_MODULE), None, perf_map_owners)
        self.mappings = MappingTable(files, generated, parent.ranges.copy() if parent else [])
        self._ranges_when_read = len(self.mappings.ranges)

    @property
    def is_full(self) -> bool:
        return len(self.mappings.ranges) >= MAX_RANGES

    @property
    def has_grown_much(self) -> bool:
        """Since all were last read. Most of them have then usually been unmapped."""
        count = len(self.mappings.ranges)
        return count > 2 * self._ranges_when_read + _SLACK_RANGES or (self.is_full and count > self._ranges_when_read)

    @property
    def size_bytes(self) -> int:
        """An estimate. The frames of a file count for every process that shares it."""
        files = {self.mappings.generated, *(piece.file for piece in self.mappings.ranges if piece.file)}
        return _RANGE_BYTES * len(self.mappings.ranges) + _FRAME_BYTES * sum(len(file.frames) for file in files)

    def has_file(self, name: str) -> bool:
        return any(piece.file and piece.file.module.path.endswith(name) for piece in self.mappings.ranges)

    def fork(self, pid: int) -> AddressSpace:
        return AddressSpace(self._files, pid, self.mappings)

    def stack(self, chain: bytes) -> Stack:
        return self.mappings.stack(chain)

    def forget_generated(self, addresses: list[int]) -> None:
        """Other code is there now, so later samples need frames of their own."""
        for address in addresses:
            self.mappings.generated.frames.pop(address, None)
        if addresses:
            self.mappings.forget_stacks()

    def add_all(self, mappings: list[Mapping]) -> None:
        """All of a process's, in order. Code that has been moved is known by the rest of its file on either side."""
        for at, mapping in enumerate(mappings):
            neighbours = mappings[max(0, at - 1) : at + 2] if _may_be_moved_text(mapping) else []
            for other in neighbours:
                file_offset = other.file_offset + mapping.start - other.start
                touches = other.end == mapping.start or other.start == mapping.end
                if touches and file_offset >= 0 and other.inode and not _is_anonymous(other):
                    self.add(other._replace(start=mapping.start, end=mapping.end, file_offset=file_offset))
            self.add(mapping)
        self._ranges_when_read = len(self.mappings.ranges)

    def replace_all(self, mappings: list[Mapping]) -> None:
        """Like `add_all`, but what is not among them is forgotten. With none, which means unknown, all stays."""
        if mappings:
            old, wanted = self.mappings, {mapping.start: mapping for mapping in mappings}
            same = [piece for piece in old.ranges if piece.start in wanted and _is_same(piece, wanted[piece.start])]
            self.mappings = MappingTable(self._files, old.generated, same)
            known = set(self.mappings.starts)
            mappings = [mapping for mapping in mappings if mapping.start not in known][:MAX_RANGES]
        self.add_all(mappings)

    def add(self, mapping: Mapping, generation: int = 0) -> None:
        """A new mapping replaces whatever part of older ones it covers."""
        mappings, (start, end) = self.mappings, mapping[:2]
        first, last = bisect.bisect_right(mappings.starts, start), bisect.bisect_left(mappings.starts, end)
        if first and mappings.ranges[first - 1].end > start:
            first -= 1
        new = _Range(start, end, mapping.file_offset, self._files.get(mapping, generation))
        pieces = [new]
        if covered := mappings.ranges[first:last]:
            left, right = covered[0], covered[-1]
            # A JIT that switches its code between writable and executable reports it each time.
            if left.start <= start and end <= left.end and (_agree(left, new) or _may_be_moved_text(mapping)):
                return
            if not all(_agree(old, new) for old in covered):
                mappings = self.mappings = MappingTable(self._files, mappings.generated, mappings.ranges.copy())
            if left.start < start and not self.is_full:
                pieces.insert(0, left._replace(end=start))
            if right.end > end and not self.is_full:
                pieces.append(right._replace(start=end, file_offset=right.file_offset + end - right.start))
        elif self.is_full:
            return
        mappings.ranges[first:last] = pieces
        mappings.starts[first:last] = [piece.start for piece in pieces]
        mappings.version += 1


def _is_same(known: _Range, mapping: Mapping) -> bool:
    """It is then kept as it is, with the names that have been found in its file."""
    identity = known.file and known.file.identity
    if known.end != mapping.end or not identity:
        return known.end == mapping.end and _is_anonymous(mapping)
    is_same_file = (identity.inode, known.file_offset) == (mapping.inode, mapping.file_offset)
    return is_same_file or _may_be_moved_text(mapping)


def _agree(old: _Range, new: _Range) -> bool:
    return old.file is new.file and (old.file is None or old.start - old.file_offset == new.start - new.file_offset)
