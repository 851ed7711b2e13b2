"""Threads that wait: how quickly and how surely hrrd tells where, beside py-spy."""

import contextlib
import os
import signal
import time

from benchmarks.python import loading
from hrrd.capture.host_checks import find_py_spy
from tests.stacks.hanging import HANG, hang_is_told, start_hanging
from tests.support import dump, report


@contextlib.contextmanager
def hanging(bench, count):
    launcher, ranks = start_hanging(bench.spawn, HANG, count, bench.torch)
    yield launcher.pid, ranks
    for pid, _ in ranks:
        os.kill(pid, signal.SIGKILL)
    launcher.wait()


def live_dump(bench):
    """of torchrun with 8 ranks that hang, in seconds of wall time"""
    with hanging(bench, 8) as (pid, _):
        for _ in bench.rounds:
            bench.note("hrrd dump -p", bench.hrrd("dump", "-p", pid)[1])
            for flags in (["--nonblocking"], ["--native"]):
                bench.note(f"py-spy dump {flags[0]}", bench.run(find_py_spy(), "dump", *flags, "-s", "-p", pid)[1])


def hangs(bench):
    """a daemon alone, on two ranks that hang; one run for each round"""
    told = {"3 s into the hang": 0, "after SIGKILL": 0}
    for _ in bench.rounds:
        daemon = bench.serve("--cmdline", HANG.name)
        with hanging(bench, 2) as (_, ranks):
            time.sleep(3)
            told["3 s into the hang"] += hang_is_told(dump(daemon.out), ranks)
        daemon.stop()
        told["after SIGKILL"] += hang_is_told(dump(daemon.out), ranks)
    for when, count in told.items():
        bench.note(f"runs with both lines and starts, {when}", count)


def loader_waits(bench):
    """the main thread of a job with two DataLoader workers, under the daemon for 20 s"""
    for batch_size in (64, 16):
        for _ in bench.rounds:
            with loading(bench, batch_size) as pid:
                daemon = bench.serve("--pid", pid, "--off-cpu")
                time.sleep(20)
                daemon.stop()
            [process] = report(daemon.out, "--pid", pid, "--tid", pid)["processes"]
            slept = {row["name"]: row["total_slept_ns"] for row in process["off_cpu"]["functions"]}
            bench.note(
                f"batches of {batch_size}: % of its sleep under train",
                100 * slept["train"] / process["off_cpu"]["slept_ns"],
            )


ALL = (live_dump, hangs, loader_waits)
