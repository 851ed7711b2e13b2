"""Reads the name that Python's `threading` has for a thread. From 3.14 it tells the kernel, and this is not needed.

The structures are those of CPython's Include/internal/pycore_dict.h and pycore_object.h.
"""

from __future__ import annotations

from hrrd.stacks.python.objects import ObjectReader
from hrrd.stacks.python.thread_states import LiveFrame

MAX_NAME_CHARACTERS = 64
_MAX_ATTRIBUTES = 128
_DICT_VALUES = 40
_MANAGED_DICT, _MANAGED_VALUES_311, _INLINE_VALUES_313 = -24, -32, 16


def thread_name(objects: ObjectReader, outermost: LiveFrame) -> str | None:
    """A thread of `threading` starts in `Thread._bootstrap`, whose `self` has the attribute `_name`."""
    function, layout = outermost.code.function, objects.layout
    is_bootstrap = function.name.endswith("_bootstrap") and function.filename.endswith("threading.py")
    if not is_bootstrap or layout.type_shared_keys is None:
        return None
    keys, values = _attributes(objects, objects.memory.read_word(outermost.address + layout.frame_locals))
    for number, (key, value) in enumerate(objects.dict_entries(keys, _MAX_ATTRIBUTES)):
        if (found := objects.text(key)) and found.text == "_name":
            name = objects.text(objects.memory.read_word(values + 8 * number) if values else value)
            return name.text[:MAX_NAME_CHARACTERS] if name else None
    return None


def _attributes(objects: ObjectReader, instance: int) -> tuple[int, int]:
    """The addresses of an instance's keys and of its values. The second is 0 if the values are among the keys."""
    layout, word = objects.layout, objects.memory.read_word
    kind = word(instance + layout.object_type)
    dictionary = word(instance + (word(kind + (layout.type_dict_offset or 0)) if layout.minor == 10 else _MANAGED_DICT))
    if dictionary and not dictionary & 1:
        keys, values = word(dictionary + layout.dict_keys), word(dictionary + _DICT_VALUES)
    else:
        keys = word(kind + (layout.type_shared_keys or 0))
        values = {11: word(instance + _MANAGED_VALUES_311), 12: dictionary + 1}.get(
            layout.minor, instance + _INLINE_VALUES_313
        )
    return keys, values and values + (8 if layout.minor >= 13 else 0)
