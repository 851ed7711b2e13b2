"""The findings other than hangs on made-up jobs, and what every finding must be."""

import re
import shlex

import pytest
from pytest import approx

from hrrd.analysis.explain.kinds import KINDS
from hrrd.gpu_series import (
    ENGINE_BUSY,
    FREQUENCY,
    FREQUENCY_LIMIT,
    MEMORY_TOTAL,
    PROCESS_BUSY,
    PROCESS_MEMORY,
    SM_ACTIVE,
    THROTTLE_TIME,
)
from hrrd.records import CGROUP_MEMORY_LIMIT, HOST_MEMORY_AVAILABLE, RESIDENT, RESIDENT_SHARED
from tests.answers.jobs import HOSTILE
from tests.archive.helpers import command
from tests.archive.synthetic import SECOND, START_NS
from tests.explain.made_up import (
    TORCH,
    MadeUpProcess,
    all_reduce,
    asleep,
    backward,
    forward,
    on_a_lock,
    running,
    step,
)
from tests.explain.test_hangs import WELL, told, trained
from tests.support import ROOT, explain

GIB = 1 << 30
NEXT_BATCH = f"{TORCH}/utils/data/dataloader.py:_BaseDataLoaderIter.__next__:1"


def on_gpu(process, busy=1.0, number=1):
    bdf = f"0000:0{number}:00.0"
    process.read(ENGINE_BUSY.series(bdf, engine="ccs0"), lambda _: busy * SECOND)
    return process.read(PROCESS_BUSY.series(bdf, engine_class="compute"), lambda _: busy * SECOND), bdf


def write_ranks(base, extra, *, healthy_s=0, slow_s=60, count=4):
    """From some time on, the last rank does something more in each step."""
    for rank in range(count):
        slow = (extra, all_reduce(0.02)) if rank == count - 1 else (all_reduce(0.02 + extra.seconds),)
        trained(rank, healthy_s).repeat(slow_s, forward(0.07), backward(0.11), *slow).write(base, WELL)
    return base


@pytest.mark.parametrize("extra", [running(0.1, "train:13", "log:5"), asleep(0.1, "train:13", "log:5", "nanosleep")])
def test_a_straggler_is_found_on_and_off_the_cpu_and_from_when_it_began(tmp_path, extra):
    [found] = explain(write_ranks(tmp_path, extra, healthy_s=600, slow_s=120))["findings"]
    assert (found["kind"], found["ranks"], found["function"]) == ("straggler", [3], "log")
    assert found["start_ns"] == approx(START_NS + 600 * SECOND, abs=5 * SECOND)
    assert found["lost_ns"] == approx(40 * SECOND, rel=0.1)


def test_a_stragglers_cause_comes_first_where_it_is_known(tmp_path):
    [found] = explain(write_ranks(tmp_path, running(0.1, "train:13", "log:5", "gc_collect_main")))["findings"]
    assert (found["kind"], found["ranks"]) == ("gc", [3]) and "held up ranks 0-2" in found["evidence"][-1]


def test_waiting_in_collectives_is_a_finding_only_if_it_has_risen(tmp_path):
    for rank in range(2):
        MadeUpProcess(rank).repeat(120, forward(0.07), backward(0.11), all_reduce(0.4)).write(tmp_path / "always")
        trained(rank, 60).repeat(60, forward(0.07), backward(0.11), all_reduce(0.4)).write(tmp_path / "later")
    assert told(tmp_path / "always") == []
    [found] = explain(tmp_path / "later")["findings"]
    assert (found["kind"], found["pids"], found["is_guess"]) == ("straggler", [], True)


def test_a_rank_that_is_slow_on_its_gpu_shows_by_its_sms(tmp_path):
    for rank in range(3):
        launch, wait = running(0.1, "train:10", "cudaLaunchKernel"), running(0.4, "train:14", "cudaStreamSynchronize")
        process, bdf = on_gpu(MadeUpProcess(rank).repeat(30, launch, wait), number=rank + 1)
        process.read(SM_ACTIVE.series(bdf), lambda _, rank=rank: (0.9 if rank == 1 else 0.5) * SECOND).write(tmp_path)
    assert told(tmp_path) == [("straggler", [1], None)]


def test_a_loader_in_the_loops_thread_is_one_finding_for_all_ranks_unless_the_gpu_is_busy(tmp_path):
    for rank in range(3):
        for name, busy in (("starved", 0.4), ("busy", 0.98)):
            process = MadeUpProcess(rank).repeat(30, running(0.3, "train:9", NEXT_BATCH, "decode:3"), *step())
            on_gpu(process, busy, rank + 1)[0].write(tmp_path / name)
    [found] = explain(tmp_path / "starved")["findings"]
    assert (found["kind"], found["ranks"], found["function"]) == ("data-loader", [0, 1, 2], "decode")
    assert "num_workers" in found["advice"] and found["lost_ns"] == approx(18 * SECOND, rel=0.15)
    assert told(tmp_path / "busy") == []


