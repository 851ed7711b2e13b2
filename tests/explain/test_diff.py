"""`hrrd diff` on what users mean by slower."""

import json

import pytest
from pytest import approx

from tests.archive.helpers import command
from tests.explain.made_up import MadeUpProcess, asleep, running

WORK = running(0.6, "train:1", "forward:5", "matmul"), running(0.32, "train:2", "backward:6", "matmul")
IN_THREE_PARTS = [running(0.08 / 3, "train:3", "log:7", name) for name in ("encode", "compress", "digest")]


def write(base, parts, steps=3000):
    return MadeUpProcess().do(*parts * steps).write(base, {"exit_code": 0})


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    return write(tmp_path_factory.mktemp("before"), WORK)


def regressions(*args):
    done = command("diff", *args, "--fail-above", "5%", "--json")
    found = json.loads(done.out)["regressions"]
    assert done.code == bool(found)
    return {row["name"]: (row["per"], row["measure"], round(row["change"], 2)) for row in found}


def test_a_new_function_is_judged_by_its_total(before, tmp_path):
    after = write(tmp_path, (*WORK, *IN_THREE_PARTS))
    assert regressions(before, after, "--per", "second") == {"log": ("second", "total", 0.08)}
    rows = {row["name"]: row for row in json.loads(command("diff", before, after, "--json").out)["functions"]}
    assert (rows["log"]["change"], rows["encode"]["change"]) == (0, approx(0.027, abs=0.003))
    assert "+8.0%" in next(line for line in command("diff", before, after).out.splitlines()[::-1] if " log " in line)


def test_one_that_calls_what_others_call_is_found_too(before, tmp_path):
    after = write(tmp_path, (*WORK, running(0.08, "train:3", "log:7", "matmul")))
    assert list(regressions(before, after, "--per", "second")) == ["log"]


def test_moving_calls_into_a_new_function_is_no_regression(before, tmp_path):
    moved = (
        running(0.6, "train:1", "one_step:9", "forward:5", "matmul"),
        running(0.32, "train:1", "one_step:10", "backward:6", "matmul"),
    )
    assert regressions(before, write(tmp_path, moved)) == {}


def test_a_run_that_takes_longer_fails_unless_only_rates_are_asked_for(before, tmp_path):
    longer = write(tmp_path, WORK, 4200)
    assert regressions(before, longer)["[elapsed]"] == ("run", "elapsed", 0.4)
    assert regressions(before, longer, "--per", "second") == regressions(before, longer, "--last", "10m") == {}
    compared = json.loads(command("diff", before, longer, "--json").out)
    assert (compared["per"], compared["change"]) == ("second", approx(0, abs=0.01))
    assert compared["whole_runs"]["change"] == approx(0.4, abs=0.01)


def test_time_spent_waiting_counts(tmp_path):
    rest = asleep(0.02, "train:4", "sync:8", "futex")
    a = write(tmp_path / "a", (*WORK, rest), 300)
    b = write(tmp_path / "b", (*WORK, rest, asleep(0.1, "train:3", "upload:7", "recv")), 300)
    assert regressions(a, b, "--per", "second") == {"upload": ("second", "total", 0.1)}
