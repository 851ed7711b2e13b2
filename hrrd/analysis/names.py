"""Function names for people. The archive keeps them mangled, which is a third of the size."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable

from hrrd.archive.segment import Place


@functools.cache
def _demangler() -> Callable[[str], str | None]:
    try:
        import pycxxfilt  # not available for Python 3.10
    except ImportError:
        return _system_demangler()
    demangle: Callable[[str], str | None] = pycxxfilt.demangle
    return demangle


def _system_demangler() -> Callable[[str], str | None]:
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return lambda _: None
    function.restype = ctypes.c_void_p
    free = ctypes.CDLL(None).free

    def demangle(name: str) -> str | None:
        pointer = function(name.encode(), None, None, None)
        text = ctypes.string_at(pointer).decode(errors="backslashreplace") if pointer else None
        free(ctypes.c_void_p(pointer))
        return text

    return demangle


@functools.lru_cache(maxsize=4096)
def demangle(name: str) -> str:
    if not name.startswith(("_Z", "_R")) or not name.isascii():
        return name
    try:
        return _demangler()(name) or name
    except ValueError:
        return name


def module_name(path: str) -> str:
    return os.path.basename(path) or path


def function_name(place: Place) -> str:
    """Code without a symbol reads `module+offset`, at the start of its function where that is known."""
    if place.function and place.function.name:
        return demangle(place.function.name)
    module, offset = module_name(place.module.path), (place.function or place).offset
    return module if module.startswith("[") and not offset else f"{module}+{offset:#x}"
