"""Reads a thread's chain of Python frames while it runs on. What is torn by that is left out."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from hrrd.host.memory import ProcessMemory
from hrrd.stacks.python.code_index import CodeIndex, CodeObject
from hrrd.stacks.python.objects import ObjectReader, field_reader

MAX_FRAMES = 1024
_MAX_THREADS = 4096
_MAX_INTERPRETERS = 64
_MAX_STACK_BYTES = 1 << 30
_PAGE_BYTES = 4096
_MAX_RECENT_PAGES = 12
_MAX_SEEN = 4096
_TAG_BITS = 3  # of a _PyStackRef
_OWNED_BY_THREAD, _FIRST_SHIM_OWNER = 0, 3
_CHUNK_HEADER_BYTES = 24  # the data stack grows in chunks from mmap, and this is where a chunk's first frame is


class LiveFrame(NamedTuple):
    """One frame of a running thread. `offset` is its instruction's place in the bytecode.

    `is_entry` says that C called it, so that it is the outermost one of its evaluator frame, and `is_innermost`
    that it has called no other within that.
    """

    address: int
    code: CodeObject
    offset: int
    is_on_data_stack: bool
    is_entry: bool
    is_innermost: bool


_Row = tuple[int, int, int, int, bool]
"""A frame's address, code object, instruction and owner, and whether C called it."""


class _Pages:
    """The memory of one thread's frames. A thread changes them within microseconds, which is less than two reads take.

    So the word that leads to them is read in one call with the pages that held them lately.
    """

    def __init__(self, memory: ProcessMemory, word_address: int, recent: list[int], overlap: int) -> None:
        self.used: dict[int, None] = {}
        self._memory, self._length = memory, _PAGE_BYTES + overlap
        word, *pages = memory.read_many([(word_address, 8), *((page, self._length) for page in recent)])
        self.first_word = int.from_bytes(word, "little")
        self._pages = dict(zip(recent, pages, strict=True))

    def find(self, address: int) -> tuple[bytes, int]:
        """The bytes around an address, and its place in them."""
        page = address - address % _PAGE_BYTES
        if (data := self._pages.get(page)) is None:
            data = self._pages[page] = self._memory.read(page, self._length)
        if data:
            self.used[page] = None
        return data, address - page


