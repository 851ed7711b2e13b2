"""Reads strings and code objects from an interpreter's memory, which may hold anything and changes meanwhile."""

from __future__ import annotations

import operator
import struct
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from hrrd.host.memory import ProcessMemory
from hrrd.stacks.python.layout import Layout

MAX_TEXT_CHARACTERS = 1024
MAX_BYTECODE_BYTES = 1 << 20
_MAX_LINE_TABLE_BYTES = 256 << 10
_MAX_FRAME_WORDS = 1 << 20
_MAX_THREAD_COPIES = 1024
_GENERATOR_FLAGS = 0x20 | 0x80 | 0x200  # CO_GENERATOR, CO_COROUTINE and CO_ASYNC_GENERATOR
_GENERAL_KEYS = 0
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_word = struct.Struct("<Q").unpack_from

Span = tuple[int, int]
"""An address and a length."""


def field_reader(*fields: tuple[int, str]) -> Callable[[bytes, int], tuple[Any, ...]]:
    """Makes a function that unpacks fields, each an offset and a `struct` letter, from data at an offset."""
    ordered, letters, end = sorted(fields), "<", 0
    for offset, letter in ordered:
        letters += f"{max(0, offset - end)}x{letter}"
        end = offset + struct.calcsize("<" + letter)
    unpack, reorder = struct.Struct(letters).unpack_from, operator.itemgetter(*map(ordered.index, fields))
    return lambda data, at: reorder(unpack(data, at))


class Text(NamedTuple):
    """A string object's characters, and the memory that they were read from."""

    text: str
    span: Span
    raw: bytes


class CodeContent(NamedTuple):
    """What was read of a code object. `frame_bytes` is the room that a call of it takes on the data stack."""

    name: Text
    filename: Text
    first_line: int
    line_table: bytes
    bytecode: range
    frame_bytes: int
    is_generator: bool
    header: tuple[int, ...]


