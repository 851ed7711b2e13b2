"""One run of `hrrd record`: a command or a process, from start to end."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hrrd.archive.files.space import Reserve
from hrrd.archive.write.store import Store
from hrrd.archive.write.writer import WriterOptions
from hrrd.capture.events.fd_budget import raise_limit
from hrrd.capture.events.plan import Plan
from hrrd.capture.output.metadata import HRR_VARIABLE, Describer
from hrrd.capture.recorder import Recorder
from hrrd.capture.rings.ring_set import RING_BYTES, RingSet
from hrrd.config.capture import CaptureOptions
from hrrd.discovery.targets import check_apart_from_hrr, find_process
from hrrd.gpu.monitor import GpuMonitor
from hrrd.host.cpus import online_cpus
from hrrd.host.procfs import Procfs
from hrrd.host.signals import Signals
from hrrd.main_loop import MainLoop
from hrrd.record.launch import Launch

_STEP_S = 0.1
_ALL_RINGS_BYTES = 128 << 20
_LARGEST_RING_BYTES = 8 << 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@dataclass(frozen=True)
class RecordSettings:
    output: str
    capture: CaptureOptions
    labels: dict[str, str]
    hrr_bases: tuple[str, ...]
    join_hrr: bool
    reserve: Reserve
    gpu_interval_s: float
    host_name: str | None = None


@dataclass
class Outcome:
    """`failures` counts the processes whose archives could not be written."""

    exit_code: int = 0
    processes: int = 0
    samples: int = 0
    lost: int = 0
    cpu_ns: int = 0
    bytes_written: int = 0
    failures: int = 0


def _rings_for(plan: Plan) -> RingSet:
    """Large enough for a step's samples. Some events come in bursts, at no rate that is known."""
    options = plan.options
    wanted = _STEP_S * options.frequency_hz * (options.stack_bytes if plan.unwinds else 512)
    if options.period or plan.period is None or (plan.has_wait_stacks and not plan.wait_period_ns):
        wanted = _LARGEST_RING_BYTES
    size = RING_BYTES
    while size < min(2 * wanted, _LARGEST_RING_BYTES) and 2 * size * len(online_cpus()) <= _ALL_RINGS_BYTES:
        size *= 2
    return RingSet(size, rationed=plan.wait_period_ns > 0)


@contextlib.contextmanager
def _recording(settings: RecordSettings, plan: Plan, outcome: Outcome) -> Iterator[tuple[Recorder, MainLoop]]:
    signals = Signals([*_STOP_SIGNALS, signal.SIGCHLD])
    raise_limit()
    store = Store(settings.output, WriterOptions(reserve=settings.reserve))
    gpu = GpuMonitor(interval_s=settings.gpu_interval_s)
    gpu.start()
    describer = Describer(
        Procfs(), settings.labels, settings.hrr_bases, trust_environment=settings.join_hrr, host_name=settings.host_name
    )
    recorder = Recorder(store, gpu, describer, _rings_for(plan), roll_up=False)
    try:
        yield recorder, MainLoop(recorder, signals, _STEP_S)
    finally:
        recorder.close()
        gpu.close()
    tally = recorder.tally
    outcome.processes, outcome.samples, outcome.cpu_ns = tally.processes, tally.samples, tally.cpu_ns
    outcome.lost = tally.lost + store.dropped_samples
    outcome.bytes_written, outcome.failures = store.bytes_written, store.failures


def record_command(command: Sequence[str], settings: RecordSettings) -> Outcome:
    check_apart_from_hrr(settings.output, [*settings.hrr_bases, os.environ.get(HRR_VARIABLE, "")])
    plan = Plan.make(settings.capture)
    return record_launch(Launch(command, trampolines=settings.capture.python), plan, settings, before_exec=True)


def record_launch(launch: Launch, plan: Plan, settings: RecordSettings, *, before_exec: bool) -> Outcome:
    outcome = Outcome()
    with _recording(settings, plan, outcome) as (recorder, loop):
        stat = find_process(Procfs(), launch.pid)
        process = recorder.attach(stat, recorder.new_attachment(plan), before_exec=before_exec)
        try:
            launch.release()
        except BaseException:
            recorder.discard(process)
            raise
        recorder.open_folder(process)
        while (ending := launch.poll()) is None:
            for number, from_terminal in loop.turn():
                if number != signal.SIGCHLD and not from_terminal:  # a terminal signals the command itself
                    os.kill(launch.pid, number)
        process.exit_details = ending
    outcome.exit_code = 128 + ending["signal"] if "signal" in ending else ending["exit_code"]
    return outcome


def record_process(pid: int, seconds: float | None, settings: RecordSettings) -> Outcome:
    check_apart_from_hrr(settings.output, settings.hrr_bases)
    plan = Plan.make(settings.capture)
    stat = find_process(Procfs(), pid)
    outcome = Outcome()
    with _recording(settings, plan, outcome) as (recorder, loop):
        process = recorder.attach(stat, recorder.new_attachment(plan))
        recorder.open_folder(process)
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while process.end is None and (left_s := deadline - time.monotonic()) > 0:
            if any(received.number != signal.SIGCHLD for received in loop.turn(left_s)):
                break
            if recorder.has_exited(process):
                break
    outcome.exit_code = int(outcome.failures > 0)
    return outcome
