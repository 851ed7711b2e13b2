"""Runs a real GpuMonitor step by step on a fake clock, and writes what it read into archives beside made-up stacks."""

import json
import sys
import time
from collections import defaultdict

from hrrd.gpu import GpuMonitor
from hrrd.gpu.devices import find_devices
from hrrd.gpu.processes import scanner
from hrrd.gpu.threads import PeriodicThread
from hrrd.records import Batch, StackSample, Thread
from tests.archive import synthetic
from tests.archive.helpers import command
from tests.archive.synthetic import SECOND, START_NS, Stacks

MS = SECOND // 1000
WALL_OFFSET_NS = 1_772_334_720 * SECOND
_SAMPLE_NS = SECOND // 99


class FakeTime:
    """Stands in for the module `time`."""

    def __init__(self):
        self.now_ns, self.wall_offset_ns = START_NS, WALL_OFFSET_NS

    def monotonic_ns(self):
        return self.now_ns

    def clock_gettime_ns(self, clock):
        return self.now_ns

    def time_ns(self):
        return self.now_ns + self.wall_offset_ns

    def __getattr__(self, name):
        return getattr(time, name)


class Simulation:
    """`hardware` is called before each step with the time since the start, to bring the host's files up to date."""

    def __init__(self, host, monkeypatch, nvidia, pids, hardware=lambda elapsed_ns: None, interval_s=0.1):
        self.clock, self.readings = FakeTime(), defaultdict(list)
        self._host, self._nvidia, self._hardware, self._step_ns = host, nvidia, hardware, int(interval_s * SECOND)
        for name, module in list(sys.modules.items()):
            if name.startswith("hrrd.gpu.") and hasattr(module, "time"):
                monkeypatch.setattr(module, "time", self.clock)
        monkeypatch.setattr(PeriodicThread, "start", lambda thread: None)
        monkeypatch.setattr(scanner, "_PATIENCE_S", 60)
        if nvidia:
            nvidia.set(wall_offset_ns=WALL_OFFSET_NS)
        hardware(0)
        self.monitor = GpuMonitor(**host.roots, interval_s=interval_s)
        self.monitor._adopt(find_devices(host.sys))
        self._samplers, self._due_ns = list(self.monitor._samplers), {}
        for pid in pids:
            self.monitor.watch(pid)

    def run(self, seconds):
        for _ in range(round(seconds * SECOND / self._step_ns)):
            self.clock.now_ns += self._step_ns
            self._hardware(self.clock.now_ns - START_NS)
            if self._nvidia:
                self._nvidia.set(now_ns=self.clock.now_ns)
            if self.monitor._scanner:
                self.monitor._scanner.step(False)
            for sampler in list(self._samplers):
                if self.clock.now_ns >= self._due_ns.get(sampler, 0):
                    sampler.step(False)
                    self._due_ns[sampler] = self.clock.now_ns + int(sampler.next_interval_s() * SECOND)
                if sampler.has_stopped:
                    self._samplers.remove(sampler)
                    sampler.finish()
            for pid, readings in self.monitor.take().by_pid.items():
                self.readings[pid] += readings
        return self

    def close(self):
        while self._samplers:
            self._samplers.pop().finish()

    @property
    def gpu(self):
        return self.monitor.snapshot()[0]

    def problems(self):
        """By source, the state and reason of each that does not work."""
        return {source: rest for source, *rest in self.monitor.statuses() if rest[0] != "working"}

    def of(self, pid, name, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return [r for r in self.readings[pid] if r.series.name == name and wanted <= dict(r.series.labels).items()]

    def figures(self):
        """The first GPU's gauges, and its counters' rise in a second, by name and the values of their labels."""
        return {
            " ".join([series.name.removeprefix("gpu_"), *(value for _, value in series.labels[1:])]): (
                value if series.kind == "gauge" or not series.unit else value * SECOND / observed_ns
            )
            for series, (value, observed_ns) in self.gpu.totals.items()
        }

    def write_archive(self, function_at, ranks=False):
        """`function_at` gives what a pid ran at a time since the start. With `ranks`, pids in order are ranks."""
        base, stacks = self._host.sys.parent / f"archive-{time.monotonic_ns()}", Stacks()
        for rank, (pid, readings) in enumerate(sorted(self.readings.items())):
            thread, times = Thread(pid, "train"), range(START_NS + 1, self.clock.now_ns, _SAMPLE_NS)
            stack_at = {at: stacks(function_at(pid, at - START_NS), "main") for at in times}
            samples = [StackSample(at, thread, stack, _SAMPLE_NS, (_SAMPLE_NS, 0, 0)) for at, stack in stack_at.items()]
            labels = {"slurm_job": "7", "rank": str(rank), "local_rank": str(rank)} if ranks else {}
            synthetic.write(base, [Batch(samples, readings=readings)], synthetic.process(pid, "train", labels=labels))
        return base


def share(readings):
    return sum(reading.value for reading in readings) / sum(reading.span_ns for reading in readings)


def gpu_idle(archive, *options):
    """The only job of `report --gpu-idle --json`."""
    done = command("report", archive, "--gpu-idle", "--json", *options)
    assert done.code == 0, done.err
    [job] = json.loads(done.out)["jobs"]
    return job


class Training:
    """Steps of `load_batch`, for which the GPU is idle, then `forward_pass` and `backward_pass`."""

    def __init__(self, step_ms, stall_ms):
        self.step_ns, self.stall_ns = step_ms * MS, stall_ms * MS

    def function_at(self, pid, elapsed_ns):
        working_ns = elapsed_ns % self.step_ns - self.stall_ns
        if working_ns < 0:
            return "load_batch"
        return "forward_pass" if working_ns < (self.step_ns - self.stall_ns) / 3 else "backward_pass"

    def busy_ns(self, elapsed_ns):
        steps, within_ns = divmod(elapsed_ns, self.step_ns)
        return steps * (self.step_ns - self.stall_ns) + max(within_ns - self.stall_ns, 0)

    def run_on(self, nvidia, pid, seconds, **where):
        for start_ns in range(START_NS, START_NS + seconds * SECOND, self.step_ns):
            nvidia.run_kernel(pid, start_ns + self.stall_ns, start_ns + self.step_ns, **where)
