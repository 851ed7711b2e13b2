"""Python frames: how often they are right, and what they cost, beside py-spy."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections import Counter

from benchmarks.bench import cpu_s, family, finish, resident_mb
from benchmarks.daemon import SCRAPE_S, WARM_UP_S, steady
from hrrd.capture.host_checks import find_py_spy
from tests.programs import SOURCE
from tests.stacks.python import interpreters, oracle
from tests.support import HRRD, report

SAMPLES, DAEMON_HZ = 3000, 19


def start(bench, interpreter, program, *arguments):
    target = bench.spawn(interpreter, SOURCE.with_name(program), *arguments, stdout=subprocess.PIPE)
    assert target.stdout.readline() == "ready\n", f"{program} did not start; PyTorch needs --torch"
    return target


def py_spy(pid, hz, seconds, output):
    flags = ["--nonblocking", "--subprocesses", "--function", "--format", "raw"]
    return [find_py_spy(), "record", *flags, "-r", hz, "-d", seconds, "-o", output, "-p", pid]


def python_accuracy(bench):
    """against the frames of a process that is stopped for each sample"""
    runs = [("PyTorch", bench.torch, "transformer.py")]
    runs += [(version, interpreters.python(version), "mixed.py") for version in interpreters.VERSIONS]
    for _ in bench.rounds:
        for name, interpreter, program in runs:
            target = start(bench, interpreter, program)
            for verdict, share in oracle.judge(target.pid, SAMPLES).items():
                bench.note(f"{name}: % {verdict}", 100 * share)
            target.kill()


@contextlib.contextmanager
def loading(bench, batch_size):
    """A job with two DataLoader workers, which is at work."""
    target = start(bench, bench.torch, "loader.py", 10**6, batch_size)
    target.stdin.write("\n")
    time.sleep(2)
    yield target.pid
    for pid in reversed(family(target.pid)):
        os.kill(pid, signal.SIGKILL)


def python_cost(bench):
    """the daemon with its defaults, and py-spy at its rate, on a PyTorch job with two DataLoader workers"""
    for batch_size in (64, 16):
        with loading(bench, batch_size) as pid:
            daemon_cost(bench, pid, f"batches of {batch_size}, hrrd")
            for _ in bench.rounds:
                before_s, name = cpu_s(pid), f"batches of {batch_size}, py-spy"
                cost, _ = bench.run(*py_spy(pid, DAEMON_HZ, SCRAPE_S, "spied"))
                bench.note(f"{name}: % of the job's CPU time", 100 * cost.cpu_s / (cpu_s(pid) - before_s))
                bench.note(f"{name}: resident MB", cost.peak_mb)


def daemon_cost(bench, pid, name):
    daemon = bench.serve("--pid", pid)
    time.sleep(3 * WARM_UP_S)
    for _ in bench.rounds:
        before_s = cpu_s(pid)
        bench.note(f"{name}: % of the job's CPU time", 100 * steady(daemon) * SCRAPE_S / (cpu_s(pid) - before_s))
        bench.note(f"{name}: resident MB", resident_mb(daemon.process.pid))
    bench.note(f"{name}: estimated slowdown, %", 100 * daemon.value("hrrd_family_slowdown_ratio"))
    stacks = Counter()
    for process in daemon.finish():
        assert "off_cpu" in process
        stacks.update(process.get("python_stacks", {}))
    if stacks:
        bench.note(f"{name}: % of Python stacks that are whole", 100 * stacks["whole"] / stacks.total())


def python_shares(bench):
    """hrrd and py-spy on one and the same DataLoader worker, for 30 s"""
    with loading(bench, 64) as pid:
        worker = family(pid)[1]
        for out in map("out{}".format, bench.rounds):
            spy = bench.spawn(*py_spy(worker, 199, 30, "spied"), stderr=subprocess.DEVNULL)
            bench.run(*HRRD, "record", "-o", out, "-p", worker, "-F", 197, "-d", 30)
            finish(spy)
            ours, theirs = our_shares(bench.folder / out), py_spy_shares(bench.folder / "spied")
            difference = max(abs(ours.get(function, 0) - share) for function, share in theirs.items())
            bench.note("largest difference in a function's share, in points", 100 * difference)


def our_shares(archive):
    [process] = report(archive)["processes"]
    total = sum(process["python_stacks"].values())
    return {(row["name"], row["module"]): row["total_samples"] / total for row in process["python_functions"]}


def py_spy_shares(path):
    counts, total = Counter(), 0
    for line in path.read_text().splitlines():
        stack, _, samples = line.rpartition(" ")
        counts.update(dict.fromkeys(re.findall(r";([^; ]+) \((?:[^;]*/)?([^;/:)]+)", stack), int(samples)))
        total += int(samples)
    return {function: count / total for function, count in counts.items()}


ALL = (python_accuracy, python_cost, python_shares)
