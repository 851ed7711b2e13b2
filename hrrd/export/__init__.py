"""An archive in the formats of other tools. Each is a module of its name, with a function `write(query, file)`."""

from __future__ import annotations

from typing import NamedTuple


class ExportFormat(NamedTuple):
    """What the command must know of a format before it imports its module."""

    suffixes: tuple[str, ...]
    takes_weight: bool = True
    """Whether `write` has the keyword `weight`."""
    is_text: bool = False
    """Whether it may go to a terminal."""


FORMATS = {
    "html": ExportFormat((".html", ".htm")),
    "folded": ExportFormat((".folded", ".collapsed"), is_text=True),
    "pprof": ExportFormat((".pprof", ".pb.gz")),
    "perfetto": ExportFormat((".pftrace", ".perfetto-trace"), takes_weight=False),
    "parquet": ExportFormat((".parquet",), takes_weight=False),
}
