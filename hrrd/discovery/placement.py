"""Works out a process's rank and job from the variables that launchers set."""

from __future__ import annotations

import hashlib
import ipaddress
import re
from collections.abc import Mapping
from typing import NamedTuple

from hrrd.discovery.launch import LaunchFacts
from hrrd.records import JOB_LABEL, LOCAL_RANK_LABEL, RANK_GUESS_LABEL, RANK_LABEL, WORLD_SIZE_LABEL

MAX_JOB_CHARACTERS = 100
_NUMBER = re.compile(r"[0-9]{1,10}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script's, the extern step's and salloc's shell's are above it


class Placement(NamedTuple):
    """A process's place in a job. `guess` says what the rank was guessed from, if it was."""

    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    job: str | None = None
    guess: str | None = None
    is_from_torchrun: bool = False

    def labels(self) -> dict[str, str]:
        values = {
            RANK_LABEL: self.rank,
            LOCAL_RANK_LABEL: self.local_rank,
            WORLD_SIZE_LABEL: self.world_size,
            JOB_LABEL: self.job and _shortened(self.job),
            RANK_GUESS_LABEL: self.guess,
        }
        return {label: str(value) for label, value in values.items() if value is not None}

    def has_rank_of(self, other: Placement) -> bool:
        return (self.rank, self.world_size) == (other.rank, other.world_size)


def number_in(variables: Mapping[str, str], *names: str) -> int | None:
    """The value of the first that is a whole number. -1, by which many programs mean none, is not."""
    return next((int(variables[name]) for name in names if _NUMBER.fullmatch(variables.get(name, ""))), None)


def placement_of(launch: LaunchFacts, pod: Mapping[str, str]) -> Placement:
    """Launchers nest, and a process inherits the variables of all: the innermost counts. `pod` has its pod's labels."""
    variables = launch.variables
    slurm = _of_slurm(variables)
    mpi = _of_mpi(launch, slurm)
    outer, own = mpi or slurm or _of_indexed_job(variables, pod) or Placement(), _of_rank_variable(launch, pod)
    local_rank = number_in(variables, "LOCAL_RANK")
    if own and not own.is_from_torchrun:
        is_copy = own.rank == outer.rank and own.world_size in (None, outer.world_size) and not outer.guess
        # Such as the RANK of the pod in which mpirun runs.
        is_left_over = mpi and local_rank is None and own.world_size and own.world_size < (mpi.world_size or 0)
        if is_copy or is_left_over:
            outer, own = outer._replace(job=outer.job or own.job), None
    found = own._replace(job=own.job or outer.job) if own else outer
    return found if local_rank is None else found._replace(local_rank=local_rank)


def _of_rank_variable(launch: LaunchFacts, pod: Mapping[str, str]) -> Placement | None:
    """PyTorch's variables, which torchrun, DeepSpeed, Ray Train and Kubeflow set."""
    variables = launch.variables
    if (rank := number_in(variables, "RANK")) is None:
        return None
    size, run_id, job = number_in(variables, "WORLD_SIZE"), variables.get("TORCHELASTIC_RUN_ID"), None
    if "MASTER_ADDR" in variables and (port := number_in(variables, "MASTER_PORT")) is not None:
        host = variables["MASTER_ADDR"]
        job = f"{host}:{port}"
        is_on_one_host = size is not None and size == number_in(variables, "LOCAL_WORLD_SIZE", "LOCAL_SIZE")
        if is_on_one_host or _is_this_host(host):
            job += f"@{launch.network}"
        elif "namespace" in pod and not _ip_address(host):  # a service's name holds within its namespace
            job = f"{pod['namespace']}/{job}"
    if run_id and _UUID.fullmatch(run_id):
        job = f"torchrun-{run_id}"
    elif run_id and job:  # an id that a user has typed may be the same in every launch
        job = f"torchrun-{job}" if run_id == "none" else f"torchrun-{run_id}-{job}"
    elif run_id and run_id != "none":
        job = f"torchrun-{run_id}"
    return Placement(rank, None, size, job, is_from_torchrun=run_id is not None)


def _of_mpi(launch: LaunchFacts, slurm: Placement | None) -> Placement | None:
    variables, namespace = launch.variables, launch.variables.get("PMIX_NAMESPACE", "")
    job = f"mpi-{namespace}" if namespace else None
    if (rank := number_in(variables, "OMPI_COMM_WORLD_RANK")) is not None:
        local_rank = number_in(variables, "OMPI_COMM_WORLD_LOCAL_RANK")
        return Placement(rank, local_rank, number_in(variables, "OMPI_COMM_WORLD_SIZE"), job)
    if (rank := number_in(variables, "PMI_RANK", "PMIX_RANK")) is None:
        return None
    if server := launch.mpi_server:
        job = f"mpi-{server}@{launch.network}" if _is_this_host(server.rpartition(":")[0]) else f"mpi-{server}"
    elif slurm and "MPI_LOCALRANKID" not in variables and (not namespace or namespace.startswith("slurm.")):
        return None  # srun itself serves PMI
    job = job or (slurm.job if slurm else None)
    return Placement(rank, number_in(variables, "MPI_LOCALRANKID"), number_in(variables, "PMI_SIZE"), job)


def _of_slurm(variables: Mapping[str, str]) -> Placement | None:
    """The batch script is task 0 of no step. The only task of a step, such as a shell, is no rank either."""
    rank, step = number_in(variables, "SLURM_PROCID"), number_in(variables, "SLURM_STEP_ID")
    is_in_step = step is not None and step < _FIRST_SPECIAL_STEP
    if rank is None or not (rank or is_in_step):
        return None
    number, size = number_in(variables, "SLURM_JOB_ID"), number_in(variables, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    job = f"slurm-{number}.{step}" if is_in_step and number is not None else None
    return Placement(job=job) if size == 1 else Placement(rank, number_in(variables, "SLURM_LOCALID"), size, job)


def _of_indexed_job(variables: Mapping[str, str], pod: Mapping[str, str]) -> Placement | None:
    """Its pods are named JOB-INDEX-xxxxx. Whether they work together, Kubernetes does not know."""
    if (index := number_in(variables, "JOB_COMPLETION_INDEX")) is None:
        return None
    match = re.fullmatch(rf"(.+)-{index}-[a-z0-9]{{5}}", pod.get("pod", ""))
    job = f"{pod['namespace']}/{match[1]}" if match and "namespace" in pod else None
    return Placement(index, job=job, guess="the pod's completion index")


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def _is_this_host(host: str) -> bool:
    """Whether an address leads elsewhere on every host."""
    address = _ip_address(host)
    return address.is_loopback or address.is_unspecified if address else host.partition(".")[0] == "localhost"


def _shortened(job: str) -> str:
    """Long names often differ only at their ends, so a hash stands for what is cut off."""
    if len(job) <= MAX_JOB_CHARACTERS:
        return job
    return f"{job[: MAX_JOB_CHARACTERS - 9]}~{hashlib.sha256(job.encode()).hexdigest()[:8]}"