@pytest.mark.parametrize(("clock_mhz", "kinds"), [(1700, []), (900, ["gpu-throttled"])])
def test_the_power_limit_counts_only_far_below_the_highest_clock(tmp_path, clock_mhz, kinds):
    process, bdf = on_gpu(trained())
    process.read(THROTTLE_TIME.series(bdf, reason="power_cap"), lambda _: SECOND)
    process.read(FREQUENCY.series(bdf, kind="actual"), lambda _: clock_mhz)
    process.read(FREQUENCY_LIMIT.series(bdf, kind="max"), lambda _: 1980)
    assert [kind for kind, *_ in told(process.write(tmp_path))] == kinds


def test_memory_growth_has_its_rate_and_the_time_to_the_nearest_limit(tmp_path):
    process = trained(seconds=600).read(RESIDENT, lambda second: 2 * GIB + second * GIB / 600)
    process.read(CGROUP_MEMORY_LIMIT, lambda _: 8 * GIB).read(HOST_MEMORY_AVAILABLE, lambda _: 100 * GIB)
    [found] = explain(process.write(tmp_path))["findings"]
    assert re.search(r"102\.4 MiB a minute.* cgroup's limit of 8\.0 GiB in 50\.0 min", found["summary"])
    assert found["function"] is None and "do not show which code" in found["evidence"][1]


def test_memory_can_grow_on_the_gpu(tmp_path):
    process, bdf = on_gpu(trained(seconds=60))
    process.read(PROCESS_MEMORY.series(bdf, region="vram"), lambda second: (20 + second / 6) * GIB)
    [found] = explain(process.read(MEMORY_TOTAL.series(bdf), lambda _: 80 * GIB).write(tmp_path))["findings"]
    assert re.search(r"10\.0 GiB a minute on GPU.* 80\.0 GiB in (30[0-2]|299)\.\d+ s", found["summary"])


@pytest.mark.parametrize(
    "gibs", [lambda s: 2 + min(s, 20) / 10, lambda s: 2 + (s > 60), lambda s: 2 + s % 30 / 10, lambda s: 20 + s / 1000]
)
def test_memory_that_levels_off_steps_once_cycles_or_creeps_has_not_grown(tmp_path, gibs):
    assert told(trained(seconds=120).read(RESIDENT, lambda second: gibs(second) * GIB).write(tmp_path)) == []


def test_reading_through_a_mapped_file_is_no_growth(tmp_path):
    process = trained(seconds=120).read(RESIDENT, lambda second: (2 + second / 10) * GIB)
    assert told(process.read(RESIDENT_SHARED, lambda second: second / 10 * GIB).write(tmp_path)) == []


def test_activation_checkpointing_is_no_checkpoint(tmp_path):
    recomputing = running(0.5, "train:9", f"{TORCH}/nn/modules/module.py:Module._call_impl:1", "with_checkpoint:3")
    assert told(MadeUpProcess().repeat(30, recomputing, backward(0.5)).write(tmp_path)) == []


def test_a_death_costs_the_time_since_the_last_checkpoint_and_a_kill_is_none(tmp_path):
    def saved():
        return trained(0, 100).do(running(2, "train:13", f"{TORCH}/serialization.py:save:1")).repeat(30, *step())

    [found] = explain(saved().write(tmp_path / "oom", {"signal": 9, "oom_kill": True}))["findings"]
    assert (found["kind"], found["lost_ns"]) == ("oom", approx(30 * SECOND, rel=0.02))
    for end in ({"signal": 9}, {"signal": 15}, {"exit_code": 143}):
        folder = saved().write(tmp_path / str(end), end)
        trained(1, 133).write(folder, {"exit_code": 1})
        assert told(folder) == []


def test_nothing_found_says_what_was_not_checked(tmp_path):
    base = MadeUpProcess(has_waits=False).repeat(20, *step(), all_reduce(0.1)).write(tmp_path)
    reasons = {each["kind"]: each["reason"] for each in explain(base)["not_checked"]}
    assert reasons["gpu-idle"] == "the recording has no GPU readings" and "--off-cpu" in reasons["gil"]
    assert "hang" not in reasons
    text = command("explain", base).out
    assert "Nothing found." in text and "Not checked: data-loader, slow-storage, gil, because no waits" in text


def test_the_command_of_each_finding_shows_its_function(tmp_path):
    for rank in range(6):
        trained(rank).do(on_a_lock(30) if rank == 5 else all_reduce(30)).write(tmp_path / "a hang")
    write_ranks(tmp_path / "slow", running(0.1, "train:13", "log_images:5"))
    for base in (tmp_path / "a hang", tmp_path / "slow"):
        [found] = explain(base)["findings"]
        done = command(*shlex.split(found["command"])[1:])
        assert done.code == 0 and found["function"] in done.out, done


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_names_stay_text(tmp_path, name):
    stuck = asleep(30, "train:13", f"{name.replace(':', '')}:5", "PyThread_acquire_lock_timed")
    base = trained(comm=name).do(stuck).write(tmp_path)
    for words in (["explain"], ["report"], ["report", "--tree"]):
        text = command(*words, base).out
        assert "train.py" in text and not re.search("[\0-\t\v-\x1f]|^lines", text, re.MULTILINE)


def test_the_manual_has_every_kind_and_key(tmp_path):
    manual, found = (ROOT / "docs/explain.md").read_text(), explain(trained().do(on_a_lock(30)).write(tmp_path))
    names = [*KINDS, *found, *found["findings"][0], *found["jobs"][0], *found["not_checked"][0]]
    assert [name for name in names if f"`{name}`" not in manual] == []
