"""The private archive: writing it, reading it and keeping it in budget.

The names in `__all__` are the public API, described in docs/python-api.md.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hrrd.archive.reader import Archive, Process, open_archive

__all__ = ["Archive", "Process", "open_archive"]


def __getattr__(name: str) -> object:
    # The reader needs numpy, which would cost the daemon 15 MB that it never uses.
    if name in __all__:
        from hrrd.archive import reader

        return getattr(reader, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
