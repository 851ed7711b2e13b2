"""Follows how each process that has a folder was launched, which gives it the labels of its rank and job."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hrrd.capture.sources.base import Source
from hrrd.capture.sources.environment_reader import EnvironmentRead, EnvironmentReader
from hrrd.capture.sources.spawned_ranks import SpawnedRanks
from hrrd.capture.tasks.process import CapturedProcess, State
from hrrd.capture.tasks.table import ProcessTable
from hrrd.discovery.launch import LaunchFacts, read_launch
from hrrd.discovery.launch_tree import LaunchTree
from hrrd.host.blocking_reads import BlockedError
from hrrd.host.costs import CostLedger
from hrrd.host.live_environment import LiveEnvironment
from hrrd.host.procfs import Procfs

_SHORTEST_REST_NS, _LONGEST_REST_NS = 900_000_000, 15 * 10**9
_RESTS_IN_A_LIFE = 8
_TRIES = 3  # just after an exec, the C library is not there yet
_MAX_ANCESTORS = 32


@dataclass(eq=False)
class _LaunchedProgram:
    """What is known of the program that a process runs. `name` is its exec's time and its name when it was read.

    `later` are the variables that were found in its memory, for which it was last asked at `looked_ns`.
    """

    name: tuple[int, str] | None = None
    launch: LaunchFacts = field(default_factory=LaunchFacts)
    pod: Mapping[str, str] = field(default_factory=dict)
    is_blocked: bool = False
    later: dict[str, str] = field(default_factory=dict)
    environment: LiveEnvironment | None = None
    version: int | None = None
    tries_left: int = _TRIES
    named_ns: int = 0
    looked_ns: int = 0
    looked_cpu_ns: int | None = None


class LaunchSource(Source):
    """Reads a program's environment once from procfs and, if that may not be all, again and again from its memory.

    A variable that has been seen stays until the next exec. A process whose labels change is marked as changed.
    """

    def __init__(self, table: ProcessTable, procfs: Procfs, costs: CostLedger) -> None:
        self._table, self._procfs, self._boot_id = table, procfs, procfs.boot_id()
        self._tree: LaunchTree[CapturedProcess] = LaunchTree()
        self._spawned, self._reader = SpawnedRanks(self._tree), EnvironmentReader(procfs, costs)
        self._programs: dict[CapturedProcess, _LaunchedProgram] = {}
        self._followed: dict[CapturedProcess, _LaunchedProgram] = {}
        """Those whose memory is read."""
        self._under_way: dict[int, CapturedProcess] = {}
        """By pid."""
        self._now_ns = self._turn_ns = 0

    def labels(self, process: CapturedProcess, pod: Mapping[str, str], *, is_alive: bool) -> dict[str, str]:
        """`pod` has the labels of its pod. One that is gone before it is first read gets its parent's."""
        for ancestor in reversed(list(itertools.islice(_ancestors(process), _MAX_ANCESTORS))):
            program = self._programs.get(ancestor)
            is_wanted = not ancestor.is_ignored and ancestor.state is not State.ENDED
            if is_wanted and not (program and program.name == _name_of(ancestor)):
                self._refresh(ancestor, program.pod if program else pod, is_alive=self._table.is_still_there(ancestor))
        self._refresh(process, pod, is_alive=is_alive)
        self._mark_changed(but=process)
        return self._tree.labels(process)

    def step(self, now_ns: int) -> None:
        self._now_ns = now_ns
        self._receive()
        if now_ns >= self._turn_ns:
            self._turn_ns = now_ns + _SHORTEST_REST_NS
            for process, program in self._followed.items():
                rest_ns = min(_LONGEST_REST_NS, (now_ns - program.named_ns) // _RESTS_IN_A_LIFE)
                if now_ns - program.looked_ns >= rest_ns and process.clock.cpu_ns != program.looked_cpu_ns:
                    self._ask(process, program)
        self._spawned.number(now_ns)
        self._mark_changed()

    def collect(self, process: CapturedProcess, now_ns: int) -> None:
        self._spawned.look_at(process)
        if (program := self._programs.get(process)) and program.is_blocked and process.threads:
            self._refresh(process, program.pod, is_alive=self._table.is_still_there(process))
            self._mark_changed()

    def stop(self, process: CapturedProcess) -> None:
        if self._programs.pop(process, None):
            self._followed.pop(process, None)
            self._spawned.remove(process)
            self._tree.remove(process)

    def flush(self, now_ns: int) -> None:
        self._reader.close()
        self._receive()
        self._spawned.number(now_ns)
        self._mark_changed()

    def _refresh(self, process: CapturedProcess, pod: Mapping[str, str], *, is_alive: bool) -> None:
        is_new = process not in self._programs
        program = self._programs.setdefault(process, _LaunchedProgram())
        is_stale = is_alive and program.name != _name_of(process)
        if is_stale:
            self._read(process, program)
        if is_new or is_stale or pod != program.pod:
            program.pod = pod
            self._put(process, program)

    def _read(self, process: CapturedProcess, program: _LaunchedProgram) -> None:
        """A new name is a new title, or an exec of which the strategy has no record."""
        try:
            launch = read_launch(self._procfs, process.pid, self._boot_id)
        except OSError as error:
            program.is_blocked = isinstance(error, BlockedError)
            if not program.is_blocked:
                program.name = _name_of(process)
            return
        before, known = program.launch, program.name
        has_new_variables = not launch.is_overwritten and launch.variables != before.variables
        if known is None or known[0] != process.exec_ns or has_new_variables:
            if known:
                self._tree.note_exec(process)
            if launch.is_overwritten:  # the last read may have been of this program already
                launch = launch._replace(variables={**before.variables, **program.later, **launch.variables})
            program.launch, program.later = launch, {}
        elif launch.is_launcher:
            program.launch = before._replace(is_launcher=True, serves_many_jobs=launch.serves_many_jobs)
        program.name, program.named_ns, program.is_blocked = _name_of(process), self._now_ns, False
        if launch.is_spawned:
            self._spawned.add(process)
        self._followed.pop(process, None)
        program.environment, program.version, program.tries_left = None, None, _TRIES
        if launch.may_have_other_variables:
            program.environment, self._followed[process] = LiveEnvironment(self._procfs, process.pid), program
            self._ask(process, program)

    def _put(self, process: CapturedProcess, program: _LaunchedProgram) -> None:
        parent = next((ancestor for ancestor in _ancestors(process) if ancestor in self._programs), None)
        self._tree.put(process, parent, program.launch, program.later, program.pod)

    def _ask(self, process: CapturedProcess, program: _LaunchedProgram) -> None:
        program.looked_cpu_ns = None
        if program.environment and not process.all_threads_exited and process.pid not in self._under_way:
            program.looked_ns, program.looked_cpu_ns = self._now_ns, process.clock.cpu_ns
            self._under_way[process.pid] = process
            self._reader.ask(EnvironmentRead(process.pid, program.environment, program.version))

    def _receive(self) -> None:
        for read in self._reader.take_done():
            process = self._under_way.pop(read.pid)
            if (program := self._followed.get(process)) is None or program.environment is not read.environment:
                continue
            program.version = read.version
            if isinstance(read.error, BlockedError):
                program.looked_cpu_ns = None
            elif read.error or not program.launch.is_python:
                program.tries_left -= 1
                if not program.tries_left or isinstance(read.error, PermissionError):
                    del self._followed[process]
            known = {**program.launch.variables, **program.later}
            # The pid may have gone to another process before the read.
            if read.variables and not read.variables.items() <= known.items() and self._table.is_still_there(process):
                program.later |= read.variables
                self._put(process, program)

    def _mark_changed(self, but: CapturedProcess | None = None) -> None:
        for process in self._tree.take_changed():
            if process is not but:
                self._table.mark_changed(process)


def _name_of(process: CapturedProcess) -> tuple[int, str]:
    return process.exec_ns, process.comm


def _ancestors(process: CapturedProcess) -> Iterator[CapturedProcess]:
    while process.parent:
        yield (process := process.parent)
