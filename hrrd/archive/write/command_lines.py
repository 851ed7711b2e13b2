"""Stores a process's command line, which a program that shows its progress there changes all the time."""

from __future__ import annotations

import contextlib
import time

from hrrd.archive.files import blobs
from hrrd.archive.files.folder import Folder
from hrrd.host.allowance import Allowance

_REWRITE_EVERY_S = 60
_QUICK_REWRITES = 3  # a shell script's execs come in a row
_READERS_PATIENCE_S = 10.0


class CommandLineBlobs:
    """Keeps the blobs of the first command line and of the latest, `name`. No failure here stops the capture."""

    def __init__(self, folder: Folder, name: str | None) -> None:
        self.name = name
        self.is_intact = True
        self._folder = folder
        self._first: str | None = None
        self._stored: bytes | None = None
        self._sweep_at_s: float | None = None
        self._rewrites = Allowance(1 / _REWRITE_EVERY_S, 1 + _QUICK_REWRITES)

    def store(self, command_line: bytes | None, *, is_last: bool) -> None:
        """Does nothing if the line is the same, or has been changing too often."""
        if not command_line or command_line == self._stored or not (is_last or self._rewrites.left >= 1):
            return
        self._rewrites.spend(1)
        name = blobs.blob_hash(command_line)
        self._first = self._first or next(iter(blobs.blobs_by_age(self._folder)), name)
        self._remove_all_but(self.name)
        self._stored, self.name = command_line, name
        self._sweep_at_s = time.monotonic() + _READERS_PATIENCE_S
        try:
            self.is_intact &= blobs.write_blob(self._folder, name, command_line)
        except OSError:
            self.is_intact = False

    def sweep(self, *, is_last: bool) -> None:
        """Remove the replaced blobs, once a reader that has just seen an older name has had its time."""
        if self._sweep_at_s is not None and (is_last or time.monotonic() >= self._sweep_at_s):
            self._sweep_at_s = None
            self._remove_all_but(self.name)

    def _remove_all_but(self, kept: str | None) -> None:
        """Before this writer has stored one, the folder's description may name any."""
        if self._stored:
            for name in set(blobs.blobs_by_age(self._folder)) - {self._first, kept}:
                with contextlib.suppress(OSError):
                    blobs.remove_blob(self._folder, name)
