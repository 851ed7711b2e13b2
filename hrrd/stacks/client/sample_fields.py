"""Picks from a sample record what the unwinder takes."""

from __future__ import annotations

import struct

from hrrd.stacks.unwind.machines import NATIVE

REGS_ABI_64 = 2  # PERF_SAMPLE_REGS_ABI_64
REGISTER_BYTES = 8 * len(NATIVE.sampled)
read_word = struct.Struct("Q").unpack_from


def chain_and_copy(data: bytes | memoryview, offset: int) -> tuple[bytes, memoryview | None]:
    """The kernel's chain, and the registers with the used part of the stack. A 32-bit or exiting task has no copy.

    The record must end with the callchain at `offset`, the user's registers and the user's stack.
    """
    end = offset + 8 + 8 * read_word(data, offset)[0]
    chain, start = bytes(data[offset + 8 : end]), end + 8
    if read_word(data, end)[0] != REGS_ABI_64:
        return chain, None
    used = read_word(data, len(data) - 8)[0] & ~7 if read_word(data, start + REGISTER_BYTES)[0] else 0
    return chain, memoryview(data)[start : start + REGISTER_BYTES + 8 + used]
