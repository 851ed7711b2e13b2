"""What the recorder and its worker say to each other."""

from __future__ import annotations

from typing import NamedTuple

from hrrd.records import Function, StackEnd

KERNEL = b"[kernel]"
VDSO = b"[vdso]"
MARKERS = 2**64 - 4095
"""A callchain's words from this one up are not addresses. The kernel's say whose addresses follow, as USER does."""
USER = (2**64 - 512).to_bytes(8, "little")
END_MARKERS = {end: (MARKERS + end).to_bytes(8, "little") for end in StackEnd}


class FileIdentity(NamedTuple):
    """What was mapped. `seen_wall_ns` tells the file from a later one that got the same inode."""

    path: bytes
    device: int
    inode: int
    seen_wall_ns: int


class MappedFileRef(NamedTuple):
    """A file, and processes that map it: the first from `start` to `end`."""

    identity: FileIdentity
    pids: tuple[int, ...]
    start: int
    end: int


class PerfMapOwner(NamedTuple):
    """A process that may have written a perf map."""

    pid: int
    seen_wall_ns: int


class Region(NamedTuple):
    """Executable memory. `where` is None if no file backs it."""

    start: int
    end: int
    file_offset: int
    where: MappedFileRef | None


class NamesRequest(NamedTuple):
    """Asks the worker for the names of code in one file.

    `places` are offsets in a file or, if there is none, addresses in the perf maps of `perf_map_owners`.
    """

    where: MappedFileRef | None
    places: list[int]
    perf_map_owners: tuple[PerfMapOwner, ...] = ()


class NamesReply(NamedTuple):
    """The worker's answer to a NamesRequest."""

    functions: list[Function]
    build_id: str | None = None
    problem: str | None = None

    @classmethod
    def none(cls, request: NamesRequest, problem: str, build_id: str | None = None) -> NamesReply:
        return cls([Function(place if request.where else 0, None) for place in request.places], build_id, problem)


class UnwindRequest(NamedTuple):
    """Asks the worker to unwind stack copies.

    Each sample is a mapping table's serial number, and where in the shared memory its words start and end: the
    registers, one word to skip, and the stack. `mapping_tables` are new or have grown; one with None is finished with.

    The answer is a list of callchains, each from USER to one of END_MARKERS.
    """

    samples: list[tuple[int, int, int]]
    mapping_tables: dict[int, list[Region] | None]
