"""`hrrd record` beside `perf record` and py-spy. Each attaches to a workload that waits for it."""

import re
import subprocess
from collections import Counter

from hrrd.capture.host_checks import find_py_spy
from tests.running import overflows
from tests.support import HRRD, report

GROUP = "{task-clock,page-faults,context-switches}:S"


def hrrd(hz, *flags):
    return [*HRRD, "record", "-o", "{out}", "-p", "{pid}", "-F", hz, *flags]


def perf(hz, *flags, events="task-clock"):
    return ["perf", "record", "-N", "-o", "{out}", "-p", "{pid}", "-e", events, "-F", hz, *flags]


def captured(bench):
    return report(bench.folder / "out")["processes"][0]


def perf_samples(bench):
    statistics = subprocess.check_output(["perf", "report", "--stats", "-i", bench.folder / "out"], text=True)
    return int(re.search(r"SAMPLE events: +(\d+)", statistics)[1])


def peers(bench):
    """the whole cost of a short recording at 99 Hz, start-up included"""
    tools = {
        "hrrd, full": hrrd(99),
        "perf, dwarf": perf(99, "--call-graph", "dwarf,32768"),
        "hrrd, fp": hrrd(99, "--stacks", "fp"),
        "perf, fp": perf(99, "-g"),
    }
    python = {
        "hrrd --no-python": hrrd(99, "--no-python"),
        "py-spy": [find_py_spy(), "record", "--nonblocking", "-r", 99, "-f", "raw", "-o", "{out}", "-p", "{pid}"],
    }
    for _ in bench.rounds:
        for workload in ("threads", "torch"):
            bench.note(f"{workload}, alone: its CPU s", bench.profile(workload, None)[1])
            for name, tool in (tools | (python if workload == "torch" else {})).items():
                tool_s, worked_s = bench.profile(workload, tool)
                bench.note(f"{workload}, {name}: its CPU s", worked_s)
                bench.note(f"{workload}, {name}: the tool's CPU s", tool_s)


def one_more_sample(bench):
    """the difference in CPU time between two rates, over the difference in samples"""
    cases = (
        ("threads", "--stacks=fp", 499, 9999),
        ("torch", "--stacks=full", 199, 999),
        ("torch", "--no-python", 199, 999),
    )
    for _ in bench.rounds:
        for workload, flag, *rates in cases:
            runs = []
            for hz in rates:
                runs.append((bench.profile(workload, hrrd(hz, flag), 2)[0], captured(bench)))
            (low_s, low), (high_s, high) = runs
            bench.note(f"{workload}, {flag}: us", 1e6 * (high_s - low_s) / (high["samples"] - low["samples"]))
            in_rings = sum(gap["lost"] for gap in overflows(high))
            for where, lost in (("in full rings", in_rings), ("by the kernel itself", high["lost"] - in_rings)):
                bench.note(f"{workload}, {flag}: % lost {where} at {rates[1]} Hz", 100 * lost / high["samples"])


def whole_stacks(bench):
    """record and report 10,000 full stacks of the PyTorch loop"""
    hz = round(10_000 / bench.profile("torch", None, 2)[1])
    for _ in bench.rounds:
        ours_s = bench.profile("torch", hrrd(hz), 2)[0] + bench.hrrd("report", "out")[0].cpu_s
        process = captured(bench)
        ends = process["stack_ends"]
        bench.note("hrrd: samples", process["samples"])
        bench.note(
            "hrrd: % that reach the outermost frame", 100 * (ends["complete"] + ends["guessed"]) / process["samples"]
        )
        theirs_s = bench.profile("torch", perf(hz, "--call-graph", "dwarf,32768"), 2)[0]
        theirs_s += bench.run("perf", "report", "--no-inline", "--stdio", "-i", "out")[0].cpu_s
        for name, value in (("hrrd: CPU s", ours_s), ("perf: CPU s", theirs_s), ("hrrd / perf", ours_s / theirs_s)):
            bench.note(name, value)


def same_functions(bench):
    """hrrd and perf on one and the same run"""
    for workload in ("xz", "torch"):
        theirs = " ".join(map(str, perf(491, "--call-graph", "dwarf"))).replace("{out}", "{out}.perf")
        bench.profile(workload, ["sh", "-c", f'{theirs} & "$@"; wait', "sh", *hrrd(499)], 2)
        process = captured(bench)
        command = [
            "perf",
            "report",
            "--no-inline",
            "--no-children",
            "-g",
            "none",
            "--sort",
            "dso,sym",
            "-i",
            "out.perf",
        ]
        listing = subprocess.run(command, capture_output=True, text=True, cwd=bench.folder).stdout
        rows = re.findall(r"^ +([0-9.]+)% +(\S+) +\[.\] (.*?) *$", listing, re.MULTILINE)
        by_module, by_name = Counter(), Counter()
        for share, module, name in rows:
            by_module[module] += float(share)
            by_name[name] += float(share)
        for key, shares in (("module", by_module), ("name", by_name)):
            ours = Counter()
            for function in process["functions"]:
                ours[function[key]] += 100 * function["self_samples"] / process["samples"]
            if hottest := [name for name, _ in shares.most_common() if name in ours][:5]:
                difference = max(abs(shares[name] - ours[name]) for name in hottest)
                bench.note(
                    f"{workload}, the {len(hottest)} hottest by {key}: largest difference, in points", difference
                )


def bytes_on_disk(bench):
    """three counters and a frame-pointer stack in each sample, at 5 kHz"""
    for _ in bench.rounds:
        bench.profile("threads", hrrd(5000, "--stacks", "fp"))
        size = sum(path.stat().st_size for path in bench.folder.glob("out/**/*") if path.is_file())
        bench.note("hrrd: bytes a sample", size / captured(bench)["samples"])
        bench.profile("threads", perf(5000, "-g", "-z", events=GROUP))
        bench.note("perf -z: bytes a sample", (bench.folder / "out").stat().st_size / perf_samples(bench))


def a_million_samples(bench):
    """the report on them, with frame pointers"""
    size = 1e6 / 20_000 / bench.profile("threads", hrrd(20_000, "--stacks", "fp"))[1]
    tools = {
        "hrrd": (hrrd(20_000, "--stacks", "fp"), [*HRRD, "report", "out"], lambda: captured(bench)["samples"]),
        "perf": (perf(20_000, "-g"), ["perf", "report", "--stdio", "-i", "out"], lambda: perf_samples(bench)),
    }
    for name, (recorder, reporter, count) in tools.items():
        bench.profile("threads", recorder, size)
        bench.note(f"{name}: millions of samples", count() / 1e6)
        for _ in bench.rounds:
            cost, _ = bench.run(*reporter)
            bench.note(f"{name}: CPU s", cost.cpu_s)
            bench.note(f"{name}: MB", cost.peak_mb)


def watching(bench):
    """100,000 writes in a tight loop, on two threads"""
    for _ in bench.rounds:
        tool_s, worked_s = bench.profile("writes", [*HRRD, "watch", "--at", "watched", "-o", "{out}", "-p", "{pid}"])
        bench.note("the program's us for a write", worked_s * 10)
        bench.note("hrrd's CPU s", tool_s)
        bench.note("lost", captured(bench)["lost"])


ALL = (peers, one_more_sample, whole_stacks, same_functions, bytes_on_disk, a_million_samples, watching)
