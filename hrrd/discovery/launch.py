"""Reads how a process was launched: a short list of its variables, and what kind of program it runs."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hrrd.discovery.script import is_spawned, script_of
from hrrd.host.blocking_reads import BlockedError
from hrrd.host.files import to_text
from hrrd.host.procfs import Procfs
from hrrd.records import is_python_interpreter

VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "NODE_RANK"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    *("PMIX_RANK", "PMIX_NAMESPACE", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    "JOB_COMPLETION_INDEX",
)
"""All that is kept of an environment. docs/jobs.md lists them."""
MAX_VALUE_BYTES = 255

_NAMES = frozenset(name.encode() for name in VARIABLES)
_LAUNCHERS = {
    *("torchrun", "-m torch.distributed.run", "-m torch.distributed.launch", "accelerate"),
    *("deepspeed", "ds", "-m deepspeed.launcher.launch", "srun"),
    *("mpirun", "mpiexec", "mpiexec.hydra", "hydra_pmi_proxy", "orterun", "orted", "prterun", "prted"),
}
_LAUNCHERS_OF_MANY_JOBS = {"ray", "raylet"}
_HYDRA_PROXY = re.compile(rb"[^\0]*\0(?:.*\0)?--control-port\0([^\0]{1,255})\0", re.DOTALL)
_MAX_WRAPPERS = 4


class LaunchFacts(NamedTuple):
    """What tells a process's rank and job.

    `is_overwritten` says that the environment of its exec is gone, in whole or in part. `is_spawned` says that
    Python's multiprocessing has started it with the spawn method. `network` is a short name for its network
    namespace on this boot of this host, and `mpi_server` is the address of the mpiexec that has started it.
    """

    variables: Mapping[str, str] = {}
    is_overwritten: bool = False
    is_python: bool = False
    is_launcher: bool = False
    serves_many_jobs: bool = False
    is_spawned: bool = False
    network: str = ""
    mpi_server: str | None = None

    @property
    def may_have_other_variables(self) -> bool:
        """Whether its memory is worth a look. Python programs often set their own ranks."""
        is_settled = self.is_launcher or self.variables.keys() >= {"RANK", "LOCAL_RANK"}
        return self.is_overwritten or (self.is_python and not is_settled)


def listed_variables(entries: Iterable[bytes]) -> dict[str, str]:
    """Those of VARIABLES among entries of the form `NAME=value`. Of two with one name, getenv gives the first."""
    found: dict[str, str] = {}
    for name, _, value in (entry.partition(b"=") for entry in entries):
        if name in _NAMES and 0 < len(value) <= MAX_VALUE_BYTES:
            found.setdefault(name.decode(), to_text(value))
    return found


def read_launch(procfs: Procfs, pid: int, boot_id: str) -> LaunchFacts:
    """Raises OSError if its environment cannot be read: BlockedError if it is worth trying again."""
    command_line = procfs.command_line(pid) or b""
    entries = procfs.read_memory_file(pid, "environ").removesuffix(b"\0").split(b"\0")
    if not command_line and entries == [b""]:  # an exec is reported before the kernel has put both in place
        raise BlockedError
    variables = listed_variables(entries)
    program, namespace = procfs.call_with_deadline(
        pid, "exec lock", lambda: (procfs.link(pid, "exe"), procfs.link(pid, "ns/net"))
    )
    name = script_of(command_line) or os.path.basename(to_text(command_line.partition(b"\0")[0]))
    return LaunchFacts(
        variables,
        is_overwritten=not all(b"=" in entry for entry in entries),
        is_python=is_python_interpreter(program),
        is_launcher=name in _LAUNCHERS or name in _LAUNCHERS_OF_MANY_JOBS,
        serves_many_jobs=name in _LAUNCHERS_OF_MANY_JOBS,
        is_spawned=is_spawned(command_line),
        network=hashlib.sha256(f"{boot_id} {namespace}".encode()).hexdigest()[:8],
        mpi_server=_hydra_address(procfs, pid) if "PMI_RANK" in variables else None,
    )


def _hydra_address(procfs: Procfs, pid: int) -> str | None:
    """MPICH's mpiexec names its job in no variable, but it tells its proxy on each host where to connect."""
    stat = procfs.stat(pid)
    for _ in range(_MAX_WRAPPERS + 1):
        if not (stat := stat and procfs.stat(stat.parent_pid)):
            break
        if stat.comm == "hydra_pmi_proxy":
            match = _HYDRA_PROXY.match(procfs.command_line(stat.pid) or b"")
            return to_text(match[1]) if match else None
    return None
