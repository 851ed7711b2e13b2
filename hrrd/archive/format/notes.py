"""Checks the notes of a record that is not trusted."""

from __future__ import annotations

import math
from typing import Any

from hrrd.archive.format.body import MalformedError, checked, checked_rows
from hrrd.records import Note

_MAX_NOTE_ITEMS = 4096
_MAX_NOTE_DEPTH = 8
_MAX_END_ITEMS = 32
_NOTE_FIELDS: dict[str, dict[str, type]] = {
    "gap": {"start_ns": int, "reason": str, "lost": int},
    "source": {"source": str, "state": str, "reason": str},
    "exec": {"comm": str},
    "end": {"reason": str},
    "rollup": {"comm": str, "count": int},
}


def notes_from_json(document: dict[str, Any]) -> list[Note]:
    notes = []
    for time_ns, kind, raw in checked_rows(document.get("notes"), int, str, dict):
        note = Note(time_ns, kind, _plain(raw))
        for key, wanted in _NOTE_FIELDS.get(kind, {}).items():
            checked(note.details.get(key), wanted)
        if kind == "end":
            end_from_json(note.details)
        if time_ns < 0 or start_of(note) < 0:
            raise MalformedError("a time is out of range")
        notes.append(note)
    return notes


def start_of(note: Note) -> int:
    return int(note.details["start_ns"]) if note.kind == "gap" else note.time_ns


def shifted_note(note: Note, by_ns: int) -> Note:
    details = note.details | {"start_ns": start_of(note) + by_ns} if note.kind == "gap" else note.details
    return Note(note.time_ns + by_ns, note.kind, details)


def end_from_json(end: Any) -> dict[str, Any] | None:
    """The details of an `end` note."""
    if end is None:
        return None
    checked(end, dict)
    if len(end) > _MAX_END_ITEMS:
        raise MalformedError("a note is too large")
    details = {checked(key, str): checked(value, str, int, bool) for key, value in end.items()}
    if (type(details.get("reason")), type(details.get("exit_code", 0)), type(details.get("signal", 0))) != (
        str,
        int,
        int,
    ):
        raise MalformedError("a JSON value has the wrong type")
    return details


def _plain(value: Any, depth: int = _MAX_NOTE_DEPTH) -> Any:
    """A JSON value with every string and number in it checked."""
    if isinstance(value, list | dict):
        if not depth or len(value) > _MAX_NOTE_ITEMS:
            raise MalformedError("a note is too large or too deep")
        if isinstance(value, list):
            return [_plain(item, depth - 1) for item in value]
        return {checked(key, str): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        raise MalformedError("a note holds a number that is not finite")
    return checked(value, str, int, float, bool, None)
