"""Whole stacks of programs that were built without frame pointers."""

import collections
import os
import re
import shutil
import signal
import subprocess
import sys
from array import array
from pathlib import Path

import pytest
import zstandard

from hrrd.archive import open_archive
from hrrd.records import StackEnd
from hrrd.stacks.elf.debugfiles import open_elf
from hrrd.stacks.elf.file import PF_X
from hrrd.stacks.protocol import Region
from hrrd.stacks.unwind.code import Binary, Code
from hrrd.stacks.unwind.eh_frame import FrameTable
from hrrd.stacks.unwind.machines import ARM64
from hrrd.stacks.unwind.walk import unwind
from tests.running import ask, attach, function, record
from tests.support import NOBODY, OTHER_USER, as_user, hrrd, report, require, require_program, wait_for

ON_X86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the test program has x86-64 code")


def share(process, *ends):
    return sum(process["stack_ends"][end] for end in ends) / process["samples"]


def commonest_stack(folder, *, with_leaf=True):
    counts = collections.Counter()
    for line in hrrd("export", folder / "out", "--format", "folded").stdout.splitlines():
        stack, _, count = line.rpartition(" ")
        counts[stack if with_leaf else stack.rpartition(";")[0]] += int(count)
    return max(counts, key=counts.get)


@pytest.mark.parametrize(
    ("mode", "ending", "end"),
    [
        ("realigned", "realigned;leaf", "complete"),
        ("interrupted", "interrupted;.*raise.*;handler;leaf", "complete"),
        ("clocks", r"clocks;.*clock_gettime.*", "complete"),
        pytest.param("assembly", "assembly;bare", "guessed", marks=ON_X86),
        pytest.param("buffered", "buffered;roomy", "guessed", marks=ON_X86),
        pytest.param("generated", "generated;jitted loop", "guessed", marks=ON_X86),
    ],
)
def test_hard_frames(tmp_path, shapes, mode, ending, end):
    [process], _ = record(tmp_path, "-F", 499, "--", shapes, mode)
    Path(f"/tmp/perf-{process['pid']}.map").unlink(missing_ok=True)
    assert re.search(f";_start;.*;main;outer;{ending}$", commonest_stack(tmp_path))
    assert share(process, end) > 0.95


def test_frame_pointers_alone_give_stumps(tmp_path, shapes):
    [process], _ = record(tmp_path, "--stacks", "fp", "--", shapes, "leaf", 200)
    assert function(process, "outer")["total_samples"] == 0 and share(process, "not_unwound") == 1


@pytest.mark.parametrize(("size", "end"), [("32K", "cut_short"), ("64K", "complete")])
def test_a_stack_deeper_than_the_copy_says_so(tmp_path, shapes, size, end):
    [process], _ = record(tmp_path, "--stack-size", size, "--", shapes, "deep")
    assert share(process, end) > 0.9 and function(process, "deep")["total_samples"] > 0.9 * process["samples"]
    assert re.search(f"Stacks: .*% {end.replace('_', ' ')}", hrrd("report", tmp_path / "out", "--details").stdout)


def test_an_unreadable_binary_keeps_its_frame_pointers(shared_path, workload, spawn):
    (private := shared_path / "private").mkdir(0o700)
    program = shutil.copy(workload, private / "hidden")
    command = [*as_user(OTHER_USER), program, "shares", "600"]
    os.chown(private, OTHER_USER, OTHER_USER)
    script = f"read go; exec {' '.join(map(str, command))}"
    target = spawn("sh", "-c", script)
    recorder = attach(spawn, shared_path / "out", target.pid, prefix=as_user(NOBODY, "perfmon"))
    target.communicate("\n")
    assert recorder.wait() == 0
    [process] = report(shared_path / "out")["processes"]
    assert share(process, "unreadable") > 0.8 and "CAP_DAC_READ_SEARCH" in process["unnamed_modules"][str(program)]
    # Frames are named by address here, so one function's samples are spread over several leaves.
    assert commonest_stack(shared_path, with_leaf=False).count(";hidden+0x") >= 7


def test_no_stack_memory_reaches_the_archive(tmp_path, shapes):
    secret = "hunter2-" * 4
    record(tmp_path, "--", shapes, "leaf", 200, env={"TOKEN": secret})
    data = next(tmp_path.glob("out/pid-*/events.bin")).read_bytes()
    frames = [data[match.start() :] for match in re.finditer(re.escape(zstandard.FRAME_HEADER), data)]
    plain = b"".join(zstandard.ZstdDecompressor().decompressobj().decompress(frame) for frame in frames)
    assert b"outer" in plain and b"hunter2" not in plain + data


