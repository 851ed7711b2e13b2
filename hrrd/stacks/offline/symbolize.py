"""Names and source lines after the capture, from folders of binaries or debug files, and from debuginfod.

A file is used only if its build id is the module's: a name or a path proves nothing.
"""

from __future__ import annotations

import functools
import itertools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hrrd.errors import UsageError
from hrrd.records import Function, Module
from hrrd.stacks.elf.debugfiles import SymbolFinder, build_id_path, open_elf
from hrrd.stacks.elf.file import Elf, address_of
from hrrd.stacks.elf.symbols import name_offset
from hrrd.stacks.offline.debuginfod import Debuginfod
from hrrd.stacks.offline.lines import source_lines

log = logging.getLogger(__name__)

_MAX_SEARCHED_FILES = 200_000
_BUILD_ID = re.compile("[0-9a-f]{4,128}")


class Symbolizer:
    """Names frames after the recording, from folders of symbols and from debuginfod.

    Raises UsageError for a folder that is not there, or a URL that is not one.
    """

    def __init__(self, folders: Sequence[str | os.PathLike[str]] = (), debuginfod_urls: Sequence[str] = ()) -> None:
        self._folders = [os.fsencode(folder) for folder in folders]
        for folder in folders:
            if not os.path.exists(folder):
                raise UsageError(f"there is no folder {os.fspath(folder)!r} to take symbols from")
        self._debuginfod = Debuginfod(debuginfod_urls)
        self._finder = SymbolFinder()

    def resolve(self, module: Module, offsets: list[int]) -> list[tuple[Function, str | None] | None]:
        """For each file offset, its function and its `file:line`; None where no name was found."""
        files = self._files(module) if module.build_id and _BUILD_ID.fullmatch(module.build_id) else []
        if not files:
            return [None] * len(offsets)
        # A binary is surer of its own layout than its debug file is.
        segments = max((elf for _, elf in files), key=lambda elf: bool(elf.section(b".text"))).original_segments()
        sources = [symbols for _, elf in files for symbols in self._finder.best(elf)]
        sources.sort(key=lambda symbols: not symbols.table.is_full)
        functions = [name_offset(offset, segments, sources, lambda _: None) for offset in offsets]
        lines: list[str | None] = [None] * len(offsets)
        if path := next((path for path, elf in files if _has_lines(elf)), None):
            lines = source_lines(path, [address_of(segments, offset) or 0 for offset in offsets])
        return [(function, line) if function.name else None for function, line in zip(functions, lines, strict=True)]

    def _files(self, module: Module) -> list[tuple[bytes, Elf]]:
        files = []
        for path in self._candidates(module):
            if (elf := open_elf(path)) and elf.build_id == module.build_id:
                files.append((path, elf))
                if _has_lines(elf):
                    break
        return files

    def _candidates(self, module: Module) -> Iterator[bytes]:
        assert module.build_id
        path = module.path.encode("utf-8", "replace")
        for folder in self._folders:
            for place in (path, os.path.basename(path), build_id_path(module.build_id)):
                yield b"%s/%s" % (folder, place)
            yield b"%s/usr/lib/debug/%s" % (folder, build_id_path(module.build_id))
        yield from self._by_build_id.get(module.build_id, [])[:8]
        if fetched := self._debuginfod.fetch(module.build_id):
            yield bytes(fetched)

    @functools.cached_property
    def _by_build_id(self) -> dict[str | None, list[bytes]]:
        found = defaultdict(list)
        for folder in self._folders:
            paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
            for path in itertools.chain([folder], itertools.islice(paths, _MAX_SEARCHED_FILES)):
                if elf := open_elf(path):
                    found[elf.build_id].append(path)
            if next(paths, None):
                log.warning("Only %d files of %r were searched for symbols", _MAX_SEARCHED_FILES, os.fsdecode(folder))
        return found


def _has_lines(elf: Elf) -> bool:
    return bool(elf.section(b".debug_line") or elf.section(b".zdebug_line"))
