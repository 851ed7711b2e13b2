"""The checks behind `hrrd doctor --selftest`: each passes on this kernel, and fails without its attribute."""

import gc
import json
import os
import resource
import subprocess
import sys
import time

import pytest

from hrrd.doctor import selftest
from hrrd.doctor.selftest.trial import Check
from tests.support import NOBODY, ROOT, as_user, require

pytestmark = pytest.mark.usefixtures("may_count_kernel")

NEEDED = [
    ("remove_on_exec.fork", "inherit", "lacked the event"),
    ("remove_on_exec.enabled_before_fork", "remove_on_exec", "still had the event"),
    ("remove_on_exec.enabled_after_exec", "remove_on_exec", "still had the event"),
    ("remove_on_exec.toggled", "remove_on_exec", "30 of 30 children still had"),
    ("enable_on_exec", "enable_on_exec", "did not enable"),
    ("inherit_thread", "inherit_thread", "a forked child had the event"),
    ("group_reads", "inherit", "a thread gave no samples"),
    ("group_reads", "read_format", "lacked the group's values"),
    ("sigtrap.disabled", "disabled", "not 1 x no signal"),
    ("sigtrap.enabled", "sigtrap", "got 1 x no signal"),
    ("sigtrap.enabled", "sig_data", "with sig_data 0x0, not"),
    ("sigtrap.enabled", "inherit inherit_thread", "got 1 x no signal"),
    ("sigtrap.modified", "sig_data", "with sig_data 0x0, not"),
    ("sigtrap.modified", "bp_addr", "got 1 x no signal"),
    ("sigtrap.counted", "sigtrap", "got 3,000 x no signal"),
    ("sigtrap.toggled", "sigtrap", "got 1 x no signal"),
    ("sigtrap.toggled", "sig_data", "with sig_data 0x0"),
]


def supported(outcome):
    require(outcome["result"] != "unsupported", outcome["detail"])
    return outcome


@pytest.mark.parametrize("name", selftest.CHECKS)
def test_the_check_passes(name):
    outcome = supported(selftest.run_check(name))
    assert outcome["result"] == "passed", outcome["detail"]
    assert name != "sigtrap.counted" or "15,000 signals" in outcome["detail"]


@pytest.mark.parametrize(("name", "attributes", "detail"), NEEDED)
def test_the_check_fails_without_its_attribute(name, attributes, detail):
    outcome = supported(selftest.run_check(name, leave_out=attributes.split()))
    assert outcome["result"] == "failed" and detail in outcome["detail"], outcome


def test_a_collection_during_a_check_does_not_fault_in_the_callers_heap(monkeypatch):
    heap = [[] for _ in range(300_000)]  # thousands of pages, which is more faults than a ring holds

    def collect(_):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        gc.collect()
        return str(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

    monkeypatch.setitem(selftest.CHECKS, "collect", Check(collect))
    assert int(supported(selftest.run_check("collect"))["detail"]) < len(heap) / 1000


def test_every_check_is_shown_to_fail():
    assert {name for name, _, _ in NEEDED} == set(selftest.CHECKS)


@pytest.mark.parametrize(
    ("run", "timeout_s", "detail"),
    [(lambda _: time.sleep(100), 0.1, "hung"), (lambda _: os._exit(3), 60, "status 3"), (lambda _: 1 / 0, 60, "Zero")],
)
def test_a_check_that_hangs_or_dies_has_failed(monkeypatch, run, timeout_s, detail):
    monkeypatch.setitem(selftest.CHECKS, "broken", Check(run))
    outcome = selftest.run_check("broken", timeout_s=timeout_s)
    assert outcome["result"] == "failed" and detail in outcome["detail"]


@pytest.mark.slow
def test_the_checks_need_no_privilege():
    script = "import json, hrrd.doctor.selftest as s; print(json.dumps(s.run_selftest()))"
    printed = subprocess.check_output([*as_user(NOBODY), sys.executable, "-c", script], cwd=ROOT)
    assert {row["check"]: row["result"] for row in json.loads(printed)} == dict.fromkeys(selftest.CHECKS, "passed")