class ObjectReader:
    """Gives None for whatever is not the object that it should be."""

    def __init__(self, memory: ProcessMemory, layout: Layout) -> None:
        self.memory, self.layout = memory, layout
        self.code_type = 0
        """The address of `PyCode_Type`, once a code object has been read."""
        self._type_names: dict[int, bytes] = {}
        self._code_bytes = max(layout.code_bytecode, layout.code_line_table) + 8
        self._code_fields = field_reader(
            (layout.object_type, "Q"),
            (layout.code_name, "Q"),
            (layout.code_filename, "Q"),
            (layout.code_line_table, "Q"),
            (layout.code_first_line, "i"),
            (layout.code_flags, "I"),
            (layout.code_bytecode if layout.minor == 10 else layout.object_size, "Q"),
        )

    def _header(self, address: int, length: int, type_name: bytes) -> bytes | None:
        data = self.memory.read(address, length) if address % 8 == 0 else b""
        if len(data) < length or not self._is_alive(data):
            return None
        kind = _word(data, self.layout.object_type)[0]
        if kind not in self._type_names:
            name = self.memory.read(self.memory.read_word(kind + self.layout.type_name), len(type_name) + 1)
            if name != type_name + b"\0":
                return None
            if len(self._type_names) < 16:
                self._type_names[kind] = type_name
        return data if self._type_names.get(kind) == type_name else None

    def _is_alive(self, header: bytes) -> bool:
        """A freed object keeps its fields, but its reference count is 0 or has become the allocator's pointer."""
        if self.layout.is_free_threaded:
            return any(header[12:16]) or _word(header, 16)[0] >> 2 != 0  # ob_ref_local and ob_ref_shared
        return any(header[:4]) and not any(header[4:6])

    def text(self, address: int) -> Text | None:
        layout = self.layout
        header = self._header(address, max(layout.string_length, layout.string_state) + 8, b"str")
        if header is None:
            return None
        # Free-threaded builds from 3.14 give `interned` a whole byte.
        state = _word(header, layout.string_state)[0] >> (8 if layout.is_free_threaded and layout.minor > 13 else 2)
        width, is_compact, is_ascii = state & 7, state & 8, state & 16
        if width not in _ENCODINGS or not is_compact:
            return None
        length = min(_word(header, layout.string_length)[0], MAX_TEXT_CHARACTERS) * width
        # With the terminator, so that an empty string is something to read.
        span = (address + (layout.ascii_data if is_ascii else layout.compact_data), length + width)
        if len(raw := self.memory.read(*span)) < span[1]:
            return None
        return Text(raw[:length].decode(_ENCODINGS[width], "backslashreplace"), span, raw)

    def _bytes_span(self, address: int, limit: int) -> Span | None:
        header = self._header(address, self.layout.object_size + 8, b"bytes")
        if header is None:
            return None
        return address + self.layout.bytes_data, min(_word(header, self.layout.object_size)[0], limit)

    def code(self, address: int) -> CodeContent | None:
        layout = self.layout
        data = self._header(address, self._code_bytes, b"code")
        if data is None:
            return None
        header = kind, name_at, filename_at, table_at, first_line, flags, size_or_bytes = self._code_fields(data, 0)
        self.code_type = kind
        name, filename = self.text(name_at), self.text(filename_at)
        table = self._bytes_span(table_at, _MAX_LINE_TABLE_BYTES)
        bytecode: Span | None = (address + layout.code_bytecode, min(2 * size_or_bytes, MAX_BYTECODE_BYTES))
        if layout.minor == 10:
            bytecode = self._bytes_span(size_or_bytes, MAX_BYTECODE_BYTES)
        counts = [at for at in (layout.code_stack_size, layout.code_local_count) if at is not None]
        frame_words = sum(int.from_bytes(data[at : at + 4], "little") for at in counts)
        if not (name and filename and table and bytecode and bytecode[1]) or frame_words > _MAX_FRAME_WORDS:
            return None
        content = CodeContent(
            name,
            filename,
            first_line,
            self.memory.read(*table),
            range(bytecode[0], sum(bytecode)),
            layout.frame_locals + 8 * frame_words,
            bool(flags & _GENERATOR_FLAGS),
            header,
        )
        return content if self.is_unchanged(address, content) else None

    def is_unchanged(self, address: int, content: CodeContent) -> bool:
        """The names are compared too: a new code object often gets the addresses of the one before, all of them."""
        spans = ((address, self._code_bytes), content.name.span, content.filename.span)
        data, name, filename = self.memory.read_many(spans)
        return (
            len(data) == self._code_bytes
            and self._is_alive(data)
            and (self._code_fields(data, 0), name, filename) == (content.header, content.name.raw, content.filename.raw)
        )

    def bytecode_copies(self, address: int) -> list[int]:
        """Where a code object's bytecode is, for each thread of a free-threaded build: `co_tlbc`."""
        if self.layout.code_thread_copies is None:
            return []
        copies = self.memory.read_word(address + self.layout.code_thread_copies)
        return self._words(copies + 8, min(self.memory.read_word(copies), _MAX_THREAD_COPIES))

    def tuple_items(self, address: int, limit: int) -> list[int]:
        count = self.memory.read_word(address + self.layout.object_size)
        return self._words(address + self.layout.tuple_items, min(count, limit))

    def dict_entries(self, keys: int, limit: int) -> list[tuple[int, int]]:
        """The addresses of each key and its value, from a dictionary's `ma_keys` (Include/internal/pycore_dict.h)."""
        header = self.memory.read(keys, 40)
        if len(header) < 40:
            return []
        fields = array("Q", header)
        if self.layout.minor == 10:
            first, count, entry_words = 40 + fields[1] * (1 if fields[1] < 256 else 2), fields[4], 3
        else:
            first, count, entry_words = 32 + (1 << header[9]), fields[3], 3 if header[10] == _GENERAL_KEYS else 2
        words = self._words(keys + first, entry_words * min(count, limit))
        return list(zip(words[entry_words - 2 :: entry_words], words[entry_words - 1 :: entry_words], strict=False))

    def _words(self, address: int, count: int) -> list[int]:
        data = self.memory.read(address, 8 * count)
        return array("Q", data[: len(data) // 8 * 8]).tolist()
