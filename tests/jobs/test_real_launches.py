"""Real processes that change their environments, and real launchers."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hrrd.archive import open_archive
from hrrd.discovery.family import children
from hrrd.discovery.family_labels import family_labels
from hrrd.host.live_environment import LiveEnvironment
from hrrd.host.procfs import Procfs
from tests import programs
from tests.running import ask, attach
from tests.stacks.python.interpreters import python, with_torch
from tests.support import hrrd, report, require_program, wait_for

TITLE, SPAWNING = (programs.SOURCE.with_name(name) for name in ("title.c", "spawning.py"))
SETS_VARIABLES = """import os, sys
for line in sys.stdin:
    os.environ.update(word.split("=") for word in line.split())
    print("ready", flush=True)"""


@pytest.fixture(scope="module")
def title(session_path):
    require_program("cc")
    return programs.build(session_path, name="title", source=TITLE)


@pytest.fixture
def recorded(spawn, tmp_path, may_count_kernel):
    """Records a process. Gives a function for the labels so far, by pid."""
    recorders = []

    def labels():
        return {process.pid: process.labels for process in open_archive(tmp_path / "out").processes()}

    def start(target):
        recorders.append(attach(spawn, tmp_path / "out", target.pid))
        wait_for(lambda: labels().get(target.pid), "its description")
        return labels

    yield start
    for recorder in recorders:
        recorder.terminate()
        assert recorder.wait() == 0


@pytest.mark.parametrize("build", ["cc", "cc -no-pie", "cc -fPIC", "cc -fuse-ld=lld", "musl-gcc", "musl-gcc -fPIC"])
def test_the_environment_is_found_in_memory(spawn, tmp_path, build):
    compiler, *flags = build.split()
    subprocess.run([require_program(compiler), *flags, TITLE, "-o", tmp_path / "title"], check=True)
    many = {f"NAME{number}": "x" for number in range(600)}
    target = spawn(tmp_path / "title", "now", ready=True, env={"RANK": "3", "LONG": "x" * 999, **many})
    environment = LiveEnvironment(Procfs(), target.pid)
    version, entries = environment.read()
    assert entries == [b"RANK=3", *(f"{name}=x".encode() for name in many)]
    assert environment.read(version) is None
    ask(target, "RANK=4")
    assert environment.read(version)[1][0] == b"RANK=4"
    ask(target, "clear")
    assert environment.read(version)[1] == []


def test_a_static_programs_environment_is_not_made_up(spawn, tmp_path):
    target = spawn(programs.build(tmp_path, "-static", source=TITLE), ready=True)
    with pytest.raises(OSError, match="no C library"):
        LiveEnvironment(Procfs(), target.pid).read()


def test_labels_survive_a_title_and_the_loss_of_every_variable(spawn, title, recorded, tmp_path):
    target = spawn(title, ready=True, env={"RANK": "3", "LOCAL_RANK": "1"})
    labels = recorded(target)
    ask(target, "clear")
    wait_for(lambda: [p for p in open_archive(tmp_path / "out").processes() if p.comm == "titled"], "the title")
    assert labels()[target.pid].items() >= {"rank": "3", "local_rank": "1"}.items()


def test_a_title_that_came_before_hrrd_hides_no_rank_and_no_secret_is_stored(spawn, title, recorded, tmp_path):
    target = spawn(title, "now", ready=True, env={"TOKEN": "hunter2", "RANK": "3"})
    labels = recorded(target)
    assert wait_for(lambda: labels()[target.pid].get("rank"), "its rank") == "3"
    assert "hunter2" not in hrrd("report", tmp_path / "out", "--json").stdout


def test_one_look_tells_a_launcher_from_its_titled_rank(spawn, title):
    script = 'RANK=5 WORLD_SIZE=8 "$0" now; true'
    shell = spawn("sh", "-c", script, title, ready=True, env={"RANK": "1", "WORLD_SIZE": "2"})
    [child] = children(procfs := Procfs(), shell.pid)
    labels = family_labels([child, procfs.stat(shell.pid)])
    shell.stdin.close()
    assert (labels[shell.pid].get("rank"), labels[child.pid]["rank"]) == (None, "5")


@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_a_rank_that_python_sets_later_is_seen(spawn, recorded, version):
    target = spawn(python(version), "-c", SETS_VARIABLES, env={"A": "b"})
    ask(target)
    labels = recorded(target)
    ask(target, "MASTER_ADDR=10.0.0.1 MASTER_PORT=1234 WORLD_SIZE=4 RANK=2")
    wait_for(lambda: "rank" in labels()[target.pid], "its rank")
    assert labels()[target.pid].items() >= {"rank": "2", "world_size": "4", "job": "10.0.0.1:1234"}.items()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("plain", {"rank0": "0", "rank1": "1", "pool0": None, "pool1": None}),
        pytest.param("torch", {"rank0": "0", "rank1": "1", "loader0": "1", "loader1": "1"}, marks=pytest.mark.slow),
    ],
)
def test_spawned_ranks_are_told_from_each_other_and_from_workers(spawn, recorded, tmp_path, kind, expected):
    parent = spawn(with_torch() if kind == "torch" else sys.executable, SPAWNING, kind, start_new_session=True)
    try:
        labels = recorded(parent)
        parent.stdin.write("\n")
        pids = {part: int(pid) for part, pid in (parent.stdout.readline().split() for _ in expected)}

        def ranks():
            known = labels()
            return {part: known[pid].get("rank") for part, pid in pids.items() if pid in known}

        wait_for(lambda: ranks() == expected, "the ranks")
        assert "spawned" in labels()[pids["rank1"]]["rank_guess"] and "rank" not in labels()[parent.pid]
        scripts = {each["pid"]: each["script"] for each in report(tmp_path / "out")["processes"]}
        assert scripts[pids["rank1"]] == "spawning.py"
    finally:
        os.killpg(parent.pid, signal.SIGKILL)


@pytest.mark.slow
def test_torchrun_under_srun_is_no_rank(tmp_path, may_count_kernel):
    variables = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    torchrun = [Path(with_torch()), "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "--no-python", "sleep", "4"]
    hrrd("record", "-o", tmp_path / "out", "--", *command, env=os.environ | variables)
    processes = list(open_archive(tmp_path / "out").processes())
    assert sorted((p.comm, p.labels["rank"]) for p in processes if "rank" in p.labels) == [("sleep", n) for n in "01"]
    [job] = {p.labels.get("job") for p in processes if p.comm in ("sleep", "pt_elastic")}
    assert job.startswith("torchrun-") and {p.labels["slurm_job"] for p in processes} == {"7"}
