"""`hrrd serve`: finds processes, captures them and answers scrapes, until it is told to stop."""

from __future__ import annotations

import errno
import logging
import signal
import time
from dataclasses import dataclass

from prometheus_client import CollectorRegistry

from hrrd.archive.retention import Budget
from hrrd.archive.space import Reserve
from hrrd.archive.store import Store
from hrrd.archive.writer import WriterOptions
from hrrd.capture.describe import Describer
from hrrd.capture.descriptors import raise_limit
from hrrd.capture.options import CaptureOptions
from hrrd.capture.plan import Plan
from hrrd.capture.recorder import Recorder
from hrrd.discovery.poller import Poller
from hrrd.discovery.selector import Selector
from hrrd.errors import PerfError
from hrrd.gpu.monitor import GpuMonitor
from hrrd.host.procfs import Procfs
from hrrd.records import SourceStatus
from hrrd.service.endpoint import Endpoint
from hrrd.service.gpu_metrics import GpuCollector
from hrrd.service.loop import Loop
from hrrd.service.metrics import HealthCollector, ProcessCollector
from hrrd.service.signals import Signals
from hrrd.service.targets import check_apart_from_hrr, find_process

log = logging.getLogger(__name__)

_STEP_S = 0.31
_POLL_S = 0.9


@dataclass(frozen=True)
class ServeSettings:
    output: str
    listen: tuple[str, int]
    capture: CaptureOptions
    pids: tuple[int, ...]
    selector: Selector
    labels: dict[str, str]
    hrr_bases: tuple[str, ...]
    budget: Budget
    reserve: Reserve
    gpu_interval_s: float
    hold_xe: bool


def writer_options(budget: Budget, reserve: Reserve) -> WriterOptions:
    """Data goes a segment at a time, so segments must be small beside the budgets."""
    usual = WriterOptions()
    return WriterOptions(
        segment_bytes=max(16 << 10, min(usual.segment_bytes, (budget.max_bytes or 2**63) // 32)),
        segment_ns=max(10**9, min(usual.segment_ns, (budget.max_age_ns or 2**63) // 8)),
        reserve=reserve,
    )


def serve(settings: ServeSettings) -> None:
    check_apart_from_hrr(settings.output, settings.hrr_bases)
    signals = Signals([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    raise_limit()
    procfs = Procfs()
    plan = Plan.make(settings.capture)
    named = [find_process(procfs, pid) for pid in settings.pids]
    registry = CollectorRegistry()
    endpoint = Endpoint(*settings.listen, registry)
    store = Store(settings.output, writer_options(settings.budget, settings.reserve), settings.budget)
    gpu = GpuMonitor(interval_s=settings.gpu_interval_s, hold_xe=settings.hold_xe)
    gpu.start()
    recorder = Recorder(store, gpu, Describer(procfs, settings.labels, settings.hrr_bases), roll_up=True)

    def statuses() -> list[SourceStatus]:
        absent = [SourceStatus(f"counter {name}", "absent", reason) for name, reason in plan.absent.items()]
        return [SourceStatus("perf", "working"), *absent, store.status, *gpu.statuses()]

    def comm_of(pid: int) -> str | None:
        return process.comm if (process := recorder.processes.get(pid)) else None

    registry.register(ProcessCollector(recorder))
    registry.register(HealthCollector(recorder, store, statuses))
    registry.register(GpuCollector(gpu, comm_of))
    try:
        for stat in named:
            if stat.pid not in recorder.processes:
                recorder.attach(stat, plan)
        poller, refused = Poller(procfs), set()
        loop, next_poll_s = Loop(recorder, signals, _STEP_S), 0.0
        endpoint.start()
        log.info("Serving %s/metrics; the archive is in %s", endpoint.url, settings.output)
        while not loop.turn():
            if settings.selector and time.monotonic() >= next_poll_s:
                next_poll_s = time.monotonic() + _POLL_S
                for stat in poller.poll(recorder.processes):
                    if (stat.pid, stat.start_ticks) in refused or not settings.selector.matches(procfs, stat):
                        continue
                    recorder.drain()
                    if stat.pid not in recorder.processes:
                        try:
                            recorder.attach(stat, plan)
                        except PerfError as error:
                            refused.add((stat.pid, stat.start_ticks))
                            log.log(logging.DEBUG if error.errno == errno.ESRCH else logging.WARNING, "%s", error)
    finally:
        recorder.close()
        gpu.close()
