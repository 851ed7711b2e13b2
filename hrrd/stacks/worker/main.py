"""The worker process. It reads binaries, which are untrusted and may be huge, so that the drain never has to.

One thread names frames and one unwinds stacks, so a long read of symbols does not hold up the stack copies.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import pickle
import resource
import sys
from array import array
from collections.abc import Callable
from typing import Any

from hrrd.host.threads import start_thread
from hrrd.records import Function, StackEnd
from hrrd.stacks.elf.debugfiles import SymbolFinder, installed_debug_files
from hrrd.stacks.elf.file import ElfError, address_of
from hrrd.stacks.elf.loaded import ONLY_EXPORTED, LoadedElf
from hrrd.stacks.elf.locate import NotFoundError
from hrrd.stacks.elf.symbols import name_offset
from hrrd.stacks.kernel import KernelSymbols
from hrrd.stacks.protocol import (
    END_MARKERS,
    KERNEL,
    USER,
    MappedFileRef,
    NamesReply,
    NamesRequest,
    PerfMapChange,
    PerfMapOwner,
    PerfMapsRequest,
    UnwindReply,
    UnwindRequest,
)
from hrrd.stacks.unwind.code import Binary, Code
from hrrd.stacks.unwind.evaluator_frames import EvaluatorFrames
from hrrd.stacks.unwind.machines import NATIVE
from hrrd.stacks.unwind.walk import Unwound, unwind
from hrrd.stacks.worker.binaries import Binaries, Opened
from hrrd.stacks.worker.open_files import OpenFileCache
from hrrd.stacks.worker.perfmap import PerfMaps

_MEMORY_LIMIT = 1 << 30
_MAX_HELD_FILES = 8192
_MAX_STEPS = 150_000
_MAX_FRAMES = 1024
_READ_ERRORS = (OSError, MemoryError, OverflowError)


class Naming:
    """Answers the requests for names."""

    def __init__(self, binaries: Binaries) -> None:
        self._binaries = binaries
        self._finder = SymbolFinder()
        self._perf_maps = PerfMaps(binaries.open_files)
        self._kernel: KernelSymbols | None = None

    def answer(self, request: NamesRequest | PerfMapsRequest) -> NamesReply | dict[PerfMapOwner, PerfMapChange]:
        if isinstance(request, PerfMapsRequest):
            return self._perf_maps.changes(request.cursors)
        try:
            if request.where is None:
                names, problem = self._perf_maps.names(request.perf_map_owners, request.places)
                return NamesReply([Function(0, name) for name in names], problem=problem)
            if request.where.identity.path == KERNEL:
                self._kernel = self._kernel or KernelSymbols()
                return NamesReply([self._kernel.find(offset) for offset in request.places])
            return self._from_file(request, request.where)
        except ElfError as error:
            return NamesReply.none(request, str(error))
        except _READ_ERRORS as error:
            return NamesReply.none(request, f"reading it failed: {error!r}")

    def _from_file(self, request: NamesRequest, where: MappedFileRef) -> NamesReply:
        roots, problem = (b"/proc/%d/root" % where.pids[0], b""), None
        try:
            elf = self._binaries.open(where)
            segments, problem = elf.segments, ONLY_EXPORTED if isinstance(elf, LoadedElf) else None
        except NotFoundError as error:
            debug = next(installed_debug_files(error.build_id, roots), None) if error.build_id else None
            if debug is None:
                return NamesReply.none(request, str(error), error.build_id)
            elf, segments, problem = debug, debug.original_segments(), str(error)
        sources = self._finder.best(elf, where.identity.path, roots)

        def start_of(address: int) -> int | None:
            return self._binaries.frames(elf).start_of(elf, address)

        functions = [name_offset(at, segments, sources, start_of) for at in request.places]
        if elf.is_python and not all(function.name for function in functions):
            python = self._binaries.python(Binary(elf, self._binaries.frames(elf)))
            functions = [Function(at, name or python.name_of(address_of(segments, at) or 0)) for at, name in functions]
        return NamesReply(functions, elf.build_id, problem)


class Unwinding:
    """Answers the requests to unwind stack copies."""

    def __init__(self, binaries: Binaries, words: memoryview) -> None:
        self._binaries, self._words = binaries, words
        self._code_by_serial: dict[int, Code] = {}
        self._evaluators_by_serial: dict[int, EvaluatorFrames] = {}
        self._open: dict[MappedFileRef, Binary | None] = {}

    def answer(self, request: UnwindRequest) -> UnwindReply:
        code_by_serial, words, count = self._code_by_serial, self._words, len(NATIVE.sampled)
        for serial, regions in request.mapping_tables.items():
            if regions is None:
                code_by_serial.pop(serial, None)
                self._evaluators_by_serial.pop(serial, None)
            else:
                code_by_serial.setdefault(serial, Code(NATIVE, self._open_binary)).set_regions(regions)
        runtimes = {serial: self._evaluators(serial).find_runtime() for serial in request.runtime_serials}
        reply = UnwindReply([], {}, {serial: runtime for serial, runtime in runtimes.items() if runtime})
        copies = [(serial, words[first:last]) for serial, first, last in request.samples]
        copies += [(serial, memoryview(copy).cast("Q")) for serial, copy in request.copies]
        for number, (serial, copy) in enumerate(copies):
            registers, stack = copy[:count], copy[count + 1 :]
            unwound = unwind(code_by_serial[serial], registers, stack)
            if len(unwound.chain) > _MAX_FRAMES:
                unwound = Unwound(unwound.chain[:_MAX_FRAMES], StackEnd.CUT_SHORT, unwound.places)
            reply.chains.append(USER + array("Q", unwound.chain).tobytes() + END_MARKERS[unwound.end])
            if serial in request.python_serials and (found := self._evaluators(serial).find(unwound, registers, stack)):
                reply.python[number] = found
        if self._open:
            self._open = {}
            self._trim()
        return reply

    def _evaluators(self, serial: int) -> EvaluatorFrames:
        if serial not in self._evaluators_by_serial:
            self._evaluators_by_serial[serial] = EvaluatorFrames(self._code_by_serial[serial], self._binaries.python)
        return self._evaluators_by_serial[serial]

    def _open_binary(self, where: MappedFileRef) -> Binary | None:
        if where not in self._open:
            self._open[where] = None
            with contextlib.suppress(NotFoundError, ElfError, *_READ_ERRORS):
                elf = self._binaries.open(where)
                self._open[where] = Binary(elf, self._binaries.frames(elf))
        return self._open[where]

    def _trim(self) -> None:
        self._binaries.tables.trim()
        if sum(code.cached_addresses for code in self._code_by_serial.values()) > _MAX_STEPS:
            for code in self._code_by_serial.values():
                code.forget()


def _answer_all(requests_fd: int, answers_fd: int, answer: Callable[[Any], object]) -> None:
    try:
        with open(requests_fd, "rb", closefd=False) as requests, open(answers_fd, "wb") as answers:
            while True:
                pickle.dump(answer(pickle.load(requests)), answers)
                answers.flush()
    except (EOFError, BrokenPipeError, pickle.UnpicklingError, MemoryError):
        pass
    except Exception as error:
        print(f"hrrd: the stacks worker failed, and will be started again: {error!r}", file=sys.stderr)
    finally:
        os._exit(0)


def serve(names_in: int, names_out: int, unwind_in: int, unwind_out: int, copies: int) -> None:
    """Answer requests on two pairs of pipes until they end. `copies` is the shared memory, or -1."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    open_files: OpenFileCache[Opened] = OpenFileCache(
        min(_MAX_HELD_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    )
    binaries = Binaries(open_files)
    shared = memoryview(mmap.mmap(copies, 0, prot=mmap.PROT_READ) if copies >= 0 else b"").cast("Q")
    gc.freeze()
    start_thread("names", lambda: _answer_all(names_in, names_out, Naming(binaries).answer))
    start_thread("unwind", lambda: _answer_all(unwind_in, unwind_out, Unwinding(binaries, shared).answer))
    open_files.watch(until_closed=names_in)
    os._exit(0)
