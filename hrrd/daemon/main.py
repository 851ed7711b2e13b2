"""`hrrd serve`: finds processes, captures them and answers scrapes, until it is told to stop."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from prometheus_client import CollectorRegistry

from hrrd.archive.write.store import Store
from hrrd.archive.write.writer import WriterOptions
from hrrd.capture.events.fd_budget import raise_limit
from hrrd.capture.events.host_mappings import kernel_hides_mappings
from hrrd.capture.output.metadata import Describer
from hrrd.capture.planner import Planner
from hrrd.capture.recorder import Recorder
from hrrd.capture.rings.ring_set import RingSet
from hrrd.config.settings import Settings
from hrrd.daemon.metrics.endpoint import Endpoint, tls_context
from hrrd.daemon.metrics.gpu import GpuCollector
from hrrd.daemon.metrics.health import HealthCollector, Snapshot
from hrrd.daemon.metrics.process import ProcessCollector
from hrrd.daemon.metrics.totals import MetricTotals
from hrrd.daemon.policy.admission import Admission
from hrrd.daemon.policy.strategy import StrategyPolicy
from hrrd.daemon.systemd import Notifier
from hrrd.discovery.labels import Pods
from hrrd.discovery.netlink import Netlink
from hrrd.discovery.targets import check_apart_from_hrr, find_process
from hrrd.errors import HrrdError, PerfError
from hrrd.gpu.monitor import GpuMonitor
from hrrd.gpu.processes.users import GpuUsers
from hrrd.host.privileges import Privileges
from hrrd.host.procfs import Procfs, Stat
from hrrd.host.signals import Signals
from hrrd.main_loop import MainLoop
from hrrd.records import SourceStatus

log = logging.getLogger(__name__)

_STEP_S = 0.455
_POLL_S = 0.9
_RETRY_PERF_S = 15
_ALWAYS = {"always": True}
_FIXED_AT_START = ("output", "listen", "reserve", "gpu_interval", "hold_xe", "netlink", "max_locked_memory")


def check_settings(settings: Settings, planner: Planner | None = None) -> None:
    """Raises HrrdError if they cannot work here. It touches neither the archive nor the port."""
    check_apart_from_hrr(settings.output, settings.hrr_bases)
    tls_context(settings.tls_certificate, settings.tls_key, settings.tls_client_ca)
    planner = planner or Planner()
    for rule in (None, *settings.include):
        planner.check(settings.options_for(rule))


def _writer_options(settings: Settings) -> WriterOptions:
    """Data goes a segment at a time, so segments must be small beside the budgets."""
    usual, budget = WriterOptions(), settings.budget
    return WriterOptions(
        segment_bytes=max(16 << 10, min(usual.segment_bytes, (budget.max_bytes or 2**63) // 32)),
        segment_ns=max(10**9, min(usual.segment_ns, (budget.max_age_ns or 2**63) // 8)),
        reserve=settings.reserve,
    )


def serve(load: Callable[[], Settings]) -> None:
    """`load` is called again at each SIGHUP."""
    signals = Signals([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
    with contextlib.ExitStack() as cleanup:
        Daemon(load, cleanup).run(signals)


class Daemon:
    def __init__(self, load: Callable[[], Settings], cleanup: contextlib.ExitStack) -> None:
        raise_limit()
        self._load, self._notifier = load, Notifier()
        self._procfs, self._planner = Procfs(), Planner()
        settings = load()
        check_settings(settings, self._planner)
        named = [find_process(self._procfs, pid) for pid in settings.pids]

        self._health = HealthCollector(self._procfs)
        self._endpoint = Endpoint(*settings.listen, registry := CollectorRegistry(), self._health.check)
        self._store = Store(settings.output, _writer_options(settings), settings.budget)
        self._gpu = cleanup.enter_context(GpuMonitor(interval_s=settings.gpu_interval, hold_xe=settings.hold_xe))
        # Before the recorder, so that it is closed after it, and tells of the last exits.
        self._netlink = cleanup.enter_context(contextlib.closing(Netlink(wanted=settings.netlink)))
        self._describer = Describer(self._procfs)
        rings = RingSet(max_bytes=settings.max_locked_memory, rationed=True)
        self._recorder = Recorder(self._store, self._gpu, self._describer, rings, roll_up=True)
        cleanup.callback(self._recorder.close)
        self._gpu_users = GpuUsers(self._procfs.root, self._gpu.has_devices, self._gpu.named_pids)
        self._gpu_users.start()
        cleanup.callback(self._gpu_users.stop)
        self._governor = StrategyPolicy(self._recorder, self._describer, self._planner, settings)
        self._admission = Admission(self._recorder, self._describer, self._governor, self._gpu_users)
        self._book = MetricTotals(settings.max_series, settings.series_grace)
        self._recorder.filing.on_batch, self._recorder.after_drain = self._book.add, self._hear
        for collector in (ProcessCollector(self._book), self._health, GpuCollector(self._gpu, self._book.comm_of)):
            registry.register(collector)

        self._mappings = self._follow_mappings()
        self._config_ok = True
        self._told: list[SourceStatus] = []
        self._retry_s = time.monotonic() + _RETRY_PERF_S
        self._apply(settings, named)

    def run(self, signals: Signals) -> None:
        loop, next_poll_s = MainLoop(self._recorder, signals, _STEP_S), time.monotonic() + _POLL_S
        self._admission.poll()
        self._admission.admit()
        self._publish()
        self._endpoint.start()
        log.info("Serving %s/metrics; the archive is in %s", self._endpoint.url, self._governor.settings.output)
        if os.environ.get("INVOCATION_ID") and not self._endpoint.is_loopback:
            cure = "systemctl set-property hrrd IPAddressAllow=ADDRESS/PREFIX"
            log.info("The shipped unit admits only localhost; for a Prometheus elsewhere, run: %s", cure)
        self._notifier.ready()
        while True:
            for number, _ in loop.turn(0.02 if self._admission.has_backlog else None):
                if number in (signal.SIGINT, signal.SIGTERM):
                    self._notifier.stopping()
                    return
                self._obey(number)
                next_poll_s = 0
            if is_due := time.monotonic() >= next_poll_s:
                next_poll_s = time.monotonic() + _POLL_S
                self._admission.poll()
            self._admission.admit()
            if is_due:
                self._look_after()
            loop.interval_s = _STEP_S if self._recorder.attachments or self._recorder.rings.by_cpu else 2 * _STEP_S

    def _hear(self) -> None:
        news = self._netlink.take()
        self._admission.look_again(news.changed)
        for pid in news.changed & self._recorder.processes.keys():
            self._recorder.processes[pid].needs_judging = True
        for ended in news.exits:
            self._recorder.upkeep.note_exit(ended)

    def _look_after(self) -> None:
        if self._planner.refusal and time.monotonic() >= self._retry_s:
            self._retry_s = time.monotonic() + _RETRY_PERF_S
            with contextlib.suppress(HrrdError):
                self._planner.check(self._governor.settings.capture)
        workers = self._admission.poller.workers()
        changed = self._governor.throttle.update(self._governor.settings.max_cpu, workers, self._recorder.records)
        self._governor.review(now=changed)
        self._book.sweep()
        self._publish()

    def _obey(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._notifier.reloading()
            self._reload()
            self._notifier.ready()
        else:
            self._governor.pause(number == signal.SIGUSR1)
            log.info(
                "Paused: no perf event is open on any process" if number == signal.SIGUSR1 else "Resumed", extra=_ALWAYS
            )

    def _reload(self) -> None:
        old = self._governor.settings
        try:
            new = self._load()
            check_settings(new, self._planner)
            if bool(new.tls_certificate) != bool(old.tls_certificate):
                raise HrrdError("to switch TLS on or off, restart hrrd")
            stats = (self._procfs.stat(pid) if pid in old.pids else find_process(self._procfs, pid) for pid in new.pids)
            named = [stat for stat in stats if stat]
            kept = {name: getattr(old, name) for name in _FIXED_AT_START if getattr(new, name) != getattr(old, name)}
            self._apply(replace(new, **kept), named)
        except HrrdError as error:
            self._config_ok = False
            log.error("Not reloaded, so the old settings stay: %s", error, extra=_ALWAYS)
            return
        self._config_ok = True
        self._governor.review(now=True)
        log.info("Reloaded%s", f"; a change of {', '.join(kept)} takes a restart" if kept else "", extra=_ALWAYS)

    def _apply(self, settings: Settings, named: list[Stat]) -> None:
        self._endpoint.tls = tls_context(settings.tls_certificate, settings.tls_key, settings.tls_client_ca)
        self._governor.settings = settings
        self._describer.labels, self._describer.hrr_bases = settings.labels, settings.hrr_bases
        self._describer.host_name = settings.host_name
        self._describer.pods = Pods(settings.pod_logs, os.environ)
        self._recorder.descriptors.set_budget(settings.max_descriptors)
        self._recorder.filing.max_open = settings.max_captures
        self._store.set_budget(settings.budget)
        self._book.max_series, self._book.grace_s = settings.max_series, settings.series_grace
        self._admission.apply(named)

    def _follow_mappings(self) -> SourceStatus:
        if self._planner.refusal or not Privileges.read().may_monitor or not kernel_hides_mappings():
            return SourceStatus("mappings", "working")
        cure = "grant CAP_SYS_PTRACE"
        try:
            self._gpu_users.mapped_paths = self._recorder.follow_bystanders().paths
        except PerfError as error:
            return SourceStatus("mappings", "failed", f"other users' processes get no names ({error.reason}); {cure}")
        return SourceStatus(
            "mappings", "absent", f"other users' processes that are older than hrrd get no names; {cure}"
        )

    def _statuses(self) -> list[SourceStatus]:
        shortage = self._recorder.rings.shortage
        rings = SourceStatus("rings", "failed" if shortage else "working", shortage or "")
        own = [*self._planner.statuses(), rings, self._mappings, *self._netlink.statuses(), *self._gpu_users.statuses()]
        for status in own:
            is_news = status not in self._told and (status.state != "working" or self._told)
            if is_news and not (status.state == "absent" and status in self._netlink.statuses()):
                level = logging.WARNING if status.state == "failed" else logging.INFO
                log.log(level, "%s: %s", status.source, status.reason or status.state)
        self._told = own
        return [*own, self._store.status, *self._gpu.statuses()]

    def _publish(self) -> None:
        recorder, governor, admission, store = self._recorder, self._governor, self._admission, self._store
        settings, is_paused = governor.settings, governor.paused_ns is not None
        strategies = Counter(p.plan.strategy for p in recorder.processes.values() if not p.is_ignored)
        self._health.snapshot = Snapshot(
            statuses=self._statuses(),
            values={
                "samples": recorder.tally.samples,
                "lost_samples": recorder.tally.lost,
                "skipped_threads": recorder.skipped_threads,
                "skipped_processes": admission.skipped_total,
                "capture_failures": admission.failures + recorder.upkeep.failures,
                "archive_written_bytes": store.bytes_written,
                "archive_dropped_samples": store.dropped_samples,
                "archive_failures": store.failures,
                "netlink_overflows": self._netlink.overflows,
                "self_cpu_seconds": governor.throttle.cpu_seconds,
                "captured_processes": strategies.total(),
                "waiting_processes": len(admission.skipped),
                "uninspected_processes": len(self._gpu_users.uninspected),
                "paused": is_paused,
                "throttle_level": governor.throttle.level,
                "config_ok": self._config_ok,
                "archive_size_bytes": store.used_bytes,
            },
            budgets={
                "captures": (recorder.tally.open, settings.max_captures),
                "descriptors": (recorder.descriptors.used, recorder.descriptors.limit),
                "events": (governor.events, settings.max_events),
                "locked_memory": (recorder.rings.locked_bytes, settings.max_locked_memory),
                "series": (self._book.series, settings.max_series),
                "cpu": (governor.throttle.share, settings.max_cpu),
            },
            strategies=strategies,
            worker_pids=tuple(admission.poller.workers()),
        )
        self._notifier.alive("Paused" if is_paused else f"Capturing {recorder.tally.open} processes")
