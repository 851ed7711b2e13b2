"""Running hrrd beside a workload."""

import os
import re
import signal
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from hrrd.archive import open_archive
from tests.support import HRRD, descriptors, hrrd, report, wait_for


def record(folder, *args, **options):
    """The processes that `hrrd record ARGS` captured, and what the command printed."""
    folder.mkdir(exist_ok=True)
    done = hrrd("record", "-o", folder / "out", *args, **options)
    return report(folder / "out")["processes"], done.stdout


def attach(spawn, out, pid, *args, prefix=(), **options):
    recorder = spawn(*prefix, *HRRD, "record", "-q", "-o", out, "-p", pid, *args, **options)
    wait_for(lambda: (out / f"pid-{pid}/active").exists() or recorder.poll() is not None, "the attach")
    assert recorder.poll() is None
    return recorder


def ask(process, line=""):
    process.stdin.write(f"{line}\n")
    return process.stdout.readline()


def function(process, name):
    return next((f for f in process["functions"] if f["name"] == name), {"self_samples": 0, "total_samples": 0})


def overflows(process):
    """Not the samples that some kernels drop by themselves on a busy host."""
    return [gap for gap in process["gaps"] if gap["lost"] and "had room" not in gap["reason"]]


def archived_samples(out, pid):
    if not Path(out).exists():
        return 0
    with open_archive(out) as archive:
        return sum(len(process.samples().time_ns) for process in archive.processes(pid=pid))


def unique_name():
    """A process name that nothing else on the host has."""
    return f"t-{os.urandom(5).hex()}"


class Daemon:
    def __init__(self, spawn, folder, *args, prefix=(), **options):
        self.out = folder / "out"
        self._log = folder / f"log-{os.urandom(3).hex()}"
        with self._log.open("w") as log:
            command = [*prefix, *HRRD, "serve", "-o", self.out, "--listen", "127.0.0.1:0", *args]
            self.process = spawn(*command, stderr=log, **options)
        wait_for(lambda: "Serving" in self.log or self.process.poll() is not None, "the daemon to start")
        assert self.process.poll() is None, self.log
        self.url = re.search(r"Serving (\S+)/metrics", self.log)[1]

    @property
    def log(self):
        return self._log.read_text()

    def get(self, path="/metrics", *handlers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), *handlers)
        with opener.open(self.url + path, timeout=30) as response:
            return response.read().decode()

    def series(self, name, **labels):
        samples = [sample for family in text_string_to_metric_families(self.get()) for sample in family.samples]
        return [s for s in samples if s.name == name and all(s.labels.get(k) == str(v) for k, v in labels.items())]

    def value(self, name, **labels):
        found = self.series(name, **labels)
        return sum(sample.value for sample in found) if found else None

    def wait_for_capture(self, pid):
        wait_for(lambda: self.series("hrrd_process_cpu_seconds_total", pid=pid), f"the capture of {pid}")

    def is_capturing(self, pid):
        return bool(self.series("hrrd_process_info", pid=pid))

    def wait_for_cpu(self, pid, more_s=0.2):
        """Until so much more of a process's time has been counted."""
        self.wait_for_capture(pid)
        enough = self.value("hrrd_process_cpu_seconds_total", pid=pid) + more_s
        wait_for(lambda: self.value("hrrd_process_cpu_seconds_total", pid=pid) >= enough, "CPU time")

    def wait_for_samples(self, pid, more=10):
        self.wait_for_capture(pid)
        enough = (self.value("hrrd_process_samples_total", pid=pid) or 0) + more
        wait_for(lambda: (self.value("hrrd_process_samples_total", pid=pid) or 0) >= enough, "samples")

    def wait_for_strategy(self, strategy):
        wait_for(lambda: self.value("hrrd_strategy_processes", strategy=strategy), f"the strategy {strategy}")

    def signal(self, number, answer):
        """Send a signal, and wait for its answer in the log."""
        before = self.log.count(answer)
        self.process.send_signal(number)
        wait_for(lambda: self.log.count(answer) > before, answer)

    def descriptors(self):
        return descriptors(self.process.pid)

    def finish(self):
        """Stop, and give the report's processes."""
        self.stop()
        return report(self.out)["processes"]

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(120) == 0, self.log
        assert "Traceback" not in self.log and "internal error" not in self.log, self.log
