"""Checks that the daemon, with CAP_PERFMON alone, comes back to its baseline after churn. Run it as root.

python -m benchmarks.soak --processes 20000     short ones, with the daemon stopped for 10 s in the middle
python -m benchmarks.soak --minutes 20          short and longer ones, threads and scrapes
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from benchmarks.bench import Bench, resident_mb
from tests import programs
from tests.support import NOBODY, as_user, hrrd, wait_for

MEMORY_SLACK_MB = 10


def state(daemon):
    wait_for(lambda: daemon.value("hrrd_captured_processes") == 1, "the captures to end", 120)
    time.sleep(70)  # for the series' grace, and for the worker to leave
    series = sum(line.startswith(("hrrd_process_", "hrrd_workload_cpu")) for line in daemon.get().splitlines())
    return {"MB": round(resident_mb(daemon.process.pid), 1), "descriptors": len(daemon.descriptors()), "series": series}


def churn(bench, shell, daemon, workload, processes):
    shell.stdin.write(f"seq {processes} | xargs -P2 -I. {workload} spin 20; echo\n")
    crowd = [bench.spawn(workload, "threads", 200), bench.spawn(workload, "spin", 2500)]
    daemon.get()
    return lambda: [shell.stdout.readline(), *(process.wait() for process in crowd)]


def soak(bench, args):
    workload = programs.build(bench.folder, name=f"w{os.urandom(4).hex()}")
    shell = bench.spawn("sh", stdout=subprocess.PIPE)
    selectors = ("--pid", shell.pid, "--comm", workload.name, "--series-grace", "5s")
    daemon = bench.serve(*selectors, prefix=as_user(NOBODY, "perfmon"))
    for _ in range(8):
        churn(bench, shell, daemon, workload, 200)()
    print("baseline:", before := state(daemon), flush=True)
    if args.processes:
        wait = churn(bench, shell, daemon, workload, args.processes)
        time.sleep(args.processes * 0.005)
        daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(10)
        daemon.process.send_signal(signal.SIGCONT)
        wait()
    until_s = time.monotonic() + 60 * args.minutes
    while time.monotonic() < until_s:
        churn(bench, shell, daemon, workload, 100)()
    print("after:   ", after := state(daemon), "lost:", daemon.value("hrrd_lost_samples_total"))
    daemon.wait_for_samples(bench.spawn(workload, "forever").pid)
    daemon.stop()
    print(hrrd("archive", "verify", daemon.out).stdout, end="")
    return all(after[key] <= before[key] + MEMORY_SLACK_MB * (key == "MB") for key in before)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--processes", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Bench(Path(folder), SimpleNamespace(rounds=1, torch=None)) as bench:
        os.chmod(folder, 0o777)
        sys.exit(0 if soak(bench, args) else "the daemon is not back at its baseline")


if __name__ == "__main__":
    main()
