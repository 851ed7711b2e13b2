"""Where CPython keeps the fields that hrrd reads. A test compares every offset with the interpreter's own headers."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, replace

DEBUG_OFFSETS_BYTES = 1024
"""How much of the start of `_PyRuntime` is needed."""
OLDEST, NEWEST = 10, 15
"""The minor versions of Python 3 that can be read."""

_COOKIE = b"xdebugpy"
_FINAL_RELEASE = 0xC
"""The release level from which a version's structures no longer change: its first release candidate."""
_MAX_OFFSET = 1 << 20
_MAX_OBJECT_OFFSET = 512


class UnsupportedPythonError(Exception):
    """An interpreter cannot be read. The message says why, for the report."""


@dataclass(frozen=True)
class Layout:
    """Offsets in bytes, each named after its structure and field. A field that a version lacks is None.

    A frame is a `_PyInterpreterFrame`, or in 3.10 a `PyFrameObject`. In 3.10 `frame_instruction` is an index, and
    `code_bytecode` points to a bytes object; later the first is a pointer, and the bytecode lies in the code object.
    """

    minor: int
    interpreters_head: int
    interpreter_next: int
    threads_head: int
    thread_next: int
    thread_frame: int
    thread_id: int
    frame_previous: int
    frame_code: int
    frame_instruction: int
    frame_locals: int
    code_filename: int
    code_name: int
    code_line_table: int
    code_first_line: int
    code_flags: int
    code_bytecode: int
    ascii_data: int
    compact_data: int
    object_type: int = 8
    type_name: int = 24
    bytes_data: int = 32
    string_length: int = 16
    string_state: int = 32
    cframe_frame: int | None = None
    frame_owner: int | None = None
    frame_is_entry: int | None = None
    code_stack_size: int | None = None
    code_local_count: int | None = None
    code_thread_copies: int | None = None
    type_dict_offset: int | None = None
    type_shared_keys: int | None = None
    is_free_threaded: bool = False

    @property
    def object_size(self) -> int:
        """`ob_size`, the number of items in a bytes or code object."""
        return self.object_type + 8

    @property
    def frame_globals(self) -> int:
        return {10: 48, 11: 8}.get(self.minor, 24)

    @property
    def code_constants(self) -> int:
        return 56 if self.minor == 10 else self.object_type + 16

    @property
    def code_names(self) -> int:
        return self.code_constants + 8

    @property
    def tuple_items(self) -> int:
        return self.object_type + (24 if self.minor >= 14 else 16)

    @property
    def dict_keys(self) -> int:
        return self.object_type + 24

    @property
    def function_code(self) -> int:
        return self.object_type + 40

    @property
    def module_dict(self) -> int:
        return self.object_type + 8

    @property
    def type_dict(self) -> int:
        return self.object_type + 256


_TABLES = {
    10: Layout(
        minor=10,
        interpreters_head=32,
        interpreter_next=0,
        threads_head=8,
        thread_next=8,
        thread_frame=24,
        thread_id=176,
        frame_previous=24,
        frame_code=32,
        frame_instruction=96,
        frame_locals=352,
        code_filename=104,
        code_name=112,
        code_line_table=120,
        code_first_line=40,
        code_flags=36,
        code_bytecode=48,
        ascii_data=48,
        compact_data=72,
        type_dict_offset=288,
        type_shared_keys=872,
    ),
    11: Layout(
        minor=11,
        interpreters_head=40,
        interpreter_next=0,
        threads_head=16,
        thread_next=8,
        thread_frame=56,
        thread_id=152,
        cframe_frame=8,
        frame_previous=48,
        frame_code=32,
        frame_instruction=56,
        frame_locals=72,
        frame_owner=69,
        frame_is_entry=68,
        code_filename=112,
        code_name=128,
        code_line_table=136,
        code_first_line=72,
        code_flags=48,
        code_bytecode=184,
        code_stack_size=68,
        code_local_count=76,
        ascii_data=48,
        compact_data=72,
        type_dict_offset=288,
        type_shared_keys=872,
    ),
    12: Layout(
        minor=12,
        interpreters_head=40,
        interpreter_next=0,
        threads_head=72,
        thread_next=8,
        thread_frame=56,
        thread_id=136,
        cframe_frame=0,
        frame_previous=8,
        frame_code=0,
        frame_instruction=56,
        frame_locals=72,
        frame_owner=70,
        code_filename=112,
        code_name=128,
        code_line_table=136,
        code_first_line=68,
        code_flags=48,
        code_bytecode=192,
        code_stack_size=64,
        code_local_count=72,
        ascii_data=40,
        compact_data=56,
        type_dict_offset=288,
        type_shared_keys=880,
    ),
}

