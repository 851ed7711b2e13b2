"""Finds in a CPython binary, stripped or not, its version, its runtime state, its evaluator and its collector."""

from __future__ import annotations

from collections import Counter

from hrrd.stacks.elf.file import SHT_DYNSYM, SHT_SYMTAB, Elf
from hrrd.stacks.elf.symbols import SymbolEntry, symbols_containing
from hrrd.stacks.unwind.code import Binary
from hrrd.stacks.unwind.machines import CALL_BYTES, Machine

EVALUATOR, COLLECTOR = "_PyEval_EvalFrameDefault", "gc_collect_main"
_FRAME_POPPERS = ("_PyEval_FrameClearAndPop", "_PyEvalFrameClearAndPop")  # since 3.13, and before
_WANTED = (EVALUATOR, "Py_Version", "Py_NewRef", "PyGC_Collect", *_FRAME_POPPERS)
_PYTHON_3_10 = 0x030A00F0
_MAX_EVALUATOR_BYTES = 1 << 20
_MAX_JUMP_TARGETS = 20_000
_MIN_JUMPS_TO_PART = 4
_TAIL_CALLING_BYTES = 8 << 10
_WRAPPER_BYTES = 640
_MAX_WRAPPERS = 32


class PythonBinary:
    """Addresses are those that the file states.

    `evaluator_starts` are where the evaluator's parts start: compilers move its seldom-used code elsewhere.
    `is_tail_calling` says that the evaluator only calls its first instruction, each being a function of its own.
    `frame_poppers` are the functions that free the locals of a frame that has returned, if they have a symbol.
    """

    size_bytes = 1000

    def __init__(self, binary: Binary, machine: Machine) -> None:
        elf = binary.elf
        symbols = _symbols(elf, SHT_SYMTAB) | _symbols(elf, SHT_DYNSYM)
        runtime, evaluator = elf.section(b".PyRuntime"), symbols.get(EVALUATOR)
        self.runtime = runtime.address if runtime else 0
        self.version = _PYTHON_3_10 if "Py_NewRef" in symbols else 0  # Py_Version came with 3.11
        if version := symbols.get("Py_Version"):
            self.version = int.from_bytes(elf.read_address(version.value, 4), "little")
        self.evaluator_starts = frozenset(_parts(binary, machine, evaluator) if evaluator else ())
        self.is_tail_calling = (
            evaluator is not None and self.version >= 0x030E0000 and evaluator.size < _TAIL_CALLING_BYTES
        )
        self.frame_poppers = frozenset(symbols[name].value for name in _FRAME_POPPERS if name in symbols)
        collect = symbols.get("PyGC_Collect")
        self._collector = _collector(binary, machine, collect.value) if collect else None

    def name_of(self, start: int) -> str | None:
        """For a function that has no symbol."""
        return (
            f"{EVALUATOR}.cold" if start in self.evaluator_starts else COLLECTOR if start == self._collector else None
        )


def _symbols(elf: Elf, table_type: int) -> dict[str, SymbolEntry]:
    return {entry.name: entry for entry in symbols_containing(elf, table_type, b"Py") if entry.name in _WANTED}


def _parts(binary: Binary, machine: Machine, evaluator: SymbolEntry) -> list[int]:
    """A stripped binary has no symbol for the cold part. It is the function that the hot one jumps into all over."""
    elf, frames = binary
    code = elf.read_address(evaluator.value, min(evaluator.size, _MAX_EVALUATOR_BYTES))
    targets = set(machine.jump_targets(code, evaluator.value))
    outside = [target for target in targets if not 0 <= target - evaluator.value < evaluator.size]
    jumps = Counter(frames.start_of(elf, target) for target in outside[:_MAX_JUMP_TARGETS])
    return [evaluator.value, *(start for start, count in jumps.items() if start and count >= _MIN_JUMPS_TO_PART)]


def _collector(binary: Binary, machine: Machine, exported: int) -> int | None:
    """The garbage collector is by far the largest function that `PyGC_Collect` calls, itself or through a wrapper."""
    elf, frames = binary

    def callees(function: range) -> set[range]:
        code = elf.read_address(function.start - CALL_BYTES, CALL_BYTES + min(len(function), _WRAPPER_BYTES))
        calls = (
            machine.call_target(code[end - CALL_BYTES : end], function.start - CALL_BYTES + end)
            for end in range(CALL_BYTES, len(code) + 1)
        )
        targets = {*calls, *machine.jump_targets(code[CALL_BYTES:], function.start)}
        return {found for at in targets if at and (found := frames.function_around(elf, at)) and found.start == at}

    called = callees(frames.function_around(elf, exported) or range(exported, exported))
    if all(len(function) <= _WRAPPER_BYTES for function in called):
        called = {callee for wrapper in list(called)[:_MAX_WRAPPERS] for callee in callees(wrapper)}
    return max(called, key=len).start if called else None
