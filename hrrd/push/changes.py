"""Finds the process folders that have changed, without opening the thousands that have not."""

from __future__ import annotations

import os
import stat

from hrrd.archive.files.folder import Folder
from hrrd.archive.format import layout

_Signature = tuple[int, int]


class FolderChanges:
    """Watches a base folder. A finished process's folder changes whenever a writer takes it up again."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._known: dict[str, tuple[_Signature, int | None]] = {}
        """Each folder's signature and, unless it is finished, the size of its current segment."""

    def take(self) -> list[str] | None:
        """The folders' names. None if this is no base folder, or on the first call. Raises OSError."""
        if not os.path.isdir(self._path):
            return None
        before, now = self._known, {}
        with Folder.open(self._path) as base:
            for name in base.names():
                is_process = name in before or layout.pid_of_folder(name) is not None
                if is_process and (found := base.stat(name)) and stat.S_ISDIR(found.st_mode):
                    signature = (found.st_ino, found.st_ctime_ns)
                    is_at_rest = before.get(name) == (signature, None)
                    now[name] = (signature, None if is_at_rest else _size_if_unfinished(base, name))
        self._known = now
        return [name for name, state in now.items() if state != before.get(name)] if before else None

    def forget(self) -> None:
        self._known = {}


def _size_if_unfinished(base: Folder, name: str) -> int | None:
    """In HRR's own archive, hrrd's files lie a level deeper, and come without a change of the folder above."""
    if base.has(f"{name}/{layout.INSIDE_HRR}"):
        name = f"{name}/{layout.INSIDE_HRR}"
    elif base.has(f"{name}/{layout.MANIFEST}") and not base.has(f"{name}/{layout.ACTIVE}"):
        return None
    try:
        return found.st_size if (found := base.stat(f"{name}/{layout.EVENTS}")) else 0
    except OSError:  # reading it will tell why
        return 0
