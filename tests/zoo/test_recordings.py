"""`hrrd explain` on recordings of the zoo. `python -m benchmarks.zoo NAME --ways serve --keep DIR` makes one anew."""

import pytest

from hrrd.analysis.explain.kinds import KINDS
from tests.support import explain
from tests.zoo.cases import CASES, FAULTS, RECORDINGS

KEPT = sorted(path.stem for path in RECORDINGS.glob("*.hrrd"))


@pytest.mark.parametrize("name", KEPT)
def test_the_first_finding_is_right(name):
    findings = explain(RECORDINGS / f"{name}.hrrd")["findings"]
    assert CASES[name].is_told_by(findings), findings


def test_every_kind_has_a_recording_and_a_fault_in_two_programs():
    assert {CASES[name].kind for name in KEPT} == {*KINDS, None}
    assert [kind for kind in KINDS if len({case.program for case in FAULTS if case.kind == kind}) < 2] == []
