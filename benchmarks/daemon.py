"""`hrrd serve` in its steady state. Here sleeping is the measurement."""

import signal
import subprocess
import time

from benchmarks.bench import cpu_s, family, resident_mb
from tests import programs
from tests.running import ask
from tests.support import wait_for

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


def slowdown(bench):
    """the share of a busy thread's time that goes to interrupts, with the daemon paused and not"""
    target = bench.start("gaps")
    daemon = bench.serve("--pid", target.pid)
    target.stdin.write("\n")

    def interrupted(number, answer):
        daemon.signal(number, answer)
        before = list(map(int, ask(target).split()))
        time.sleep(3)
        after = list(map(int, ask(target).split()))
        return 100 * (after[0] - before[0]) / (after[1] - before[1])

    for _ in range(3 * len(bench.rounds)):
        paused = interrupted(signal.SIGUSR1, "Paused")
        bench.note("points more while capturing", interrupted(signal.SIGUSR2, "Resumed") - paused)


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
    """processes that each wake twice a second, and one process with many threads"""
    workload = programs.build(bench.folder, name=f"w{bench.folder.name[-8:]}")
    for kind, count in (("processes", 20), ("processes", 100), ("processes", 200), ("threads", 200), ("threads", 2000)):
        commands = [("forever", 500_000)] * count if kind == "processes" else [("crowd", count)]
        targets = [bench.spawn(workload, *command) for command in commands]
        daemon = bench.serve("--comm", workload.name)
        wait_for(lambda d=daemon, t=targets: d.value("hrrd_captured_processes") == len(t), "the captures")
        time.sleep(50 if kind == "processes" else WARM_UP_S)  # one that seldom runs takes that long to be sampled
        bench.note(f"{count} {kind}: % of one CPU", 100 * steady(daemon))
        bench.note(f"{count} {kind}: resident MB", resident_mb(daemon.process.pid))
        for _ in range(5 * len(bench.rounds)):
            started_s = time.monotonic()
            daemon.get()
            bench.note(f"{count} {kind}: a scrape's ms", 1e3 * (time.monotonic() - started_s))
        daemon.stop()
        for target in targets:
            target.kill()
            target.wait()


def pytorch(bench):
    """the training loop, after a minute"""
    target = bench.start("torch", 1000)
    daemon = bench.serve("--pid", target.pid)
    target.stdin.write("\n")
    time.sleep(60)
    for _ in bench.rounds:
        before_s = cpu_s(target.pid)
        bench.note("% of the captured CPU time", 100 * steady(daemon) * SCRAPE_S / (cpu_s(target.pid) - before_s))
        bench.note("resident MB", resident_mb(daemon.process.pid))


ALL = (two_busy_cpus, slowdown, waiting, idle, many, pytorch)
