"""Text for a terminal: tables, quantities, and names that stay harmless."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that a process's name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str, indent: str = "") -> list[str]:
    """The lines of a table. `align` holds `<` or `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    columns = list(zip(align, widths, strict=True))
    return [
        indent + "  ".join(f"{c:{side}{width}}" for c, (side, width) in zip(row, columns, strict=True)).rstrip()
        for row in cells
    ]


def duration(ns: float) -> str:
    for unit, size, start in (("d", 86400e9, 2), ("h", 3600e9, 2), ("min", 60e9, 10), ("s", 1e9, 1)):
        if ns >= size * start:
            return f"{ns / size:.2f} {unit}" if unit == "s" else f"{ns / size:.1f} {unit}"
    return f"{ns / 1e6:.1f} ms"


def size(count: float) -> str:
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count:.0f} B"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")
