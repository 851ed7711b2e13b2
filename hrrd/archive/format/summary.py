"""A process's `manifest.json` and `writer_state.json`, and the summary that both carry for listings."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from hrrd.archive.format.body import Fields, MalformedError, checked
from hrrd.archive.format.framing import FORMAT_VERSION
from hrrd.archive.format.head import process_from_json, process_to_json
from hrrd.archive.format.notes import end_from_json
from hrrd.errors import NewerFormatError
from hrrd.records import ProcessInfo

MAX_MANIFEST_BYTES = 256 << 10
_OWN = Fields(pids=list, first_ns=int, last_ns=int, wall_offset_ns=int, events_size=int, events_first_ns=int)
_OF_A_PACK = ("running_at_ns", "clock_error_ns")


@dataclass(frozen=True)
class Summary:
    """What can be said of a process without reading its data. It can always be worked out again from that.

    Only a pack has the last two: a time up to which a running process was known to go on, and how far the wall clock
    could be off.
    """

    process: ProcessInfo
    first_ns: int
    last_ns: int
    wall_offset_ns: int
    complete: bool = False
    event_count: int = 0
    blob_count: int = 0
    events_size: int = 0
    end: dict[str, Any] | None = None
    events_first_ns: int = 0
    running_at_ns: int | None = None
    clock_error_ns: int | None = None

    @property
    def wall_span(self) -> tuple[int, int]:
        """Its start and end, in nanoseconds since the epoch."""
        return self.first_ns + self.wall_offset_ns, self.last_ns + self.wall_offset_ns

    def manifest(self) -> bytes:
        return self._render(
            pid=self.process.id.pid,
            parent_pid=self.process.parent_pid,
            complete=self.complete,
            event_count=self.event_count,
            blob_count=self.blob_count,
        )

    def writer_state(self) -> bytes:
        return self._render(
            next_seq=self.event_count,
            event_count=self.event_count,
            blob_count=self.blob_count,
            events_file_size=self.events_size,
        )

    def _render(self, **upstream: int) -> bytes:
        # HRR reads these files line by line: its keys get a line each, and all of ours share one.
        own = {
            "format": FORMAT_VERSION,
            "pids": [self.process.id.pid, self.process.parent_pid],
            **process_to_json(self.process),
            "first_ns": self.first_ns,
            "last_ns": self.last_ns,
            "wall_offset_ns": self.wall_offset_ns,
            "events_size": self.events_size,
            "events_first_ns": self.events_first_ns,
            "end": self.end,
            **{key: getattr(self, key) for key in _OF_A_PACK if getattr(self, key) is not None},
        }
        lines = [f'  "{key}": {json.dumps(value)}' for key, value in {**upstream, "hrrd": own}.items()]
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Summary:
        """From either file."""
        own = checked(document.get("hrrd"), dict)
        if checked(own.get("format"), int) > FORMAT_VERSION:
            raise NewerFormatError.for_version(own["format"], FORMAT_VERSION)
        pids, first_ns, last_ns, wall_offset_ns, size, events_first_ns = _OWN(own)
        if len(pids) < 2:
            raise MalformedError("a summary lacks its pids")
        process, complete = process_from_json(pids[0], pids[1], own), document.get("complete") is True
        events, blobs = checked(document.get("event_count"), int), checked(document.get("blob_count"), int)
        end = end_from_json(own.get("end"))
        times, of_a_pack = (first_ns, last_ns, wall_offset_ns), (checked(own.get(k), int, None) for k in _OF_A_PACK)
        return cls(process, *times, complete, events, blobs, size, end, events_first_ns, *of_a_pack)
