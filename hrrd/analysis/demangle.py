"""A symbol as its author wrote it."""

from __future__ import annotations

import functools
import re

_MAX_NAME_LENGTH = 4096


@functools.lru_cache(maxsize=16384)
def demangle(name: str) -> str:
    """C++, and Rust in both its schemes. A symbol's version says nothing of what it does, so it is left out."""
    name = re.sub(r"(?<=\w)@@?[A-Z][A-Z0-9_.]*$", "", name)
    if not name.startswith(("_Z", "_R")) or not name.isascii():
        return name
    from multi_demangle import demangle_symbol

    symbol, at, rest = name.partition("@")
    return str(demangle_symbol(symbol))[:_MAX_NAME_LENGTH] + at + rest