class ThreadStates:
    """The interpreter's threads, each known by the address of its `PyThreadState`."""

    def __init__(self, objects: ObjectReader, codes: CodeIndex, runtime: int) -> None:
        self._memory, self._layout, self._codes, self._runtime = objects.memory, objects.layout, codes, runtime
        self._ids: list[int] = []
        self._states: dict[int, list[int]] = {}
        self._recent_pages: dict[int, list[int]] = {}
        self._seen: set[tuple[int, int]] = set()
        self._main_id = 0
        layout = objects.layout
        self._frame_bytes = max(layout.frame_instruction, layout.frame_owner or 0, layout.frame_code) + 8
        self._frame_fields = field_reader(
            (layout.frame_previous, "Q"),
            (layout.frame_code, "Q"),
            (layout.frame_instruction, "i" if layout.minor == 10 else "Q"),
        )

    def refresh(self) -> None:
        """Read the list of threads anew."""
        layout, word = self._layout, self._memory.read_word
        states: dict[int, list[int]] = {}
        interpreter, threads_left = word(self._runtime + layout.interpreters_head), _MAX_THREADS
        for _ in range(_MAX_INTERPRETERS):
            state = interpreter and word(interpreter + layout.threads_head)
            while state and threads_left:
                # Both lists start with the newest, so the last of all is the main interpreter's main thread.
                self._main_id = word(state + layout.thread_id)
                states.setdefault(self._main_id, []).append(state)
                state, threads_left = word(state + layout.thread_next), threads_left - 1
            interpreter = interpreter and word(interpreter + layout.interpreter_next)
        self._states, self._ids = states, sorted(states)
        living = {state for each in states.values() for state in each}
        self._recent_pages = {state: pages for state, pages in self._recent_pages.items() if state in living}

    def of_stack(self, stack_pointer: int) -> list[int]:
        """The states of the thread that owns a stack: one for each interpreter that it has run.

        A thread's id is its `pthread_t`, which glibc and musl put at the top of its stack, but for the first thread.
        The ids of the kernel will not do: Python has them from its own pid namespace, and 3.10 not at all.
        """
        return self._states.get(self.id_above(stack_pointer) or self._main_id, [])

    def id_above(self, stack_pointer: int) -> int | None:
        at = bisect.bisect_right(self._ids, stack_pointer)
        return self._ids[at] if at < len(self._ids) and self._ids[at] - stack_pointer < _MAX_STACK_BYTES else None

    def frames(self, state: int, tries: int = 1) -> list[LiveFrame]:
        """Outermost first, up to where the read was torn. Empty if the thread is in no Python function.

        With more `tries` it waits for an innermost frame that no read has had, as long as the thread moves on.
        """
        recent, before = self._recent_pages.get(state, []), None
        for _ in range(tries):
            pages = _Pages(self._memory, state + self._layout.thread_frame, recent, self._frame_bytes)
            address = self._innermost(pages)
            data, at = pages.find(address)
            fields = self._frame_fields(data, at) if len(data) >= at + self._frame_bytes else None
            if not fields or fields == before or (address, fields[1] & ~_TAG_BITS) not in self._seen:
                break
            before = fields
        rows = self._rows(address, pages)  # all before any code object is read, as the thread changes them meanwhile
        if rows:
            self._recent_pages[state] = list(dict.fromkeys([*pages.used, *recent]))[:_MAX_RECENT_PAGES]
        frames = self._checked(rows)
        if len(self._seen) > _MAX_SEEN:
            self._seen.clear()
        self._seen.update((frame.address, frame.code.address) for frame in frames)
        return frames

    def _innermost(self, pages: _Pages) -> int:
        if self._layout.cframe_frame is None:
            return pages.first_word
        data, at = pages.find(pages.first_word + self._layout.cframe_frame)
        return int.from_bytes(data[at : at + 8], "little")

    def _rows(self, address: int, pages: _Pages) -> list[_Row]:
        layout = self._layout
        rows: list[_Row] = []
        for _ in range(2 * MAX_FRAMES):
            if not address:
                return rows
            data, at = pages.find(address)
            if len(data) < at + self._frame_bytes:
                break
            previous, code, instruction = self._frame_fields(data, at)
            owner = _OWNED_BY_THREAD if layout.frame_owner is None else data[at + layout.frame_owner]
            if owner < _FIRST_SHIM_OWNER:
                is_entry = layout.minor == 10 or bool(layout.frame_is_entry and data[at + layout.frame_is_entry])
                rows.append((address, code & ~_TAG_BITS, instruction, owner, is_entry))
            elif rows:  # from 3.12 each evaluator frame starts with a frame that has no function
                rows[-1] = (*rows[-1][:4], True)
            address = previous
        return []

    def _checked(self, rows: list[_Row]) -> list[LiveFrame]:
        frames, top, is_310 = [], 0, self._layout.minor == 10
        for depth in reversed(range(len(rows))):
            address, code_address, instruction, owner, is_entry = rows[depth]
            code = self._codes.at(code_address)
            if code is None:
                break
            offset = 2 * instruction if is_310 else self._offset(code, instruction)
            # A frame that has not started points just before its bytecode.
            if offset is None or not -2 <= offset < len(code.content.bytecode):
                break
            is_on_data_stack = owner == _OWNED_BY_THREAD and not is_310
            if is_on_data_stack:
                # torch.compile puts the frames that it calls from C where it likes.
                if address != top and not is_entry and address % _PAGE_BYTES != _CHUNK_HEADER_BYTES:
                    break
                top = address + code.function.frame_bytes
            is_innermost = depth == 0 or rows[depth - 1][-1]
            frames.append(LiveFrame(address, code, max(0, offset), is_on_data_stack, is_entry, is_innermost))
        return frames

    def _offset(self, code: CodeObject, instruction: int) -> int | None:
        if self._layout.code_thread_copies is None or instruction in code.content.bytecode:
            return instruction - code.content.bytecode.start
        if not ((copy := self._codes.known_around(instruction)) and copy.code is code):
            self._codes.add_thread_copies(code)
            copy = self._codes.known_around(instruction)
        return instruction - copy.start if copy and copy.code is code else None
