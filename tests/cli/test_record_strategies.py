"""`record` has the daemon's strategies, and moves to them where inherited events do not fit."""

import pytest

from hrrd.capture.planner import Planner
from hrrd.config.capture import CaptureOptions
from hrrd.record.policy import RecordingPolicy
from tests.fakes.perf import fake_plan
from tests.fakes.rig import UNIT_COSTS
from tests.running import function, record
from tests.support import hrrd


@pytest.fixture
def recording(fake_record, system, monkeypatch):
    """Makes a recorder on a host with so many CPUs, whose steps include the policy's turn."""

    def make(cpus):
        system.set_cpus(cpus)
        rig, planner = fake_record(), Planner(fake_plan, lambda _: UNIT_COSTS)
        made = RecordingPolicy(system, rig.recorder, planner, CaptureOptions(stacks="fp", off_cpu=False), 0.1)
        monkeypatch.setattr(rig, "step", lambda: (rig.recorder.step(), made.turn()))
        return rig, made

    return make


@pytest.mark.parametrize(
    ("cpus", "threads", "cgroup", "strategy"),
    [
        (8, 60, "/system.slice/a.service", "group-read"),
        (224, 60, "/system.slice/a.service", "cgroup"),
        (224, 2, "/", "group-read"),
        (224, 200, "/", "threads"),
    ],
)
def test_a_running_process_gets_the_best_strategy_that_fits(recording, system, procfs, cpus, threads, cgroup, strategy):
    target = procfs.spawn("job", load=1, threads=threads, cgroup=system.make_cgroup(cgroup))
    _, made = recording(cpus)
    assert made.attach(procfs.stat(target.pid)).plan.strategy == strategy


def test_a_command_inherits_until_it_outgrows_its_events_and_later_children_are_found(recording, procfs):
    target = procfs.spawn("job", load=1)
    rig, made = recording(224)
    process = made.attach_before_exec(procfs.stat(target.pid))
    rig.exec(target, "job")
    rig.run(3)
    assert process.plan.strategy == "group-read"
    rig.replay(*(rig.records(target).fork(procfs.spawn_thread(target)) for _ in range(200)))
    rig.run(0.1)
    assert process.plan.strategy == "threads"
    child = procfs.spawn("child", target, load=1)
    rig.run(4)
    rig.close()
    assert [rig.kept(each).cpu_ns() for each in (target, child)] == [target.cpu_ns, child.cpu_ns]


@pytest.mark.parametrize("strategy", ["threads", "part-time", "counting", "procfs"])
def test_a_forced_strategy_follows_a_commands_children(workload, tmp_path, strategy, stolen_ns):
    processes, _ = record(tmp_path, "--strategy", strategy, "--", "sh", "-c", f"{workload} spin 4000; true")
    shell, child = sorted(processes, key=lambda process: process["comm"] != "sh")[:2]
    used_ns = shell["end"]["rusage_cpu_ns"]
    counted_ns = sum(process["counters"]["task-clock"] for process in processes)
    assert counted_ns == pytest.approx(used_ns, abs=0.05 * used_ns + stolen_ns())
    assert (function(child, "hot")["total_samples"] > 20) == (strategy in ("threads", "part-time"))


@pytest.mark.parametrize(("flags", "message"), [(["cgroup"], "needs -p"), (["threads", "--until-exec"], "inherited")])
def test_a_strategy_that_cannot_work_is_refused(tmp_path, flags, message):
    done = hrrd("record", "-o", tmp_path, "--strategy", *flags, "--", "true", check=False)
    assert done.returncode == 2 and message in done.stderr
