"""Verifies kernels, and writes for each the files that TVM's verifier writes."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from hrrd.iket import IketError
from hrrd.iket.listing import Instructions, disassemble, instructions
from hrrd.iket.rules import INSTRUCTION_BYTES, Problem, check
from hrrd.iket.run import Kernel, Patch, Run

REPORT = "verification.json"
PATCHED_CUBIN = "patched.cubin"
_LISTINGS = ("unpatched.sass", "patched.sass")
_SIGNATURE = ("GLOBALTIMERLO", "ENCODE_EVENT_ID", "STORE_GLOBAL_32", "ADD_WRITE_PTR_64_4")
_MAX_WORKERS = 8


@dataclass
class Verdict:
    """What the verification of one kernel found.

    `folder` holds the kernel's output. `module` is set once the patched cubin could be rebuilt from it.

    `unlisted_bytes` differ between the images, but not within an instruction whose text changed.
    """

    kernel: Kernel
    folder: Path
    module: Path | None = None
    site_count: int | None = None
    unlisted_bytes: int = 0
    problems: list[Problem] = field(default_factory=list)


def withdraw_reports(output: Path) -> None:
    """An earlier pass must not outlive a run that fails, however early."""
    for report in [*output.glob(REPORT), *output.glob(f"pid_*/*/{REPORT}")]:
        report.unlink()


def verify(run: Run, kernels: list[Kernel], output: Path, nvdisasm: str) -> Iterator[Verdict]:
    """In the order given. A single kernel's files go straight into `output`."""
    workers = min(_MAX_WORKERS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(workers) as for_modules, ThreadPoolExecutor(workers) as for_kernels:
        verifier = _Verifier(run, nvdisasm, for_modules)
        folders = [output if len(kernels) == 1 else output / k.folder.name / k.name for k in kernels]
        yield from for_kernels.map(verifier.judge, kernels, folders)


class _Verifier:
    """Judges the kernels of one run."""

    def __init__(self, run: Run, nvdisasm: str, pool: ThreadPoolExecutor) -> None:
        self._run, self._nvdisasm, self._pool = run, nvdisasm, pool
        self._listings: dict[Path, Future[str]] = {}
        self._lock = threading.Lock()

    def judge(self, kernel: Kernel, folder: Path) -> Verdict:
        verdict = Verdict(kernel, folder)
        try:
            patch = self._run.patch(kernel)
            self._judge(verdict, patch)
        except IketError as error:
            verdict.problems.append(Problem(None, str(error)))
        return verdict

    def _judge(self, verdict: Verdict, patch: Patch) -> None:
        folder, name = verdict.folder, verdict.kernel.name
        folder.mkdir(parents=True, exist_ok=True)
        for listing in _LISTINGS:
            (folder / listing).unlink(missing_ok=True)
        (folder / PATCHED_CUBIN).write_bytes(patch.patched_module())
        verdict.module = patch.module_path
        original = self._listing_of(patch.module_path)
        try:
            patched = disassemble(self._nvdisasm, folder / PATCHED_CUBIN)
        finally:
            unpatched = original.result()  # if neither can be read, the patch is not to blame
        for listing, text in zip(_LISTINGS, (unpatched, patched), strict=True):
            (folder / listing).write_text(text, encoding="utf-8")
        before, after = instructions(unpatched, name), instructions(patched, name)
        verdict.site_count, verdict.problems = check(before, after)
        if not verdict.problems:
            verdict.unlisted_bytes = _unlisted_bytes(patch, before, after)
            report = _report(verdict, patch, unpatched, patched)
            (folder / REPORT).write_text(json.dumps(report, indent=2, sort_keys=True) + "\n")

    def _listing_of(self, module: Path) -> Future[str]:
        """Kernels share modules, and nvdisasm takes most of a second even for the smallest."""
        with self._lock:
            if module not in self._listings:
                self._listings[module] = self._pool.submit(disassemble, self._nvdisasm, module)
            return self._listings[module]


def _unlisted_bytes(patch: Patch, before: Instructions, after: Instructions) -> int:
    expected = bytearray(patch.unpatched_image)
    for address in before:
        if before[address] != after[address]:
            place = slice(patch.image_offset + address, patch.image_offset + address + INSTRUCTION_BYTES)
            expected[place] = patch.patched_image[place]
    return 0 if expected == patch.patched_image else sum(map(int.__ne__, expected, patch.patched_image))


def _report(verdict: Verdict, patch: Patch, unpatched_listing: str, patched_listing: str) -> dict[str, object]:
    hashed = {
        "tracker_cubin": patch.module,
        "unpatched_kernel": patch.unpatched_image,
        "patched_kernel": patch.patched_image,
        "unpatched_disassembly": unpatched_listing.encode(),
        "patched_disassembly": patched_listing.encode(),
    }
    return {
        "schema_version": 1,
        "kernel": verdict.kernel.name,
        "site_count": verdict.site_count,
        "driver_patch_offset": patch.image_offset,
        "cubin_code_offset": patch.module_offset,
        "normalized_signature": _SIGNATURE,
        "sha256": {key: hashlib.sha256(data).hexdigest() for key, data in hashed.items()},
    }
