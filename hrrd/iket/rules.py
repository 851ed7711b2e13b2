"""What a patch may change.

Sites are found from their placeholders, not by pairing off the changes in order: one stray change would
shift every later pair, and so blame sites that are right.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from hrrd.iket.listing import Instructions

INSTRUCTION_BYTES = 16
_LEAD_IN = 12
_PREDICATE = r"(?:@!?\w+ )?"
_PLACEHOLDER = re.compile(_PREDICATE + r"PMTRIG\b.*")
_SHARED_STORE = re.compile(_PREDICATE + r"STS \[[^]]+\], (R\d+)")
_GLOBAL_STORE = re.compile(_PREDICATE + r"STG\.E \[RZ\.U32\+UR0\], (R\d+)")
_ADVANCE = re.compile(_PREDICATE + r"UIADD3\.64 UR0, (?:UPT, UPT, )?UR0, 0x4, URZ")  # sm_90 prints no UPT


class Problem(NamedTuple):
    """One way in which a patch breaks the rules. `address` is None for what concerns the whole kernel."""

    address: int | None
    reason: str


def check(before: Instructions, after: Instructions) -> tuple[int, list[Problem]]:
    """The number of event sites, and everything that is wrong, in order of address."""
    problems = [Problem(at, "the patched listing lacks this address") for at in before.keys() - after.keys()]
    problems += [Problem(at, "the unpatched listing lacks this address") for at in after.keys() - before.keys()]
    addresses = sorted(before.keys() & after.keys())
    changed = {at for at in addresses if before[at] != after[at]}
    strays, sites, start = set(changed), 0, 0
    for end, placeholder in enumerate(addresses):
        if not _PLACEHOLDER.fullmatch(before[placeholder]):
            continue
        stores = [
            index
            for index in range(start, end)
            if _SHARED_STORE.fullmatch(before[addresses[index]])
            or (addresses[index] in changed and _GLOBAL_STORE.fullmatch(after[addresses[index]]))
        ]
        sites, start = sites + 1, end + 1
        strays.discard(placeholder)
        problems += _check_placeholder(placeholder, before[placeholder], after[placeholder])
        if not stores:
            problems.append(Problem(placeholder, "no STS comes before this PMTRIG"))
            continue
        index = max(stores, key=lambda index: (addresses[index] in changed, index))
        store = addresses[index]
        strays.discard(store)
        problems += _check_store(store, before[store], after[store])
        problems += _check_lead_in(store, [after[at] for at in addresses[max(0, index - _LEAD_IN) : index]])
        if (distance := placeholder - store) not in (INSTRUCTION_BYTES, 2 * INSTRUCTION_BYTES):
            problems.append(Problem(store, f"the store is {distance} bytes before its PMTRIG, not 16 or 32"))
        elif (between := store + INSTRUCTION_BYTES) in strays:
            strays.discard(between)
            change = f"`{before[between]}` became `{after[between]}`"
            problems.append(Problem(between, f"the instruction between a site's store and PMTRIG changed: {change}"))
    problems += [_stray(at, before[at], after[at]) for at in strays]
    if not changed and not sites:
        problems.append(Problem(None, "the kernel has no event site, and no instruction changed"))
    return sites, sorted(problems, key=lambda problem: problem.address or 0)


def _check_placeholder(at: int, old: str, new: str) -> Iterator[Problem]:
    if _PLACEHOLDER.fullmatch(new):
        yield Problem(at, f"the placeholder `{new}` remains")
    elif not _ADVANCE.fullmatch(new):
        yield Problem(at, f"`{old}` became `{new}`, not the UIADD3.64 that adds 4 to UR0")


def _check_store(at: int, old: str, new: str) -> Iterator[Problem]:
    shared, to_global = _SHARED_STORE.fullmatch(old), _GLOBAL_STORE.fullmatch(new)
    if not shared:
        yield Problem(at, f"`{new}` replaced `{old}`, which is not an STS")
    elif old == new:
        yield Problem(at, f"the store `{old}` was not patched")
    elif not to_global:
        yield Problem(at, f"`{old}` became `{new}`, not `STG.E [RZ.U32+UR0], {shared[1]}`")
    elif shared[1] != to_global[1]:
        yield Problem(at, f"the store's register changed from {shared[1]} to {to_global[1]}")


def _check_lead_in(store: int, lead_in: list[str]) -> Iterator[Problem]:
    for word, task in (("SR_GLOBALTIMERLO", "reads SR_GLOBALTIMERLO"), ("LOP3.LUT", "adds the event id (LOP3.LUT)")):
        if not any(word in instruction for instruction in lead_in):
            yield Problem(store, f"none of the {_LEAD_IN} instructions before the store {task}")


def _stray(at: int, old: str, new: str) -> Problem:
    if _ADVANCE.fullmatch(new):
        return Problem(at, f"`{new}` replaced `{old}`, which is not a PMTRIG")
    return Problem(at, f"an instruction outside any event site changed: `{old}` became `{new}`")
