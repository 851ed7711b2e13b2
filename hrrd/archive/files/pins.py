"""Pins: stretches of a process's time that the budgets spare. The daemon's own have a budget and an age."""

from __future__ import annotations

import json
import time
from datetime import datetime

from hrrd.archive.files.folder import Folder, Tree
from hrrd.archive.format import layout
from hrrd.archive.format.body import MalformedError, checked_rows, parse_json
from hrrd.archive.format.window import FOREVER, to_wall_ns

Pins = list[tuple[int, int]]
_MAX_BYTES = 256 << 10
_MAX_AUTOMATIC = 100


def read_pins(folder: Tree, name: str = layout.PINS) -> Pins:
    """Ranges of wall-clock nanoseconds. A file that cannot be understood pins everything, to be safe."""
    try:
        document = parse_json(folder.read(name, _MAX_BYTES))
        return [(first, last) for first, last in checked_rows(document.get("pins"), int, int)]
    except FileNotFoundError:
        return []
    except (OSError, MalformedError):
        return [(0, FOREVER)]


def write_pins(folder: Folder, pins: Pins, name: str = layout.PINS) -> None:
    if pins:
        folder.replace(name, json.dumps({"pins": sorted(set(pins))}).encode() + b"\n", sync=True)
    else:
        folder.unlink(name)


def add_pin(folder: Folder, since: datetime | None, until: datetime | None) -> None:
    """Without `until` it ends now, so that a running process cannot fill the disk."""
    first_ns = max(0, to_wall_ns(since)) if since else 0
    last_ns = min(to_wall_ns(until), FOREVER) if until else time.time_ns()
    write_pins(folder, [*read_pins(folder), (first_ns, last_ns)])


def add_automatic_pin(folder: Folder, first_wall_ns: int, last_wall_ns: int) -> None:
    earlier = read_pins(folder, layout.AUTOMATIC_PINS)[-_MAX_AUTOMATIC:]
    write_pins(folder, [*earlier, (first_wall_ns, last_wall_ns)], layout.AUTOMATIC_PINS)


def is_pinned(pins: Pins, first_wall_ns: int, last_wall_ns: int) -> bool:
    return any(first <= last_wall_ns and first_wall_ns <= last for first, last in pins)
