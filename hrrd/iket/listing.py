"""Runs nvdisasm, and reads a kernel's instructions from what it prints."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from hrrd.iket import IketError

Instructions = dict[int, str]

_TIMEOUT_S = 1800
_INSTRUCTION = re.compile(r"^[ \t]*/\*([0-9a-f]+)\*/([^;\n]*);", re.MULTILINE)


def find_nvdisasm(named: str | None) -> str:
    if named is not None:
        if found := shutil.which(named):
            return found
        raise IketError(f"--nvdisasm {named} is not a program")
    in_packages = (str(path) for entry in sys.path if entry for path in Path(entry).glob("nvidia/*/bin/nvdisasm"))
    in_toolkit = os.path.join(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin/nvdisasm")
    if found := next(filter(None, map(shutil.which, ["nvdisasm", *in_packages, in_toolkit])), None):
        return found
    raise IketError("nvdisasm was not found; run pip install 'hrrd[iket]', or name it with --nvdisasm")


def disassemble(nvdisasm: str, cubin: Path) -> str:
    command = [nvdisasm, "-c", os.path.abspath(cubin)]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise IketError(f"nvdisasm did not finish {cubin} in {_TIMEOUT_S} s") from None
    if done.returncode:
        lines = [" ".join(line.split()) for line in done.stderr.splitlines() if line.strip() and "warning" not in line]
        raise IketError(f"nvdisasm cannot read {cubin}: {'; '.join(lines[:3]) or f'exit status {done.returncode}'}")
    return done.stdout


def instructions(listing: str, kernel: str) -> Instructions:
    """By address, with runs of blanks made single."""
    _, label, rest = listing.partition(f"\n.text.{kernel}:\n")
    if not label:
        raise IketError(f"the module that holds the kernel's code has no section .text.{kernel}")
    section = rest.partition("\n//----------")[0]
    return {int(address, 16): " ".join(text.split()) for address, text in _INSTRUCTION.findall(section)}
