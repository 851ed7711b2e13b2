"""One run of `hrrd record`: a command or a process, from start to end."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hrrd.archive.files.space import Reserve
from hrrd.archive.write.store import Store
from hrrd.archive.write.writer import WriterOptions
from hrrd.capture.interfaces import Plan, Policy, RecorderSettings, State
from hrrd.capture.planner import make_plan, rings_for_one_plan
from hrrd.capture.recorder import Recorder
from hrrd.config.capture import CaptureOptions
from hrrd.discovery.targets import check_apart_from_hrr, find_process
from hrrd.gpu.monitor import GpuMonitor
from hrrd.host.limits import raise_open_file_limit
from hrrd.host.procfs import Procfs
from hrrd.host.signals import Signal, Signals
from hrrd.host.system import System
from hrrd.main_loop import MainLoop
from hrrd.record.launch import Launch
from hrrd.sinks.archive import HRR_VARIABLE, ArchiveSink

_STEP_S = 0.1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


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


class Outcome(NamedTuple):
    """The summary of a run. `failures` counts the processes whose archives could not be written."""

    exit_code: int
    processes: int
    samples: int
    lost: int
    cpu_ns: int
    bytes_written: int
    failures: int


class _Recording:
    """A recorder that keeps every process, with the archive and the GPU monitor that it needs, for one `with`."""

    def __init__(self, settings: RecordSettings, plan: Plan) -> None:
        signals, system = Signals([*_STOP_SIGNALS, signal.SIGCHLD]), System()
        raise_open_file_limit()
        self._store = Store(settings.output, WriterOptions(reserve=settings.reserve))
        self._gpu = GpuMonitor(interval_s=settings.gpu_interval_s)
        self._gpu.start()
        archive = ArchiveSink(self._store, system.procfs, trust_environment=settings.join_hrr)
        archive.set_hrr_bases(settings.hrr_bases)
        self.recorder = Recorder(system, rings_for_one_plan(plan, _STEP_S), self._gpu, [archive], Policy())
        self.recorder.configure(RecorderSettings(settings.labels, settings.host_name))
        self._loop = MainLoop(self.recorder, signals)

    def __enter__(self) -> _Recording:
        return self

    def __exit__(self, *_: object) -> None:
        self.recorder.close()
        self._gpu.close()

    def turn(self, longest_s: float | None = None) -> list[Signal]:
        """Gives the signals that ask for the run to stop."""
        received = self._loop.turn(_STEP_S, longest_s)
        self.recorder.follow_cpus()
        return [one for one in received if one.number != signal.SIGCHLD]

    def outcome(self, exit_code: int) -> Outcome:
        counts, store = self.recorder.counts(), self._store
        lost = counts.lost + store.dropped_samples
        return Outcome(
            exit_code, counts.folders_opened, counts.samples, lost, counts.cpu_ns, store.bytes_written, store.failures
        )


def record_command(command: Sequence[str], settings: RecordSettings) -> Outcome:
    check_apart_from_hrr(settings.output, [*settings.hrr_bases, os.environ.get(HRR_VARIABLE, "")])
    plan = make_plan(settings.capture)
    return record_launch(Launch(command), plan, settings, before_exec=True)


def record_launch(launch: Launch, plan: Plan, settings: RecordSettings, *, before_exec: bool) -> Outcome:
    with _Recording(settings, plan) as recording:
        recorder = recording.recorder
        attach = recorder.attach_before_exec if before_exec else recorder.attach
        process = attach(find_process(Procfs(), launch.pid), recorder.new_strategy(plan))
        try:
            launch.release()
        except BaseException:
            recorder.discard(process)
            raise
        recorder.open_folder(process)
        while (ending := launch.poll()) is None:
            for number, from_terminal in recording.turn():
                if not from_terminal:  # a terminal signals the command itself
                    os.kill(launch.pid, number)
        recorder.note_exit_status(process, ending)
    return recording.outcome(128 + ending["signal"] if "signal" in ending else ending["exit_code"])


def record_process(pid: int, seconds: float | None, settings: RecordSettings) -> Outcome:
    check_apart_from_hrr(settings.output, settings.hrr_bases)
    plan = make_plan(settings.capture)
    stat = find_process(Procfs(), pid)
    with _Recording(settings, plan) as recording:
        recorder = recording.recorder
        process = recorder.attach(stat, recorder.new_strategy(plan))
        recorder.open_folder(process)
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while process.state is not State.ENDED and (left_s := deadline - time.monotonic()) > 0:
            if recording.turn(left_s) or recorder.has_exited(process):
                break
    outcome = recording.outcome(0)
    return outcome._replace(exit_code=1) if outcome.failures else outcome
