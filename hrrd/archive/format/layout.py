"""The names inside an archive. They follow ROCm's HRR captures; docs/format.md describes them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from hrrd.records import ProcessId

EVENTS = "events.bin"
MANIFEST = "manifest.json"
WRITER_STATE = "writer_state.json"
ACTIVE = "active"
BLOBS = "blobs"
CODE_OBJECTS = "code_objects"
SEGMENTS = "segments"
PINS = "pins.json"
AUTOMATIC_PINS = "automatic_pins.json"
INSIDE_HRR = "hrrd"
HRR_SIGNATURE = "hrr.sig"

_PROCESS_FOLDER = re.compile(r"pid-([0-9]{1,10})(?:\.prev-[0-9]{1,5})?")
_SEGMENT = re.compile(r"([0-9]{1,20})_([0-9]{1,19})_([0-9]{1,19})_(-?[0-9]{1,19})\.bin")


def process_folder(pid: int) -> str:
    return f"pid-{pid}"


def stored_dump(kind: str) -> str:
    """The file with the dump that the daemon made at the latest finding of a kind."""
    return f"dump-{kind}.json"


def pid_of_folder(name: str) -> int | None:
    match = _PROCESS_FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def marker_line(process: ProcessId) -> bytes:
    """The content of `active`."""
    return f"{process.boot_id} {process.start_ticks}\n".encode() if process.boot_id else b"\n"


class SegmentName(NamedTuple):
    """A sealed segment's name holds its times, so that readers and pruning can choose without opening it."""

    number: int
    first_ns: int
    last_ns: int
    wall_offset_ns: int

    def __str__(self) -> str:
        return f"{self.number:06}_{self.first_ns}_{self.last_ns}_{self.wall_offset_ns}.bin"

    @classmethod
    def among(cls, names: Iterable[str]) -> list[SegmentName]:
        """The segments among some file names, oldest first."""
        return sorted(cls(*map(int, match.groups())) for name in names if (match := _SEGMENT.fullmatch(name)))
