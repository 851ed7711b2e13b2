"""Launchers, ranks and their workers, on the made-up host."""

import pytest

from hrrd.discovery.launch import LaunchFacts
from hrrd.discovery.launch_tree import LaunchTree
from hrrd.discovery.spawn_role import spawn_target
from hrrd.records import PYTHON_GAP, PYTHON_MODULE, Frame, Function, Module, Stack, StackSample, Thread, job_key

JOBS = 'comm = "job"\n'
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
KUBEFLOW = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "node1", "MASTER_PORT": "1"}
TORCHRUN = KUBEFLOW | {"LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}
SPAWNED = "python\0-c\0main()\0--multiprocessing-fork\0"
SLUID = "/system.slice/slurmstepd.scope/sEKNKTV3WPV500"


@pytest.fixture
def start(procfs):
    def start(parent=None, command_line="job\0", comm="job", cgroup=None, **variables):
        environment = (parent.environment if parent else {}) | variables
        fields = {"cgroup": cgroup} if cgroup else {}
        return procfs.spawn(comm, parent, load=0.1, command_line=command_line, environment=environment, **fields)

    return start


def label(daemon, name, *processes):
    return [daemon.kept(process).info.labels.get(name) for process in processes]


@pytest.mark.parametrize("outer", [SRUN, KUBEFLOW, {"JOB_COMPLETION_INDEX": "0"}])
@pytest.mark.parametrize("agent_runs", ["python\0/bin/torchrun\0", "python\0own_launcher.py\0"])
def test_an_agent_and_its_shell_have_no_rank_but_their_ranks_job(fake_serve, start, outer, agent_runs):
    helper = start(agent := start(shell := start(**outer), agent_runs))
    daemon = fake_serve(JOBS)
    daemon.run(2)
    assert label(daemon, "rank", shell) == ["0"]
    daemon.replay(daemon.records(rank := start(agent, **TORCHRUN)).fork())
    daemon.replay(daemon.records(worker := start(rank)).fork())
    daemon.run(4)
    family = shell, agent, helper, rank, worker
    assert label(daemon, "rank", *family) == [None, None, None, "0", "0"]
    assert set(label(daemon, "job", *family)) == {"torchrun-node1:1"}


def test_a_launcher_that_has_just_replaced_its_shell_still_learns_its_job(fake_serve, start):
    launcher = start()
    daemon = fake_serve(JOBS)
    daemon.run(2)
    launcher.command_line = "prterun\0"
    daemon.exec(launcher, "job")
    daemon.replay(daemon.records(start(launcher, OMPI_COMM_WORLD_RANK="0", PMIX_NAMESPACE="a")).fork())
    daemon.run(1)
    daemon.close()
    assert label(daemon, "job", launcher) == ["mpi-a"]


def test_a_rank_that_starts_other_ranks_or_a_smaller_job_keeps_its_own(fake_serve, start):
    first = start(RANK="0", WORLD_SIZE="2")
    second = start(first, RANK="1")
    evaluation = start(second, RANK="0", WORLD_SIZE="1")
    daemon = fake_serve(JOBS)
    daemon.run(3)
    assert label(daemon, "rank", first, second, evaluation) == ["0", "1", "0"]


def test_a_parent_that_sets_the_rank_for_each_child_in_turn_is_a_launcher():
    tree = LaunchTree()
    tree.put("parent", None, LaunchFacts(), {"RANK": "1"}, {})
    for rank in "10":
        tree.put(rank, "parent", LaunchFacts({"RANK": rank}), {}, {})
    assert [tree.labels(key).get("rank") for key in ("parent", "0", "1")] == [None, "0", "1"]


def test_a_raylet_passes_on_neither_its_own_rank_nor_one_workers_job(fake_serve, start):
    raylet = start(shell := start(**SRUN), "/ray/raylet\0")
    idle, worker = start(raylet), start(raylet, **KUBEFLOW | {"LOCAL_RANK": "0", "WORLD_SIZE": "8"})
    daemon = fake_serve(JOBS)
    daemon.run(3)
    assert label(daemon, "rank", shell, raylet, idle, worker) == [None, None, None, "0"]
    assert label(daemon, "job", shell, raylet, idle, worker) == [None, None, None, "node1:1"]


def test_the_ranks_of_mpich_are_one_job_although_their_proxy_is_not_captured(fake_serve, start):
    proxy = start(None, "/bin/hydra_pmi_proxy\0--control-port\0node1:40221\0--rmk\0user\0", "hydra_pmi_proxy")
    ranks = [start(start(proxy, comm="sh", PMI_RANK=rank)) for rank in "01"]
    daemon = fake_serve(JOBS)
    daemon.run(2)
    assert {job_key(daemon.kept(rank).info) for rank in ranks} == {("job", "mpi-node1:40221")}


@pytest.mark.parametrize(("outer", "expected"), [({}, ["0", "1"]), (SRUN | {"SLURM_PROCID": "1"}, ["2", "3"])])
def test_spawned_members_of_a_process_group_are_numbered_for_good(fake_serve, start, outer, expected):
    parent = start(**outer)
    ranks = [start(parent, SPAWNED) for _ in range(2)]
    manager = start(parent, SPAWNED)
    daemon = fake_serve(JOBS)
    for rank in ranks[::-1]:
        next(iter(daemon.recorder.processes[rank.pid].threads.values())).rename("gloo_tcp_loop")
        daemon.run(12)
    assert label(daemon, "rank", *ranks, parent, manager) == [*expected, None, None]
    daemon.exit(ranks[0])
    daemon.run(35)
    assert label(daemon, "rank", *ranks) == expected and all(label(daemon, "rank_guess", *ranks))


def python_stack(*names):
    module = Module(PYTHON_MODULE)
    return Stack(tuple(Frame(module, 1, Function(0, name if name == PYTHON_GAP else f"py::{name}")) for name in names))


@pytest.mark.parametrize(
    ("inner", "kind"),
    [
        (["train:/a.py", "_wrap:/x/site-packages/torch/multiprocessing/spawn.py", "RUN"], "torch spawn"),
        (["load:/a.py", "_worker_loop:/x/site-packages/torch/utils/data/_utils/worker.py", "RUN"], "worker"),
        (["load:/a.py", "worker:/usr/lib/python3.11/multiprocessing/pool.py", "RUN"], "worker"),
        (["step:/a.py", "Trainer.run:/a.py"], "own code"),
        (["serve:/x/site-packages/uvicorn/a.py", "RUN"], "library"),
        (["load:/a.py", PYTHON_GAP, "RUN"], None),
        (["_exit_function:/usr/lib/python3.11/multiprocessing/util.py"], None),
    ],
)
def test_a_stack_shows_what_a_process_was_spawned_for(inner, kind):
    process = "/usr/lib/python3.11/multiprocessing/process.py"
    names = [f"BaseProcess.run:{process}" if name == "RUN" else name for name in inner]
    target = spawn_target(python_stack(*names, f"BaseProcess._bootstrap:{process}"))
    assert (target and target.kind) == kind


def test_helpers_lose_their_guessed_ranks_when_their_parent_starts_to_work(fake_serve, start):
    trainer = start()
    helpers = [start(trainer, SPAWNED) for _ in range(2)]
    trainer.main.load = 0
    daemon = fake_serve(JOBS)
    daemon.run(2)
    stack = python_stack("load:/a.py", "BaseProcess.run:/usr/lib/python3.11/multiprocessing/process.py")
    for helper in helpers:
        sample = StackSample(daemon.system.clock.ns, Thread(helper.pid, "job"), stack, 1, ())
        daemon.recorder.processes[helper.pid].batch.samples.append(sample)
    daemon.run(4)
    assert label(daemon, "rank", trainer, *helpers) == [None, "0", "1"]
    trainer.main.load = 1
    daemon.run(8)
    assert label(daemon, "rank", trainer, *helpers) == [None, None, None]


def test_a_job_under_a_sluid_has_its_number_and_cgroup_events(fake_serve, system, start):
    system.set_cpus(64)
    system.make_cgroup(SLUID)
    task = start(cgroup=system.make_cgroup(f"{SLUID}/step_0/user/task_0"), **SRUN)
    daemon = fake_serve(JOBS)
    daemon.run(2)
    assert daemon.plan(task).strategy == "cgroup"
    without_variables = start(cgroup=task.cgroup)
    daemon.run(4)
    assert label(daemon, "slurm_job", task, without_variables) == ["7", "7"]
    assert daemon.value("hrrd_workload_processes", slurm_job=7) == 2


def test_the_users_own_job_wins_and_no_job_reaches_the_metrics(fake_serve, start):
    rank = start(**TORCHRUN)
    daemon = fake_serve(JOBS)
    daemon.run(2)
    [info] = daemon.series("hrrd_process_info", pid=rank.pid)
    assert info.labels["rank"] == "0" and "job" not in info.labels
    daemon.reload(JOBS + 'labels = {job = "mine"}')
    daemon.run(2)
    assert label(daemon, "job", rank) == ["mine"]


def test_an_environment_that_blocked_is_read_later(fake_serve, start):
    rank = start(RANK="3")
    rank.blocks_reads = True
    daemon = fake_serve(JOBS)
    daemon.run(2)
    assert label(daemon, "rank", rank) == [None]
    rank.blocks_reads = False
    daemon.run(3)
    assert label(daemon, "rank", rank) == ["3"]
