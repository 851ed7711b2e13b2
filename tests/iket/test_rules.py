"""The rules on listings alone, and the stored verdicts."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from hrrd.archive.files.folder import Folder
from hrrd.archive.files.iket_results import MAX_PROBLEMS, read_verdicts, write_verdict
from hrrd.iket.rules import check

TIMER, ENCODE = "CS2R.32 R0, SR_GLOBALTIMERLO", "LOP3.LUT R0, R0, 0x2, RZ, 0xfc, !PT"
STS, STG = "STS [UR4+0x20], R0", "STG.E [RZ.U32+UR0], R0"
PMTRIG, ADVANCE = "PMTRIG 0x2", "UIADD3.64 UR0, UPT, UPT, UR0, 0x4, URZ"
SITE = [(TIMER, TIMER), (ENCODE, ENCODE), (STS, STG), (PMTRIG, ADVANCE)]
WORDS = st.sampled_from([TIMER, ENCODE, STS, STG, PMTRIG, ADVANCE, "NOP", "@P0 NOP", f"@!UP1 {STG}", STG[:-1] + "1"])


def listings(rows):
    return [{16 * at: row[side] for at, row in enumerate(rows)} for side in (0, 1)]


def holds(before, after):
    """The rules of docs/iket.md, read literally."""
    changed = [at for at in before if before[at] != after[at]]
    before, after = ({at: re.sub(r"^@\S+ ", "", text) for at, text in side.items()} for side in (before, after))
    return (
        len(changed) == 2 * list(before.values()).count(PMTRIG) > 0
        and PMTRIG not in after.values()
        and all(
            second - first in (16, 32)
            and [(before[at], after[at]) for at in (first, second)] == SITE[2:]
            and {TIMER, ENCODE} <= {after.get(first - 16 * back) for back in range(1, 13)}
            for first, second in zip(changed[::2], changed[1::2], strict=True)
        )
    )


@settings(max_examples=400)
@given(st.integers(1, 3), st.lists(st.tuples(st.integers(0, 12), st.integers(0, 2), WORDS, WORDS), max_size=4))
def test_a_patch_passes_exactly_when_the_rules_hold(sites, edits):
    rows = SITE * sites
    for at, kind, old, new in edits:
        rows[at : at + (kind == 2)] = [(old, old if kind == 0 else new)]
    before, after = listings(rows)
    assert (not check(before, after)[1]) == holds(before, after)


def test_the_timer_may_be_12_instructions_before_the_store_but_not_13():
    for padding, problems in ((10, 0), (11, 1)):
        assert len(check(*listings([SITE[0], *[("NOP", "NOP")] * padding, *SITE[1:]]))[1]) == problems


def test_predicates_are_ignored_within_a_site():
    assert check(*listings([*SITE[:2], (f"@P0 {STS}", f"@!UP1 {STG}"), (f"@P0 {PMTRIG}", ADVANCE)])) == (1, [])


def test_the_listings_must_have_the_same_addresses():
    before, after = listings([*SITE, ("EXIT", "EXIT")])
    after[0x50] = after.pop(0x40)
    assert check(before, after)[1] == [
        (0x40, "the patched listing lacks this address"),
        (0x50, "the unpatched listing lacks this address"),
    ]


def test_a_kernel_without_sites_or_changes_fails():
    assert check({0: "EXIT"}, {0: "EXIT"}) == (0, [(None, "the kernel has no event site, and no instruction changed")])


def test_a_new_verdict_replaces_the_old_one_with_its_cubins(tmp_path):
    with Folder.open(str(tmp_path)) as folder:
        write_verdict(folder, "../k\udcff", 3, [], {"unpatched.cubin": b"a", "patched.cubin": b"b"})
        write_verdict(folder, "../k\udcff", None, [(16 * at, "\U0001f600" * 9999) for at in range(5000)], {})
        [verdict] = read_verdicts(folder, problems := [])
    assert (verdict["passed"], verdict["problem_count"], len(verdict["problems"])) == (False, 5000, MAX_PROBLEMS)
    assert not problems and [path.name for path in tmp_path.glob("iket/*/*")] == ["verdict.json"]


def test_a_damaged_verdict_is_named_and_hides_no_other(tmp_path):
    with Folder.open(str(tmp_path)) as folder:
        for kernel in "abc":
            write_verdict(folder, kernel, 1, [], {})
        first, second, _ = sorted(tmp_path.glob("iket/*/verdict.json"))
        first.write_text('{"kernel": 5}')
        second.unlink()
        assert len(read_verdicts(folder, problems := [])) == 1
    assert [problem.partition(":")[0] for problem in problems] == [str(first), str(second)]
