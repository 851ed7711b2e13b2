"""One run of `hrrd record`: a command or a process, from start to end."""

from __future__ import annotations

import logging
import os
import signal
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hrrd.archive.files.space import Reserve
from hrrd.archive.write.store import Store
from hrrd.archive.write.writer import WriterOptions
from hrrd.capture.interfaces import CapturedProcess, Policy, RecorderSettings, State
from hrrd.capture.planner import Planner, rings_for_one_plan
from hrrd.capture.recorder import Recorder
from hrrd.config.capture import CaptureOptions
from hrrd.discovery.targets import check_apart_from_hrr, find_process
from hrrd.errors import UsageError
from hrrd.gpu.monitor import GpuMonitor
from hrrd.host.limits import raise_open_file_limit
from hrrd.host.procfs import Procfs, Stat
from hrrd.host.signals import CATCHABLE, FATAL, Signal, Signals
from hrrd.host.system import System
from hrrd.main_loop import MainLoop
from hrrd.record.launch import Launch
from hrrd.record.policy import RecordingPolicy
from hrrd.record.relay import SignalRelay
from hrrd.sinks.archive import HRR_VARIABLE, ArchiveSink

log = logging.getLogger(__name__)

_STEP_S = 0.1
_INHERITED = ("group-read", "fallback")
_LINGER_S = 0.5
_ASKING_TO_END = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT}


@dataclass(frozen=True)
class RecordSettings:
    """What a user has asked of one run. With `join_hrr`, an HRR capture that the process names is joined too."""

    output: str
    capture: CaptureOptions
    labels: dict[str, str]
    hrr_bases: tuple[str, ...]
    join_hrr: bool
    reserve: Reserve
    gpu_interval_s: float
    host_name: str | None = None
    max_slowdown: float | None = None


class Outcome(NamedTuple):
    """The summary of a run. `failures` counts the processes whose archives could not be written."""

    exit_code: int
    processes: int
    samples: int
    lost: int
    cpu_ns: int
    bytes_written: int
    failures: int
    left_running: Sequence[Stat] = ()
    """The descendants that have outlived a command."""


class _Recording:
    """A recorder that keeps every process, with the archive and the GPU monitor that it needs, for one `with`."""

    def __init__(self, settings: RecordSettings, planner: Planner, signal_numbers: Iterable[int]) -> None:
        self._plan = plan = planner.exact_plan(settings.capture)
        signals, system = Signals(signal_numbers), System()
        self._procfs = system.procfs
        raise_open_file_limit()
        self._store = Store(settings.output, WriterOptions(reserve=settings.reserve))
        self._gpu = GpuMonitor(interval_s=settings.gpu_interval_s)
        self._gpu.start()
        archive = ArchiveSink(self._store, system.procfs, trust_environment=settings.join_hrr)
        archive.set_hrr_bases(settings.hrr_bases)
        self.recorder = Recorder(system, rings_for_one_plan(plan, _STEP_S), self._gpu, [archive], Policy())
        self.recorder.configure(RecorderSettings(settings.labels, settings.host_name))
        self._loop, self._policy = MainLoop(self.recorder, signals), None
        if settings.capture.strategy not in _INHERITED and not settings.capture.until_exec:
            self._policy = RecordingPolicy(system, self.recorder, planner, settings.capture, settings.max_slowdown)

    def __enter__(self) -> _Recording:
        return self

    def __exit__(self, *_: object) -> None:
        self.recorder.close()
        self._gpu.close()

    def attach(self, stat: Stat, *, before_exec: bool = False) -> CapturedProcess:
        """Raises PerfError."""
        if self._policy:
            return self._policy.attach_before_exec(stat) if before_exec else self._policy.attach(stat)
        attach = self.recorder.attach_before_exec if before_exec else self.recorder.attach
        return attach(stat, self.recorder.new_strategy(self._plan))

    def turn(self, longest_s: float | None = None) -> list[Signal]:
        """Gives the signals that have come."""
        received = self._loop.turn(_STEP_S, longest_s)
        if self._policy:
            self._policy.turn()
        else:
            self.recorder.renew_strategies()
        return received

    def wait_for_the_rest(self) -> list[Stat]:
        """Gives the processes that still run a moment later, when helpers have left and a daemon has forked twice."""
        deadline = time.monotonic() + _LINGER_S
        while self._living() and (left_s := deadline - time.monotonic()) > 0:
            self.turn(left_s)
        return self._living()

    def _living(self) -> list[Stat]:
        """One that is found dead may have forked just before, so look until the rings tell of no new one."""
        seen: dict[CapturedProcess, Stat | None] = {}
        while True:
            self.recorder.drain()
            new = [process for process in self.recorder.processes.values() if process not in seen]
            seen |= {process: None if process.is_ignored else self._procfs.stat(process.pid) for process in new}
            living = [stat for stat in seen.values() if stat and not stat.has_ended]
            if living or not new:
                return living

    def outcome(self, exit_code: int) -> Outcome:
        counts, store = self.recorder.counts(), self._store
        lost = counts.lost + store.dropped_samples
        return Outcome(
            exit_code, counts.folders_opened, counts.samples, lost, counts.cpu_ns, store.bytes_written, store.failures
        )