@pytest.mark.slow
def test_xz_is_complete_and_agrees_with_perf(tmp_path, may_count_kernel):
    (data := tmp_path / "data").write_bytes(subprocess.check_output(["seq", "500000"]))
    perf = [require_program("perf"), "record", "-N", "-e", "task-clock", "-F", "997", "-o", tmp_path / "perf.data"]
    processes, _ = record(tmp_path, "-F", 499, "--", *perf, require_program("xz"), "-T1", data)
    [process] = [p for p in processes if p["comm"] == "xz"]
    assert share(process, "complete", "guessed") >= 0.99
    listing = subprocess.check_output(["perf", "report", "-i", tmp_path / "perf.data", "--sort", "dso"], text=True)
    theirs, module = re.search(r"^ +([0-9.]+)% +(\S+)", listing, re.MULTILINE).groups()
    ours = sum(f["self_samples"] for f in process["functions"] if f["module"] == module) / process["samples"]
    assert ours == pytest.approx(float(theirs) / 100, abs=0.04)


def test_a_cpython_script_is_complete(tmp_path, may_count_kernel):
    script = "import json, time\nwhile time.process_time() < 1: json.loads(json.dumps([{'a': n} for n in range(999)]))"
    [process], _ = record(tmp_path, "-F", 499, "--", sys.executable, "-c", script)
    assert share(process, "complete", "guessed") >= 0.99


@pytest.mark.slow
def test_a_slow_worker_costs_samples_but_no_weight(tmp_path, workload, spawn):
    target = spawn("env", "WORKLOAD_DEEP=1", workload, "obey", ready=True)
    recorder = attach(spawn, tmp_path / "out", target.pid, "-F", 999)
    ask(target, 100)
    found = wait_for(lambda: subprocess.run(["pgrep", "-P", str(recorder.pid)], capture_output=True).stdout, "a worker")
    os.kill(int(found), signal.SIGSTOP)
    ask(target, 1500)
    os.kill(int(found), signal.SIGCONT)
    target.communicate()
    assert recorder.wait() == 0
    [process] = report(tmp_path / "out")["processes"]
    assert process["samples"] < 1000 and "greater weight" in str(process["sources"])
    with open_archive(tmp_path / "out") as archive:
        weights = archive.processes()[0].samples().weight
    assert weights.sum() + process["lost"] * 1e6 == pytest.approx(process["counters"]["task-clock"], rel=0.1)


def test_a_worker_that_dies_is_replaced(tmp_path, workload, spawn):
    target = spawn(workload, "obey", ready=True)
    recorder = attach(spawn, tmp_path / "out", target.pid)
    ask(target, 100)
    found = wait_for(lambda: subprocess.run(["pgrep", "-P", str(recorder.pid)], capture_output=True).stdout, "a worker")
    os.kill(int(found), signal.SIGKILL)
    ask(target, 400)
    target.communicate()
    assert recorder.wait() == 0
    [process] = report(tmp_path / "out")["processes"]
    assert share(process, "complete") > 0.95 and process["functions"][0]["name"] == "hot"


def test_arm64(tmp_path):
    compiler, program = require_program("aarch64-linux-gnu-gcc"), tmp_path / "arm64"
    require(shutil.which("qemu-aarch64"), "qemu-user is not installed")
    flags = ["-O2", "-static", "-fomit-frame-pointer", "-fno-optimize-sibling-calls", "-mbranch-protection=standard"]
    subprocess.run([compiler, *flags, Path(__file__).with_name("arm64.c"), "-o", program], check=True)
    words = array("Q", subprocess.check_output(["qemu-aarch64", program]))
    elf = open_elf(bytes(program))
    code = Code(ARM64, lambda _: Binary(elf, FrameTable(elf)))
    code.set_regions(
        [Region(s.address, s.address + s.file_size, s.file_offset, "file") for s in elf.segments if s.flags & PF_X]
    )
    chain, end, _ = unwind(code, words[:33], words[33:])
    addresses = [hex(address - 1) for address in chain]
    names = subprocess.check_output(["aarch64-linux-gnu-addr2line", "-fe", program, *addresses], text=True).split()[::2]
    assert (names[:5], names[-1], end) == (["snapshot", "sized", "twice", "twice", "main"], "_start", StackEnd.COMPLETE)
