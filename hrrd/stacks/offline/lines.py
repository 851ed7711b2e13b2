"""Source lines from DWARF, by way of an addr2line program."""

from __future__ import annotations

import functools
import logging
import os
import re
import resource
import shutil
import subprocess

from hrrd.host.files import to_text

log = logging.getLogger(__name__)

_PROGRAMS = ("llvm-addr2line", "addr2line", "eu-addr2line")
_TIMEOUT_S = 120
_MEMORY_LIMIT = 8 << 30
_LINE = re.compile(r"([^?].{0,4095}?:[1-9]\d*)(?::\d+)?(?: \(discriminator \d+\))?")


@functools.cache
def _program() -> str | None:
    found = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if found is None:
        log.warning("Source lines need addr2line; install binutils, elfutils or llvm")
    return found


def source_lines(path: bytes, addresses: list[int]) -> list[str | None]:
    """`file:line` for each address that has one."""
    unknown: list[str | None] = [None] * len(addresses)
    if not addresses or (program := _program()) is None:
        return unknown
    # Without that variable, the program asks no server of its own accord.
    environment = {name: value for name, value in os.environ.items() if name != "DEBUGINFOD_URLS"}
    try:
        done = subprocess.run(
            [program, "-e", os.path.abspath(path)],
            input=b"".join(b"%#x\n" % address for address in addresses),
            capture_output=True,
            timeout=_TIMEOUT_S,
            env=environment,
            preexec_fn=_limit_memory,
        )
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("No source lines from %r: %s", to_text(path), error)
        return unknown
    lines = to_text(done.stdout).split("\n")[:-1]
    if len(lines) != len(addresses):
        log.warning("No source lines from %r: %s could not read it", to_text(path), os.path.basename(program))
        return unknown
    return [match[1] if (match := _LINE.fullmatch(line)) else None for line in lines]


def _limit_memory() -> None:
    if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] < _MEMORY_LIMIT:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
