"""Tells what a process that Python's multiprocessing has started is for, from its stack and its threads' names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from hrrd.records import PYTHON_GAP, PYTHON_MODULE, PYTHON_PREFIX, Stack, is_own_code

_PROCESS_FILE = "/multiprocessing/process.py"
_TORCH_SPAWN_FILE = "/torch/multiprocessing/spawn.py"
_WORKER_FILES = (
    *("/torch/utils/data/_utils/worker.py", "/concurrent/futures/process.py"),
    *("/multiprocessing/pool.py", "/multiprocessing/managers.py"),
)
_PROCESS_GROUP_THREADS = ("pt_gloo_runloop", "gloo_tcp_loop", "pt_nccl_watchdg", "pt_nccl_heartbt")


class SpawnTarget(NamedTuple):
    """The function that a process was started to run. A `worker` serves a DataLoader, a pool or a manager."""

    kind: Literal["torch spawn", "worker", "own code", "library"]
    name: str


def spawn_target(stack: Stack) -> SpawnTarget | None:
    """What `Process` has called in a stack of the main thread. None if that does not show."""
    called = None
    for frame in stack.frames:
        if frame.module.path != PYTHON_MODULE:
            continue
        name = frame.function.name if frame.function else None
        if not name or PYTHON_GAP in name:
            called = None
            continue
        function, _, path = name.removeprefix(PYTHON_PREFIX).partition(":")
        if not path.endswith(_PROCESS_FILE):
            called = function, path
            continue
        # `_bootstrap` also sets up and cleans up. Only the `run` of a subclass is a target.
        method = function.rpartition(".")[2]
        if called and (method == "run" or (method == "_bootstrap" and called[0].rpartition(".")[2] == "run")):
            return _target(*called)
        return None
    return None


def is_in_process_group(thread_names: Iterable[str]) -> bool:
    """Whether a process has the threads of a Gloo or NCCL process group of PyTorch's."""
    return any(name in _PROCESS_GROUP_THREADS for name in thread_names)


def _target(function: str, path: str) -> SpawnTarget:
    name = f"{function}:{path}"
    if path.endswith(_TORCH_SPAWN_FILE):
        return SpawnTarget("torch spawn", name)
    if path.endswith(_WORKER_FILES):
        return SpawnTarget("worker", name)
    return SpawnTarget("own code" if is_own_code(path) else "library", name)
