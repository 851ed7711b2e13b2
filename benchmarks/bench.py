"""Starts workloads and tools, and measures them."""

import contextlib
import functools
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from hrrd.host.procfs import process_cpu_ns
from tests import programs
from tests.running import Daemon
from tests.support import HRRD, wait_for

HERE = Path(__file__).parent
# A small process of its own, since a child's peak memory starts at that of its parent.
TIMER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
started = time.monotonic()
_, status, used = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(status, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6, time.monotonic() - started)
"""


class Cost(NamedTuple):
    """Of a process and all that it waited for. `peak_mb` is the largest one's."""

    cpu_s: float
    peak_mb: float


def finish(process):
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def family(pid):
    return [pid, *map(int, subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split())]


def cpu_s(pid):
    """With its children, living and dead."""
    reaped = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    return sum(process_cpu_ns(one) or 0 for one in family(pid)) / 1e9 + sum(map(int, reaped)) / 100


def resident_mb(pid):
    statuses = (Path(f"/proc/{one}/status").read_text() for one in family(pid))
    return sum(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) for status in statuses) * 1024 / 1e6


class Bench(contextlib.ExitStack):
    """`note` gathers a figure's values, and the end prints the median, the least and the most of each."""

    def __init__(self, folder, args):
        super().__init__()
        self.folder, self.rounds, self.torch = folder, range(args.rounds), args.torch
        self._figures = defaultdict(list)
        self.callback(self._print)

    def note(self, name, value):
        self._figures[name].append(value)

    def _print(self):
        for name, values in self._figures.items():
            spread = f"  ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else ""
            print(f"  {name:<72} {statistics.median(values):>9.4g}{spread}", flush=True)

    def spawn(self, *command, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True, "bufsize": 1, **options}
        process = subprocess.Popen(list(map(str, command)), cwd=self.folder, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    @functools.cached_property
    def program(self):
        return programs.build(self.folder, name="load", source=HERE / "load.c")

    @functools.cached_property
    def _text(self):
        (self.folder / "text").write_bytes(subprocess.check_output(["seq", "1000000"]))
        return self.folder / "text"

    def start(self, name, size=1.0):
        """A workload that is ready, and does about `4 * size` seconds of fixed work once it is sent a line."""
        if name == "torch":
            command = [self.torch, HERE / "train.py", size]
        elif name == "xz":
            command = ["sh", "-c", f"echo ready; read _; exec xz -T1 -c {self._text} > /dev/null"]
        else:
            command = [self.program, name, size]
        process = self.spawn(*command, stdout=subprocess.PIPE)
        assert process.stdout.readline() == "ready\n", f"{name} did not start; PyTorch needs --torch"
        return process

    def profile(self, workload, tool, size=1.0):
        """The CPU time that a tool's command used, and the workload under it. `{pid}` and `{out}` are filled in."""
        out, target = self.folder / "out", self.start(workload, size)
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
        if tool:
            words = [str(word).replace("{pid}", str(target.pid)).replace("{out}", str(out)) for word in tool]
            profiler = self.spawn(*words, stderr=subprocess.DEVNULL)
            wait_for(lambda: out.exists() or "py-spy" in words[0], "the tool to start")
            time.sleep(0.6)  # none of them says when it has attached
        before_s = process_cpu_ns(target.pid) / 1e9
        target.stdin.write("\n")
        worked_s = finish(target).cpu_s - before_s
        return (finish(profiler).cpu_s if tool else 0), worked_s

    def run(self, *command):
        """A command's cost, and its wall time."""
        timer = self.spawn(sys.executable, "-IS", "-c", TIMER, *command, stdout=subprocess.PIPE)
        status, used_s, peak_mb, wall_s = map(float, timer.communicate()[0].split())
        assert status == 0, command
        return Cost(used_s, peak_mb), wall_s

    def hrrd(self, *arguments):
        return self.run(*HRRD, *arguments)

    def hrrd_with_children(self, *arguments):
        """Its output, its wall time, and the most that it and its children held together, shared pages once."""
        started, peak_mb = time.monotonic(), 0
        with tempfile.TemporaryFile() as output:
            process = self.spawn(*HRRD, *arguments, stdout=output)
            while process.poll() is None:
                with contextlib.suppress(OSError, TypeError):  # a child has ended
                    sums = (Path(f"/proc/{one}/smaps_rollup").read_text() for one in family(process.pid))
                    peak_mb = max(peak_mb, sum(int(re.search(r"Pss:\s+(\d+)", one)[1]) for one in sums) * 1024 / 1e6)
                time.sleep(0.5)
            assert process.returncode == 0, arguments
            output.seek(0)
            return output.read(), time.monotonic() - started, peak_mb

    def serve(self, *arguments, **options):
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        return Daemon(self.spawn, self.folder, *arguments, **options)