# Which word of `_Py_DebugOffsets` holds each offset, in 3.13, 3.14 and 3.15.
_PUBLISHED_AT = {
    "interpreters_head": (5, 5, 5),
    "interpreter_next": (8, 8, 8),
    "threads_head": (9, 9, 9),
    "thread_next": (21, 24, 24),
    "thread_frame": (23, 26, 26),
    "thread_id": (24, 27, 30),
    "frame_previous": (29, 32, 40),
    "frame_code": (30, 33, 41),
    "frame_instruction": (31, 34, 42),
    "frame_locals": (32, 35, 43),
    "frame_owner": (33, 36, 44),
    "code_filename": (35, 40, 48),
    "code_name": (37, 42, 50),
    "code_line_table": (38, 43, 51),
    "code_first_line": (39, 44, 52),
    "code_argument_count": (40, 45, 53),
    "code_bytecode": (43, 48, 56),
    "code_thread_copies": (None, 49, 57),
    "object_type": (45, 51, 59),
    "type_name": (47, 53, 61),
    "bytes_data": (66, 76, 88),
    "string_state": (68, 78, 90),
    "string_length": (69, 79, 91),
    "ascii_data": (70, 80, 92),
}


def unsupported_version(version: str) -> str:
    return f"this is Python {version}, and hrrd reads 3.{OLDEST} to 3.{NEWEST}"


def layout_of(version: int, runtime: bytes) -> Layout:
    """`version` is PY_VERSION_HEX, or 0 if unknown. `runtime` is the start of `_PyRuntime`, from the process."""
    minor, level = version >> 16 & 0xFF, version >> 4 & 0xF
    if version >> 24 != 3 or not OLDEST <= minor <= NEWEST:
        raise UnsupportedPythonError(
            unsupported_version(f"{version >> 24}.{minor}" if version else "of no known version")
        )
    if level < _FINAL_RELEASE:
        raise UnsupportedPythonError(f"this is an alpha or beta of Python 3.{minor}, whose structures may differ")
    return _TABLES.get(minor) or _published(minor, runtime)


def _published(minor: int, runtime: bytes) -> Layout:
    if len(runtime) != DEBUG_OFFSETS_BYTES or not runtime.startswith(_COOKIE):
        raise UnsupportedPythonError("the interpreter does not publish its offsets")
    words = array("Q", runtime)
    offsets = {name: words[at] for name, places in _PUBLISHED_AT.items() if (at := places[minor - 13])}
    for name, offset in offsets.items():
        if offset > (_MAX_OFFSET if name.startswith(("interpreter", "thread")) else _MAX_OBJECT_OFFSET):
            raise UnsupportedPythonError("the offsets that the interpreter publishes make no sense")
    # The fields that are not published are the neighbours of some that are.
    first_line, argument_count = offsets["code_first_line"], offsets.pop("code_argument_count")
    thread_copies = offsets.pop("code_thread_copies", 0)
    layout = Layout(
        minor=minor,
        code_flags=max(0, argument_count - 4),
        code_stack_size=max(0, first_line - 4),
        code_local_count=first_line + 4,
        code_thread_copies=thread_copies or None,
        compact_data=offsets["ascii_data"] + 16,
        is_free_threaded=bool(words[2]),
        **offsets,
    )
    if minor == 13 and not layout.is_free_threaded:
        return replace(layout, type_dict_offset=288, type_shared_keys=880)
    return layout
