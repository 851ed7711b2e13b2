"""What hrrd's events cost the programs that it captures."""

import json
import os
import signal
import subprocess
import time

from hrrd.capture.calibration import measure_unit_costs
from hrrd.capture.planner import make_plan
from hrrd.config.capture import CaptureOptions
from hrrd.host.threads import start_thread
from tests import programs
from tests.running import ask
from tests.support import HRRD, report

VOLLEYS, SETTLE_S, MEASURE_S = 10_000, 5, 6
EVENTS = "task-clock,page-faults,context-switches"


def ratio(players, seconds):
    """Of the second's CPU time to the first's. They take short turns on one CPU, so both meet the same machine."""
    used = [json.loads(ask(player, 0))["task-clock"] for player in players]
    before, until_s = used, time.monotonic() + seconds
    while time.monotonic() < until_s:
        used = [json.loads(ask(player, VOLLEYS))["task-clock"] for player in players]
    return (used[1] - before[1]) / (used[0] - before[0])


def ping_pong(bench):
    """the CPU time of two threads that only switch, from the fifth second on"""
    workload, one_cpu = programs.build(bench.folder), ["taskset", "-c", max(os.sched_getaffinity(0))]
    perf = ["perf", "record", "-q", "-N", "-o", "perf.data", "-F", 99, "--call-graph", "dwarf,32768", "-e", EVENTS]

    def start(*tool):
        player = bench.spawn(*tool, *one_cpu, workload, "volleys", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert player.stdout.readline() == "ready\n"
        return player

    def compare(name, *players):
        ratio(players, SETTLE_S)
        bench.note(name, ratio(players, MEASURE_S))

    for _ in bench.rounds:
        for flags in ([], ["--max-slowdown", "none"]):
            players = start(), start()
            daemon = bench.serve("--pid", players[1].pid, *flags)
            compare(" ".join(["serve", *flags, "/ alone"]), *players)
            bench.note(
                " ".join(["serve", *flags, ": its estimate, %"]), 100 * daemon.value("hrrd_family_slowdown_ratio")
            )
            daemon.stop()
            bench.note(" ".join(["serve", *flags, ": samples"]), report(daemon.out)["processes"][0]["samples"])
            players = start(*perf, "--"), start(*HRRD, "record", "-o", "recorded", *flags, "--")
            compare(" ".join(["record", *flags, "/ perf record"]), *players)
            for player in players:
                player.communicate()
        players = start(), start(*perf, "--")
        compare("perf record / alone", *players)
        players[1].communicate()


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


def unit_costs(bench):
    """what the calibration finds, in microseconds"""
    plan, found = make_plan(CaptureOptions(off_cpu=True)), []
    for _ in range(3 * len(bench.rounds)):
        start_thread("calibration", lambda: found.append(measure_unit_costs(plan))).join()
        for name, cost_ns in found[-1]._asdict().items():
            bench.note(name.removesuffix("_ns"), cost_ns / 1000)


ALL = (ping_pong, slowdown, unit_costs)
