"""Walks a copy of a stack, from the registers of one sample.

Nearly every frame needs only the stack pointer and the frame pointer, so only those are followed. For a rule that
needs more, the frames since the last such one are gone over again with all registers. Across code without rules
the caller is guessed, and a guess is believed only if the walk from there works out.

A register that is not known is 0, as are all but two for a thread that was read while it slept.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hrrd.records import StackEnd
from hrrd.stacks.unwind.cfi import AT_EXPRESSION, AT_OFFSET, IN_REGISTER, IS_EXPRESSION, IS_OFFSET, CfiRule
from hrrd.stacks.unwind.code import Call, Code, Stop, step_of
from hrrd.stacks.unwind.dwarf import WORD_MASK, DwarfError, evaluate

_SCAN_WORDS = 512
_PUSHED_WORDS = 12
_LOCAL_WORDS = 32
_PAGE_BYTES = 4096
_MAX_ATTEMPTS = 24
_MAX_FULL_STEPS = 1024
_MAX_FRAMES_TRIED = 8192
_CONVINCING_FRAMES = 8
_UNKNOWN = -1

Guess = tuple[int, int, int]
"""A caller's return address, the place of its stack pointer in the copy, and its frame pointer."""


class Unwound(NamedTuple):
    """`chain` is the sampled address, and then return addresses. `places` has each one's stack pointer, as the
    number of a word in the copy."""

    chain: list[int]
    end: StackEnd
    places: list[int]


def unwind(code: Code, registers: Sequence[int], words: Sequence[int]) -> Unwound:
    """`words` start at the stack pointer."""
    walk = _Walk(code, registers, words)
    chain = walk.chain
    stop = walk.follow_rules()
    end = StackEnd.COMPLETE
    if stop is Stop.BROKEN and not walk.fp:
        stop = walk.without_frame_pointer()
        end = StackEnd.GUESSED if walk.has_guessed else end
    elif stop is Stop.NO_RULE or (stop is Stop.NOT_CODE and len(chain) == 1):  # as after a call to a null pointer
        stop, end = walk.guess(), StackEnd.GUESSED
    if stop is Stop.NOT_CODE and len(chain) > 1:
        chain.pop()
    chain[0] -= 1
    if stop is not Stop.OUTERMOST:
        end = StackEnd.UNREADABLE if stop is Stop.UNREADABLE else StackEnd.CUT_SHORT
    return Unwound(chain, end, walk.places[: len(chain)])


