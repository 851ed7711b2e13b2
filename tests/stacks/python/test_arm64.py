"""Python frames of an arm64 interpreter, which runs under QEMU's user mode at the addresses that it believes in."""

import functools
import os
import signal
import subprocess
import time
from array import array
from pathlib import Path

import pytest

from hrrd.config.capture import CaptureOptions
from hrrd.stacks.elf.debugfiles import open_elf
from hrrd.stacks.protocol import Region
from hrrd.stacks.python.resolver import Origin, PythonQuery, PythonResolver
from hrrd.stacks.unwind.code import Binary, Code
from hrrd.stacks.unwind.eh_frame import FrameTable
from hrrd.stacks.unwind.evaluator_frames import EvaluatorFrames
from hrrd.stacks.unwind.machines import ARM64
from hrrd.stacks.unwind.python_binary import PythonBinary
from hrrd.stacks.unwind.walk import unwind
from tests.programs import SOURCE
from tests.stacks.python import oracle
from tests.support import require, require_program

PREFIX, LIBC = "/opt/hrrd-python-arm64", "/usr/aarch64-linux-gnu"


def code_of(pid):
    lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    code = Code(ARM64, functools.cache(lambda path: Binary(elf := open_elf(os.fsencode(path)), FrameTable(elf))))
    code.set_regions(
        [
            Region(*(int(number, 16) for number in (*span.split("-"), offset)), path)
            for span, _, offset, *_, path in lines
            if path.startswith((PREFIX, LIBC))
        ]
    )
    return code


def pairs(guest, batches):
    target, code, resolver, truth = oracle.target_of(guest.pid), code_of(guest.pid), PythonResolver(), None
    evaluators = EvaluatorFrames(code, functools.cache(lambda binary: PythonBinary(binary, ARM64)))
    for _ in range(batches):
        queries, true = {}, {}
        for number in range(oracle.BATCH):
            time.sleep(0.003)
            guest.send_signal(signal.SIGPROF)
            registers = array("Q", os.read(guest.stdout.fileno(), 33 * 8))
            words = memoryview(target.memory.read(registers[ARM64.sp], CaptureOptions.stack_bytes)).cast("Q")
            sample = evaluators.find(unwind(code, registers, words), registers, words)
            queries[number] = PythonQuery(Origin(target, guest.pid, time.monotonic_ns()), sample)
            true[number] = truth and truth.frames(registers[ARM64.sp])
            guest.stdin.write("\n")
        for number, answer in resolver.resolve(queries, is_hurried=False).items():
            if true[number]:
                yield [frame for insertion in answer.insertions for frame in insertion.frames], true[number]
        truth = truth or oracle.Truth(guest.pid, target.interpreter)


@pytest.mark.slow
def test_most_chains_are_exact_and_few_are_wrong(tmp_path, spawn):
    require(Path(PREFIX).exists(), "needs a Python for arm64, which .ci/install-base installs")
    source, sampler = Path(__file__).with_name("arm64_sampler.c"), tmp_path / "sampler.so"
    subprocess.run([require_program("aarch64-linux-gnu-gcc"), "-shared", "-fPIC", source, "-o", sampler], check=True)
    qemu = [require_program("qemu-aarch64"), "-L", LIBC, "-E", f"LD_PRELOAD={sampler}"]
    guest = spawn(*qemu, f"{PREFIX}/bin/python3", SOURCE.with_name("mixed.py"), ready=True)
    shares = oracle.shares(pairs(guest, 100))
    assert shares["right"] > 0.85 and shares["wrong"] < 0.05 and shares["line"] > 0.85, shares
