"""Text for a terminal: tables, quantities, and names that stay harmless."""

from __future__ import annotations

import shutil
import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence

from hrrd.printable import printable
from hrrd.quantities import plural

_BARS = "▁▂▃▄▅▆▇█"


def screen_size(columns: int = 80, rows: int = 24) -> tuple[int, int]:
    """The terminal's, or else those given. A serial console says 0, which Python 3.10 passes on."""
    found = shutil.get_terminal_size((columns, rows))  # noqa: TID251
    return found.columns or columns, found.lines or rows


def width_of(text: str) -> int:
    """In a terminal's cells."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text if not unicodedata.combining(c))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str, indent: str = "") -> list[str]:
    """The lines of a table. `align` holds `<` or `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]
    columns = list(zip(align, widths, strict=True))
    return [
        indent
        + "  ".join(
            f"{c:{side}{width + len(c) - width_of(c)}}" for c, (side, width) in zip(row, columns, strict=True)
        ).rstrip()
        for row in cells
    ]


def more(count: int, noun: str) -> list[str]:
    """A line for what a table leaves out, if anything."""
    return [f"  ... and {plural(count, f'more {noun}')}"] if count > 0 else []


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}%" if whole else "-"


def sparkline(values: Sequence[float | None], top: float) -> str:
    """A blank is unknown."""
    bars = _BARS if (sys.stdout.encoding or "").lower().startswith("utf") else "_.,-=+*#"

    def bar(value: float) -> str:
        share = min(1, max(0, value / top)) if top else 0
        return bars[round(share * (len(bars) - 1))]

    return "".join(" " if value is None else bar(value) for value in values)


def print_lines(lines: Iterable[str]) -> None:
    """What the terminal's encoding lacks is spelt out."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))


class Progress:
    """One line on standard error, if that is a terminal and the work has taken more than half a second."""

    def __init__(self) -> None:
        self._due = time.monotonic() + 0.5 if sys.stderr and sys.stderr.isatty() else float("inf")
        self._is_shown = False

    def show(self, done: float) -> None:
        if time.monotonic() >= self._due:
            print(f"\rReading the archive: {done:4.0%}", end="", file=sys.stderr, flush=True)
            self._due, self._is_shown = time.monotonic() + 0.1, True

    def clear(self) -> None:
        if self._is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_shown = False
