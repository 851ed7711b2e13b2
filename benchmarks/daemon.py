"""`hrrd serve` in its steady state. Here sleeping is the measurement."""

import statistics
import subprocess
import time

from benchmarks.bench import cpu_s, family, resident_mb
from tests import programs
from tests.support import report, wait_for

WARM_UP_S, SCRAPE_S = 15, 15


def steady(daemon, pid=None):
    """The share of one CPU that the daemon uses from one scrape to the next."""
    pid = pid or daemon.process.pid
    before_s = cpu_s(pid)
    daemon.get()
    time.sleep(SCRAPE_S)
    return (cpu_s(pid) - before_s) / SCRAPE_S


def two_busy_cpus(bench):
    """defaults, with a scrape every 15 s"""
    for stacks in ("full", "fp"):
        target = bench.start("threads", 1000)
        daemon = bench.serve("--pid", target.pid, "--stacks", stacks)
        target.stdin.write("\n")
        time.sleep(WARM_UP_S)
        for _ in bench.rounds:
            before_s = cpu_s(target.pid)
            share = steady(daemon)
            bench.note(f"{stacks}: % of the captured CPU time", 100 * share * SCRAPE_S / (cpu_s(target.pid) - before_s))
        daemon.stop()
        target.kill()


def waiting(bench):
    """a program that sleeps 1,800 times a second"""
    for flag in ("--no-off-cpu", "--off-cpu"):
        target = bench.start("naps", 1000)
        daemon = bench.serve("--pid", target.pid, flag)
        target.stdin.write("\n")
        time.sleep(5)
        for _ in bench.rounds:
            bench.note(f"{flag}: % of one CPU", 100 * steady(daemon))
        daemon.stop()
        target.kill()


def idle(bench):
    """no rules and nothing to capture, in a pid namespace with 1,000 other processes and two new ones a second"""
    crowd = 'for i in $(seq 1000); do sleep 1000 & done; while sleep 0.5; do :; done & "$@"; exit'
    daemon = bench.serve(prefix=["unshare", "-pf", "--kill-child", "--mount-proc", "sh", "-c", crowd, "sh"])
    pid = int(subprocess.check_output(["pgrep", "-nP", str(family(daemon.process.pid)[1]), "-f", "hrrd serve"]))
    time.sleep(WARM_UP_S)
    for _ in bench.rounds:
        bench.note("% of one CPU", 100 * steady(daemon, pid))
    bench.note("resident MB", resident_mb(pid))


def many(bench):
    """200 processes that each wake twice a second or only sleep, and one process with 2,000 threads"""
    workload = programs.build(bench.folder, name=f"w{bench.folder.name[-8:]}")
    # The times are whole cycles of the rounds that idle processes get.
    cases = {
        "waking": ([("forever", 500_000)] * 200, 60, 60),
        "sleeping": ([("obey",)] * 200, 45, 120),
        "threads": ([("crowd", 2000)], 120, 30),
    }
    for name, (commands, warm_up_s, seconds) in cases.items():
        targets = [bench.spawn(workload, *command) for command in commands]
        daemon = bench.serve("--comm", workload.name)
        wait_for(lambda d=daemon, t=targets: d.value("hrrd_captured_processes") == len(t), "the captures")
        time.sleep(warm_up_s)
        bench.note(f"{name}: % of one CPU", 100 * statistics.mean(steady(daemon) for _ in range(seconds // SCRAPE_S)))
        bench.note(f"{name}: resident MB", resident_mb(daemon.process.pid))
        for _ in range(5 * len(bench.rounds)):
            started_s = time.monotonic()
            daemon.get()
            bench.note(f"{name}: a scrape's ms", 1e3 * (time.monotonic() - started_s))
        daemon.stop()
        for target in targets:
            target.kill()
            target.wait()


def burst(bench):
    """500 processes start at once beside a job, and each then wakes twice a second"""
    workload = programs.build(bench.folder, name=f"w{bench.folder.name[-8:]}")
    job, daemon = bench.spawn(workload, "forever", 2000), bench.serve("--comm", workload.name)
    time.sleep(WARM_UP_S)
    for _ in range(500):
        bench.spawn(workload, "forever", 500_000)
    for quarter in range(4):
        bench.note(f"from {quarter * SCRAPE_S} s on: % of one CPU", 100 * steady(daemon))
    bench.note("processes captured", daemon.value("hrrd_captured_processes"))
    bench.note("processes cut", daemon.value("hrrd_throttled_processes"))
    daemon.stop()
    [process] = report(daemon.out, "--pid", job.pid)["processes"]
    bench.note("changes of the job's rate or strategy", len(process["earlier_captures"]))
    bench.note("% of the job's samples kept", 100 * process["samples"] / (19 * process["counters"]["task-clock"] / 1e9))


def wide_host(bench):
    """the samples of 72 and of 224 busy CPUs, made by sampling the training loop's two threads so much more often"""
    target = bench.start("torch", 1000)
    target.stdin.write("\n")
    for cpus in (72, 224):
        daemon = bench.serve("--pid", target.pid, "-F", 19 * cpus // 2, "--max-slowdown", "none", "--no-off-cpu")
        time.sleep(3 * WARM_UP_S)
        before = daemon.value("hrrd_samples_total")
        bench.note(f"{cpus} CPUs: % of one CPU", 100 * steady(daemon))
        bench.note(f"{cpus} CPUs: Hz for each", (daemon.value("hrrd_samples_total") - before) / SCRAPE_S / cpus)
        bench.note(f"{cpus} CPUs: halvings", daemon.value("hrrd_throttle_level"))
        daemon.stop()


ALL = (two_busy_cpus, waiting, idle, many, burst, wide_host)