def planner_for(settings: RecordSettings) -> Planner:
    """Raises HrrdError if the options cannot work here."""
    if settings.capture.until_exec and settings.capture.strategy not in ("auto", *_INHERITED):
        raise UsageError(f"--until-exec needs inherited events, which the strategy {settings.capture.strategy} lacks")
    (planner := Planner()).exact_plan(settings.capture)
    return planner


def record_command(command: Sequence[str], settings: RecordSettings) -> Outcome:
    check_apart_from_hrr(settings.output, [*settings.hrr_bases, os.environ.get(HRR_VARIABLE, "")])
    planner = planner_for(settings)
    return record_launch(Launch(command), planner, settings, before_exec=True)


def record_launch(launch: Launch, planner: Planner, settings: RecordSettings, *, before_exec: bool) -> Outcome:
    with _Recording(settings, planner, CATCHABLE) as recording:
        recorder, relay = recording.recorder, SignalRelay(launch.pid)
        process = recording.attach(find_process(Procfs(), launch.pid), before_exec=before_exec)
        try:
            launch.release()
        except BaseException:
            recorder.discard(process)
            raise
        recorder.open_folder(process)
        while (ending := launch.poll()) is None:
            relay.pass_on(recording.turn())
        recorder.note_exit_status(process, ending)
        left_running = recording.wait_for_the_rest()
    outcome = recording.outcome(128 + ending["signal"] if "signal" in ending else ending["exit_code"])
    return outcome._replace(left_running=left_running)


def record_process(pid: int, seconds: float | None, settings: RecordSettings) -> Outcome:
    check_apart_from_hrr(settings.output, settings.hrr_bases)
    planner = planner_for(settings)
    stat = find_process(Procfs(), pid)
    # A shell has its background jobs ignore SIGINT and SIGQUIT, so those say nothing of what the user wants.
    ending = _ASKING_TO_END | {number for number in FATAL if signal.getsignal(number) != signal.SIG_IGN}
    with _Recording(settings, planner, ending) as recording:
        recorder = recording.recorder
        process = recording.attach(stat)
        recorder.open_folder(process)
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while process.state is not State.ENDED and (left_s := deadline - time.monotonic()) > 0:
            received = recording.turn(left_s)
            if stray := [one.number for one in received if one.number not in _ASKING_TO_END]:
                log.warning("Signal %d (%s) has ended the recording", stray[0], signal.strsignal(stray[0]))
            if received or recorder.has_exited(process):
                break
    outcome = recording.outcome(0)
    return outcome._replace(exit_code=1) if outcome.failures else outcome