class _Walk:
    """The state of unwinding one sample, frame by frame.

    `chain` holds return addresses; an address that was interrupted is made one by adding 1.

    `at` is where the last frame's stack pointer is among the words, and `fp` is its frame pointer.
    """

    def __init__(self, code: Code, registers: Sequence[int], words: Sequence[int]) -> None:
        sp_place, fp_place, pc_place = code.machine.places
        self.code, self.words = code, words
        self.chain, self.at, self.fp = [registers[pc_place] + 1], 0, registers[fp_place]
        self.places = [0]
        self._sp, self._sampled = registers[sp_place], registers
        self._known: dict[int, int] | None = None
        self._known_depth = self._interrupted = 1
        self._attempts = self._frames_tried = self._full_steps = 0

    @property
    def has_guessed(self) -> bool:
        return self._attempts > 0

    def follow_rules(self) -> Stop:
        chain, words, at, fp, base = self.chain, self.words, self.at, self.fp, self._sp
        known_step, mask, append = self.code.steps.get, self.code.machine.address_mask, chain.append
        address, add_place = chain[-1], self.places.append
        try:
            while True:
                size, return_slot, fp_slot, rule = known_step(address) or self.code.step(address)
                if size > 0:
                    at += size
                elif size:
                    below, at = at, ((fp - base) >> 3) - size
                    if not below < at < below + (1 << 24):
                        self.at, self.fp = below, fp
                        return Stop.BROKEN
                else:
                    self.at, self.fp = at, fp
                    if isinstance(rule, CfiRule):
                        if stop := self._full_step():
                            return stop
                        at, fp, address = self.at, self.fp, chain[-1]
                    elif rule is not Stop.NO_RULE or not self._learn_trampoline():
                        return rule
                    continue
                if fp_slot:
                    fp = words[at - fp_slot]
                address = words[at - return_slot] & mask
                append(address)
                add_place(at)
        except IndexError:
            return Stop.END_OF_COPY

    def _learn_trampoline(self) -> bool:
        """CPython's perf trampolines are anonymous code that calls the interpreter with two words on the stack."""
        chain, code = self.chain, self.code
        region = code.region(chain[-1])
        if len(chain) == self._interrupted or region is None or region.where or not code.is_in_python(chain[-2]):
            return False
        caller = self.words[self.at + 1] & code.machine.address_mask
        if not (code.is_in_python(caller) and code.call_before(caller)):
            return False
        rule = code.machine.trampoline_rules[self.fp == self._sp + 8 * self.at]
        code.steps[chain[-1]] = step_of(rule, code.machine)
        return True

    def _load(self, address: int) -> int:
        place, odd = divmod(address - self._sp, 8)
        if place < 0 or odd:
            raise DwarfError("not on this stack")
        return self.words[place]

    def _full_step(self) -> Stop | None:
        """Raises IndexError at the end of the copy."""
        chain, machine = self.chain, self.code.machine
        registers = self._known or dict(zip(machine.sampled, self._sampled, strict=True))
        try:
            for address in chain[self._known_depth - 1 :]:
                rule = self.code.step(address)[3]
                self._full_steps += 1
                if isinstance(rule, Stop) or self._full_steps > _MAX_FULL_STEPS:
                    return Stop.BROKEN
                registers = self._caller_of(registers, rule)
        except (KeyError, DwarfError):
            return Stop.BROKEN
        assert isinstance(rule, CfiRule)
        at, odd = divmod(registers[machine.sp] - self._sp, 8)
        pc = registers[machine.pc]
        chain.append(pc + 1 if rule.is_signal_frame else pc)
        self.places.append(at)
        # Only an interrupted function can have no frame at all. A signal may have come from another stack.
        was_interrupted = len(chain) - 1 == self._interrupted
        lowest = self.at if was_interrupted else self.at + 1
        if odd or not lowest <= at <= len(self.words):
            if not rule.is_signal_frame and at <= self.at:
                chain.pop()
                self.places.pop()
            return Stop.BROKEN if at <= self.at or odd else Stop.END_OF_COPY
        self.at, self.fp = at, registers.get(machine.fp, _UNKNOWN)
        self._known, self._known_depth = registers, len(chain)
        if rule.is_signal_frame:
            self._interrupted = len(chain)
        return None

    def _caller_of(self, registers: dict[int, int], rule: CfiRule) -> dict[int, int]:
        machine, load = self.code.machine, self._load
        if rule.cfa_expression:
            cfa = evaluate(rule.cfa_expression, registers, load)
        else:
            cfa = registers[rule.cfa_register] + rule.cfa_offset & WORD_MASK
        caller, sp = registers.copy(), registers[machine.sp]
        caller[machine.sp] = cfa
        for register, (kind, number, expression) in rule.saved:
            try:
                if kind in (AT_OFFSET, AT_EXPRESSION):
                    place = cfa + number if kind == AT_OFFSET else evaluate(expression, registers, load, cfa)
                    if place >= sp:  # else an epilogue has restored the register already
                        caller[register] = load(place)
                elif kind == IS_OFFSET:
                    caller[register] = cfa + number & WORD_MASK
                elif kind == IS_EXPRESSION:
                    caller[register] = evaluate(expression, registers, load, cfa)
                elif kind == IN_REGISTER:
                    caller[register] = registers[number]
                else:
                    caller.pop(register, None)
            except (LookupError, DwarfError):
                if register == rule.return_register:
                    raise
                caller.pop(register, None)
        caller[machine.pc] = caller[rule.return_register] & machine.address_mask
        return caller

    def without_frame_pointer(self) -> Stop:
        """Get past the last frame, whose rule needs that. Its size is in its prologue, unless it has grown since."""
        depth, at = len(self.chain), self.at
        size, return_slot, fp_slot, rule = self.code.step(self.chain[-1])
        if size < 0 and fp_slot and isinstance(rule, CfiRule):
            saved = max(-offset // 8 for _, (kind, offset, _) in rule.saved if kind == AT_OFFSET)
            top = at + saved + sum(words for _, words in self.code.prologue(self.chain[-1]).reservations)
            address = self.words[top - return_slot] & self.code.machine.address_mask if top <= len(self.words) else 0
            if self.code.call_before(address):
                stop = self._try((address, top, self.words[top - fp_slot]), False)
                if stop not in (Stop.BROKEN, Stop.NOT_CODE):
                    return stop
                del self.chain[depth:], self.places[depth:]
        self.at, self.fp = at, 0
        return self.guess()

    def guess(self) -> Stop:
        """Get past the last frame, which has no rule. If no guess works out, the chain stays as it was."""
        chain, depth, at, fp = self.chain, len(self.chain), self.at, self.fp
        interrupted = self._interrupted
        for guess, by_frame_pointer in self._guesses(at, fp, is_leaf=depth == interrupted):
            if not by_frame_pointer:
                self._attempts += 1
            if self._attempts > _MAX_ATTEMPTS or self._frames_tried > _MAX_FRAMES_TRIED:
                break
            stop = self._try(guess, by_frame_pointer)
            if stop is Stop.OUTERMOST or (stop is Stop.UNREADABLE and by_frame_pointer):
                return stop
            if stop in (Stop.END_OF_COPY, Stop.UNREADABLE) and len(chain) - depth >= _CONVINCING_FRAMES:
                return stop
            del chain[depth:], self.places[depth:]
            self._interrupted = interrupted
        return Stop.NO_RULE

    def _try(self, guess: Guess | None, by_frame_pointer: bool) -> Stop:
        """Walk on from a guess. Further code without rules is crossed by its frame pointers, or by a scan."""
        chain, machine = self.chain, self.code.machine
        while guess:
            depth = len(chain)
            address, self.at, self.fp = guess
            chain.append(address)
            self.places.append(self.at)
            self._known = {machine.sp: self._sp + 8 * self.at, machine.fp: self.fp, machine.pc: address}
            self._known_depth = len(chain)
            stop = self.follow_rules()
            self._frames_tried += len(chain) - depth
            if stop is not Stop.NO_RULE:
                return stop
            if by_frame_pointer and len(chain) == depth + 1 and self.fp == 0:
                return Stop.OUTERMOST  # the ABI's mark for the end of a chain of frame pointers
            guess = self._by_frame_pointer(self.at, self.fp) if by_frame_pointer else None
        if by_frame_pointer and len(self.words) <= (self.fp - self._sp) // 8 + 1 < len(self.words) + _SCAN_WORDS:
            return Stop.END_OF_COPY
        self._attempts += 1
        return self.guess()

    def _guesses(self, at: int, fp: int, *, is_leaf: bool) -> Iterator[tuple[Guess, bool]]:
        """The likeliest first, each with whether it trusts frame pointers."""
        code, framed, address = self.code, self._by_frame_pointer(at, fp), self.chain[-1]
        frameless = self._frameless(at, fp) if is_leaf else None
        if frameless and not (framed and framed[0] == frameless[0]):
            yield frameless, True
        # A leaf may have left its caller's frame pointer alone, and then that would skip a frame.
        if framed and (not is_leaf or code.call_before(framed[0]) is Call.DIRECT or self._lacks_rule(framed[0])):
            yield framed, True
            framed = None
        yield from self._above_buffer(at, fp)
        limit = framed[1] if framed else at + _SCAN_WORDS
        yield from self._above_locals(address, at, limit - 1 if framed else len(self.words), fp)
        yield from self._scan(at, min(limit - 1, at + _SCAN_WORDS), fp)
        if framed:
            yield framed, True
            yield from self._scan(limit, at + _SCAN_WORDS, fp)

    def _above_buffer(self, at: int, fp: int) -> Iterator[tuple[Guess, bool]]:
        """MKL's kernels put a large, page-aligned buffer on the stack, and keep the old stack pointer below it."""
        if (self._sp + 8 * at) % _PAGE_BYTES:
            return
        above = range(self._sp + 8 * at + _PAGE_BYTES, self._sp + 8 * len(self.words), 8)
        for word in self.words[at : at + _LOCAL_WORDS]:
            if word in above:
                place = (word - self._sp) // 8
                yield from self._scan(place, place + _PUSHED_WORDS, fp)

    def _above_locals(self, address: int, at: int, limit: int, fp: int) -> Iterator[tuple[Guess, bool]]:
        """Local variables hold the return addresses of earlier calls, so the scan is better begun above them.

        Without a rule, an instruction that makes room for them may be that of the function before.
        """
        code = self.code
        start, reservations = code.prologue(address)
        if start:
            first = at + sum(words for _, words in reservations)
            yield from self._scan(first, first + _SCAN_WORDS, fp, functools.partial(self._may_call, start))
        elif reservations:
            later = range(reservations[0][0], address)
            yield from self._scan(at, at + _PUSHED_WORDS, fp, lambda caller: (code.call_target(caller) or 0) in later)
            for _, words in reservations:
                yield from self._scan(at + words, min(limit, at + words + _PUSHED_WORDS), fp, lambda _: True)

    def _may_call(self, function: int, address: int) -> bool:
        return self.code.call_before(address) is Call.POSSIBLE or self.code.call_target(address) == function

    def _is_likely_caller(self, address: int) -> bool:
        call = self.code.call_before(address)
        return call is Call.DIRECT or (call is Call.POSSIBLE and not self._lacks_rule(address))

    def _lacks_rule(self, address: int) -> bool:
        return self.code.step(address)[3] is Stop.NO_RULE

    def _frameless(self, at: int, fp: int) -> Guess | None:
        """The caller of an interrupted function that has not touched the stack."""
        machine = self.code.machine
        if machine.link is None:
            guess = (self.words[at] if at < len(self.words) else 0, at + 1, fp)
        else:
            link = self._known.get(machine.link, 0) if self._known else self._sampled[machine.link]
            guess = (link & machine.address_mask, at, fp)
        return guess if self.code.call_before(guess[0]) >= Call.POSSIBLE else None

    def _by_frame_pointer(self, at: int, fp: int) -> Guess | None:
        place, odd = divmod(fp - self._sp, 8)
        if odd or not at <= place < len(self.words) - 1:
            return None
        address = self.words[place + 1] & self.code.machine.address_mask
        if not (self.code.call_before(address) or self._lacks_rule(address)):
            return None
        return self._returning_to(address, place + 1, self.words[place])

    def _returning_to(self, address: int, place: int, fp: int) -> Guess:
        """On arm64 a return address lies at the bottom of a frame of unknown size. The caller's own frame pointer
        then tells where its stack pointer was."""
        size, _, fp_slot, _ = self.code.step(address)
        if self.code.machine.link is not None and size > 0 and fp_slot:
            at = (fp - self._sp) // 8 + fp_slot - size
            if place < at < len(self.words):
                return address, at, fp
        return address, place + 1, fp

    def _scan(
        self, first: int, last: int, fp: int, is_caller: Callable[[int], bool] | None = None
    ) -> Iterator[tuple[Guess, bool]]:
        code, words, mask = self.code, self.words, self.code.machine.address_mask
        lowest, highest, is_caller = code.lowest, code.highest, is_caller or self._is_likely_caller
        for place, word in enumerate(words[first:last], first):
            address = word & mask
            if lowest < address < highest and code.call_before(address) and is_caller(address):
                # The caller's frame pointer is still in its register, or was pushed with the return address.
                pushed = [words[slot] for slot in range(place - 1, max(first, place - _PUSHED_WORDS) - 1, -1)]
                above = range(self._sp + 8 * place, self._sp + 8 * len(words), 8)
                for candidate in dict.fromkeys([value for value in (fp, *pushed) if value in above] or [fp]):
                    yield self._returning_to(address, place, candidate), False
