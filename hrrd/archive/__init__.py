"""The private archive: writing it, reading it and keeping it in budget.

The names in `__all__` are the public API, described in docs/python-api.md.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hrrd.archive.format.hip_calls import HipCall
    from hrrd.archive.read.arrays import Counters, Readings, Samples, StackFrame, Waits
    from hrrd.archive.read.reader import Archive, Process, open_archive
    from hrrd.records import Note, Series, StackEnd

__all__ = [
    "Archive",
    "Counters",
    "HipCall",
    "Note",
    "Process",
    "Readings",
    "Samples",
    "Series",
    "StackEnd",
    "StackFrame",
    "Waits",
    "open_archive",
]


def __getattr__(name: str) -> object:
    # The reader needs numpy, which would cost the daemon 15 MB that it never uses.
    if name in __all__:
        for home in ("hrrd.records", "hrrd.archive.read.arrays", "hrrd.archive.read.reader"):
            if found := getattr(importlib.import_module(home), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
