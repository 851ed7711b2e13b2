"""The daemon's Prometheus series, apart from the GPUs'. docs/metrics.md lists them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hrrd.archive.store import Store
from hrrd.capture.recorder import Recorder
from hrrd.records import SourceStatus

_PROCESS = ["pid", "comm"]
_NAMED_COUNTERS = {
    "task-clock": ("hrrd_process_cpu_seconds", "CPU time of the process since its capture began.", 1e-9),
    "page-faults": ("hrrd_process_page_faults", "Page faults of the process.", 1),
    "context-switches": ("hrrd_process_context_switches", "Context switches of the process.", 1),
}


class ProcessCollector(Collector):
    """Runs on a scrape's thread. It copies what the loop last published, and takes no lock that the drain needs."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def collect(self) -> Iterator[Metric]:
        named = {
            key: CounterMetricFamily(name, text, labels=_PROCESS) for key, (name, text, _) in _NAMED_COUNTERS.items()
        }
        events = CounterMetricFamily(
            "hrrd_process_events", "Other counters of the process.", labels=[*_PROCESS, "event"]
        )
        samples = CounterMetricFamily("hrrd_process_samples", "Samples taken of the process.", labels=_PROCESS)
        lost = CounterMetricFamily("hrrd_process_lost_samples", "Records that the kernel dropped.", labels=_PROCESS)
        children = CounterMetricFamily(
            "hrrd_process_children_cpu_seconds", "CPU time of short-lived children rolled up here.", labels=_PROCESS
        )
        for process in list(self._recorder.processes.values()):
            if process.outlet is None:
                continue
            labels = [str(process.pid), process.comm]
            for counter, total in zip(process.plan.info.counters, process.totals, strict=True):
                if counter.name in named:
                    named[counter.name].add_metric(labels, total * _NAMED_COUNTERS[counter.name][2])
                elif process.pmu_has_run or not counter.multiplexable:
                    events.add_metric([*labels, counter.name], total)
            samples.add_metric(labels, process.samples)
            lost.add_metric(labels, process.lost)
            if process.children_cpu_ns:
                children.add_metric(labels, process.children_cpu_ns * 1e-9)
        yield from (*named.values(), events, samples, lost, children)


class HealthCollector(Collector):
    def __init__(self, recorder: Recorder, store: Store, statuses: Callable[[], list[SourceStatus]]) -> None:
        self._recorder, self._store, self._statuses = recorder, store, statuses

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily(
            "hrrd_source_state", "1 for each source's present state.", labels=["source", "state"]
        )
        reasons = GaugeMetricFamily("hrrd_source_problem", "Why a source does not work.", labels=["source", "reason"])
        for status in self._statuses():
            for state in ("working", "absent", "failed"):
                states.add_metric([status.source, state], state == status.state)
            if status.state != "working":
                reasons.add_metric([status.source, status.reason], 1)
        yield from (states, reasons)
        recorder, store = self._recorder, self._store
        yield GaugeMetricFamily("hrrd_captured_processes", "Processes being captured.", len(recorder.processes))
        for name, text, value in (
            ("samples", "Samples taken.", recorder.tally.samples),
            ("lost_samples", "Records that the kernel dropped because a ring was full.", recorder.tally.lost),
            ("skipped_threads", "Threads that were counted but could not be sampled.", recorder.skipped_threads),
            ("archive_written_bytes", "Bytes written to the archive.", store.bytes_written),
            ("archive_dropped_samples", "Samples dropped because the disk was full or slow.", store.dropped_samples),
            ("archive_failures", "Captures whose archive was refused or stopped.", store.failures),
        ):
            yield CounterMetricFamily(f"hrrd_{name}", text, value)
