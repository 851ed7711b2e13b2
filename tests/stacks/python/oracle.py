"""Judges Python frames against the truth.

A child is stopped with ptrace at random moments. Its registers and stack are then a sample, and its frames, read
while it stands still, are what the sample should give. The samples go through the recorder's own unwinder in batches,
while the child runs on, so all that hrrd learns comes from its usual reads of a running process.
"""

import contextlib
import ctypes
import os
import random
import re
import time
from array import array
from collections import Counter

from hrrd.config.capture import CaptureOptions
from hrrd.host.memory import ProcessMemory
from hrrd.host.procfs import Procfs
from hrrd.records import PYTHON_GAP, PYTHON_MODULE, StackEnd
from hrrd.stacks.client.maps import AddressSpace, MappedFiles
from hrrd.stacks.client.unwinder import Unwinder
from hrrd.stacks.python.code_index import CodeIndex
from hrrd.stacks.python.objects import ObjectReader
from hrrd.stacks.python.resolver import Origin, PythonTarget
from hrrd.stacks.python.thread_states import ThreadStates
from hrrd.stacks.unwind.machines import ARM64, NATIVE

PTRACE_CONT, PTRACE_DETACH, PTRACE_GETREGSET, PTRACE_SEIZE, PTRACE_INTERRUPT = 7, 17, 0x4204, 0x4206, 0x4207
NT_PRSTATUS = 1
# Where `struct user_regs_struct` has the registers of a sample.
REGISTER_PLACES = range(33) if NATIVE is ARM64 else (10, 5, 11, 12, 13, 14, 4, 19, 16, 9, 8, 7, 6, 3, 2, 1, 0)
BATCH = 10  # as many as `record` has for a busy thread in one of its steps

libc = ctypes.CDLL(None, use_errno=True)


def ptrace(request, pid, address=0, data=0):
    assert libc.ptrace(request, pid, ctypes.c_void_p(address), ctypes.c_void_p(data)) == 0, ctypes.get_errno()


@contextlib.contextmanager
def stopped(pid):
    """Gives the registers."""
    ptrace(PTRACE_SEIZE, pid)
    ptrace(PTRACE_INTERRUPT, pid)
    os.waitpid(pid, 0)
    saved = array("Q", [0] * 34)
    vector = array("Q", (saved.buffer_info()[0], 8 * len(saved)))
    ptrace(PTRACE_GETREGSET, pid, NT_PRSTATUS, vector.buffer_info()[0])
    yield array("Q", [saved[place] for place in REGISTER_PLACES])
    ptrace(PTRACE_DETACH, pid)


class Truth:
    """Reads a stopped process's frames, and shares nothing with the reader that is judged."""

    def __init__(self, pid, interpreter):
        objects = ObjectReader(ProcessMemory(pid), interpreter.layout)
        self.codes = CodeIndex(objects, {})
        self.threads = ThreadStates(objects, self.codes, interpreter.runtime.address)
        self.threads.refresh()

    def frames(self, stack_pointer):
        self.codes.start_round(0)
        frames = reversed(self.threads.frames(self.threads.of_stack(stack_pointer)[0]))
        shown = (frame for frame in frames if frame.code.function.filename != "__init__")
        return [frame.code.function.frame(frame.code.line_at(frame.offset)) for frame in shown]


def target_of(pid):
    return PythonTarget(ProcessMemory(pid), 0, None)


def pairs(target, count):
    """For each of so many samples, the Python frames that hrrd gives and the true ones.

    The first is None if the stack is cut short before it reaches the interpreter.
    """
    pid = target.memory.pid
    memory, space = ProcessMemory(pid), AddressSpace(MappedFiles(kernel_names=False), pid)
    for mapping in Procfs().executable_mappings(pid):
        space.add(mapping)
    truth, chance = None, random.Random(0)
    with contextlib.closing(Unwinder()) as unwinder:
        while count > 0:
            for _ in range(BATCH if truth else 1):
                time.sleep(chance.uniform(0.0005, 0.003))
                with stopped(pid) as registers:
                    stack_pointer = registers[NATIVE.places[0]]
                    copy = registers.tobytes() + bytes(8) + memory.read(stack_pointer, CaptureOptions.stack_bytes)
                    frames = truth and truth.frames(stack_pointer)
                assert unwinder.submit(frames, space.mappings, b"", copy, Origin(target, pid, time.monotonic_ns()))
            for frames, stack, _ in unwinder.take(60):
                if frames:
                    count -= 1
                    given = [frame for frame in stack.frames if frame.module.path == PYTHON_MODULE]
                    yield (given if given or stack.end is not StackEnd.CUT_SHORT else None), frames
            assert not target.problem, target.problem
            truth = truth or (target.interpreter and Truth(pid, target.interpreter))


def verdict(given, true):
    """A gap may stand for any frames, but those around it must be right."""
    given_names, true_names = ([frame.function.name for frame in frames] for frames in (given, true))
    if given_names == true_names:
        return "right"
    pattern = "".join("(?:.*\n)*?" if name == PYTHON_GAP else re.escape(name + "\n") for name in given_names)
    return "gap" if re.fullmatch(pattern, "".join(name + "\n" for name in true_names)) else "wrong"


def judge(pid, count):
    return shares(pairs(target_of(pid), count))


def shares(judged_pairs):
    """The shares of samples whose chain of functions is right, has a gap or is wrong, and whose first line is right.

    Those that are cut short before the interpreter are apart, as under MKL's AVX-512 kernels with their large buffers.
    """
    counts, cut_short = Counter(right=0, gap=0, wrong=0, line=0), 0
    for given, true in judged_pairs:
        if given is None:
            cut_short += 1
            continue
        counts[verdict(given, true)] += 1
        counts["line"] += bool(given) and (given[0].function, given[0].offset) == (true[0].function, true[0].offset)
    total = counts["right"] + counts["gap"] + counts["wrong"]
    return {name: number / total for name, number in counts.items()} | {"cut short": cut_short / (total + cut_short)}
