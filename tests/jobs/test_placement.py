"""The labels that one process's variables and cgroup give."""

import re

import pytest

from hrrd.discovery.labels import cgroup_labels, own_cgroup, workload_of
from hrrd.discovery.launch import MAX_VALUE_BYTES, VARIABLES, LaunchFacts, listed_variables
from hrrd.discovery.placement import MAX_JOB_CHARACTERS, placement_of
from tests.support import ROOT

TASK = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=16"
TORCH = "RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=node1 MASTER_PORT=29500"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_SIZE=8 PMIX_RANK=5"
UUID = "43c93012-24d1-40e0-926c-54695aac29b8"
POD = {"namespace": "team", "pod": "train-node-0-3-x7k2p"}


def labels(text, pod=None, **fields):
    launch = LaunchFacts(listed_variables(text.encode().split()), **{"network": "here", **fields})
    return placement_of(launch, pod or {}).labels()


def place(text, pod=None, **fields):
    return tuple(map(labels(text, pod, **fields).get, ("rank", "local_rank", "world_size", "job")))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=3", ("3", None, None, None)),
        ("LOCAL_RANK=1", (None, "1", None, None)),
        ("RANK=-1 LOCAL_RANK=-1", (None, None, None, None)),
        ("RANK=captain", (None, None, None, None)),
        (TORCH, ("5", "1", "8", "node1:29500")),
        (f"{TORCH} TORCHELASTIC_RUN_ID=none", ("5", "1", "8", "torchrun-node1:29500")),
        (f"{TORCH} TORCHELASTIC_RUN_ID=42", ("5", "1", "8", "torchrun-42-node1:29500")),
        (f"{TORCH} TORCHELASTIC_RUN_ID={UUID}", ("5", "1", "8", f"torchrun-{UUID}")),
        (f"{TASK} {TORCH} TORCHELASTIC_RUN_ID=none", ("5", "1", "8", "torchrun-node1:29500")),
        (TASK, ("1", "0", "2", "slurm-7.2")),
        (f"{TASK} PMI_RANK=1 PMI_SIZE=2", ("1", "0", "2", "slurm-7.2")),
        (f"{TASK} PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.7.2", ("1", "0", "2", "slurm-7.2")),
        (f"{TASK} RANK=1 WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=1", ("1", "0", "2", "slurm-7.2")),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16", (None, None, None, None)),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_STEP_ID=4294967290", (None, None, None, None)),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_STEP_ID=-5", (None, None, None, None)),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", (None, None, None, "slurm-7.0")),
        (f"{OPEN_MPI} PMIX_NAMESPACE=prterun-node1-252@1", ("5", "1", "8", "mpi-prterun-node1-252@1")),
        (f"{TASK} {OPEN_MPI} PMIX_NAMESPACE=140115969", ("5", "1", "8", "mpi-140115969")),
        (f"RANK=0 WORLD_SIZE=2 {OPEN_MPI} PMIX_NAMESPACE=1", ("5", "1", "8", "mpi-1")),
        (f"{TASK} PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", ("5", "1", "8", "slurm-7.2")),
    ],
)
def test_the_innermost_launcher_counts(variables, expected):
    assert place(variables) == expected and "rank_guess" not in labels(variables)


def test_mpich_is_known_by_the_address_of_its_mpiexec():
    variables = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1"
    assert place(variables, mpi_server="node1:40221") == ("5", "1", "8", "mpi-node1:40221")
    assert labels(variables, mpi_server="localhost:40221")["job"] == "mpi-localhost:40221@here"


@pytest.mark.parametrize(
    "variables",
    [
        *(f"MASTER_ADDR={host}" for host in ("127.0.0.1", "127.0.1.1", "localhost", "::1", "[::1]", "0.0.0.0")),
        "MASTER_ADDR=172.17.0.2 LOCAL_WORLD_SIZE=2",
        "MASTER_ADDR=172.17.0.2 LOCAL_SIZE=2",
    ],
)
def test_an_address_that_any_host_may_use_gives_each_host_another_job(variables):
    here, there = (labels(f"RANK=0 WORLD_SIZE=2 MASTER_PORT=29500 {variables}", network=n)["job"] for n in "ab")
    assert here != there


def test_a_services_name_is_qualified_by_its_namespace():
    assert labels(TORCH, POD)["job"] == "team/node1:29500"
    assert labels(f"MASTER_ADDR=10.1.2.3 {TORCH}", POD)["job"] == "10.1.2.3:29500"


def test_a_completion_index_is_a_guess():
    guess = {"rank": "3", "rank_guess": "the pod's completion index"}
    assert labels("JOB_COMPLETION_INDEX=3", POD) == guess | {"job": "team/train-node-0"}
    assert labels("JOB_COMPLETION_INDEX=3") == guess
    assert labels("JOB_COMPLETION_INDEX=3 RANK=3", POD) == {"rank": "3", "job": "team/train-node-0"}


def test_texts_are_bounded_and_stay_distinct():
    first, second = (labels(f"RANK=0 MASTER_ADDR={'a' * 200} MASTER_PORT={port}")["job"] for port in (1, 2))
    assert first != second and len(first) == MAX_JOB_CHARACTERS
    entries = [b"MASTER_ADDR=" + b"a" * (MAX_VALUE_BYTES + 1), b"TOKEN=secret", b"PMIX_NAMESPACE=\xff"]
    assert listed_variables(entries) == {"PMIX_NAMESPACE": "\\xff"}


@pytest.mark.parametrize("scope", ["slurmstepd.scope", "node3_slurmstepd.scope"])
def test_a_job_that_is_named_by_its_sluid_has_a_cgroup_of_its_own(scope):
    job = f"/system.slice/{scope}/sEKNKTV3WPV500"
    assert cgroup_labels(path := f"{job}/step_0/user/task_0") == {"slurm_sluid": "sEKNKTV3WPV500"}
    assert (own_cgroup(path), workload_of(cgroup_labels(path))) == (job, "slurm_sluid=sEKNKTV3WPV500")
    assert cgroup_labels(f"/system.slice/{scope}/system") == {"unit": scope}


def test_podmans_split_cgroup_is_a_containers():
    container = f"/system.slice/web.service/libpod-payload-{'c5' * 32}"
    assert cgroup_labels(container) == {"container": "c5" * 32}
    assert own_cgroup(f"{container}/init.scope") == container
    assert cgroup_labels("/system.slice/web.service/runtime") == {"unit": "web.service"}


def test_the_manual_lists_exactly_the_variables_that_are_kept():
    section = (ROOT / "docs/jobs.md").read_text().split("## The variables that are read\n")[1].split("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`([A-Z_]+)`", "".join(rows))) == sorted(VARIABLES)
