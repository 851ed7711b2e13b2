"""The self-checks and `hrrd watch` on the lab's stock kernels, in one boot of each, side by side."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hrrd.doctor.selftest import CHECKS
from tests.lab.kernels import FLAVOURS, prepare
from tests.lab.machine import boot
from tests.lab.suites import GUEST_TIMEOUT_S
from tests.lab.test_lab import lab  # noqa: F401 (the fixture that every lab test needs)
from tests.watch import programs

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]

# One interpreter does it all, since each start takes seconds under emulation.
JOB = """
import json, sys
from hrrd.cli import main
from hrrd.doctor.selftest import run_selftest
print("selftest:", json.dumps(run_selftest()), flush=True)
main(["watch", "-o", "/run/out", "--at", "small", "--at", "counter", "--", sys.argv[1], "threads", "20"])
print("report:", end=" ")
sys.exit(main(["report", "/run/out", "--json"]))
"""


def test_self_checks_and_watch(tmp_path):
    command = [sys.executable, "-c", JOB, programs.build(tmp_path, "pie")]

    def run(version, kernel):
        with (tmp_path / version).open("w") as output:
            # With two emulated CPUs, about one breakpoint hit in 5,000 is miscounted, by `perf stat` too.
            streams = {"stdin": subprocess.DEVNULL, "stdout": output}
            return boot(kernel, command, timeout_s=GUEST_TIMEOUT_S, cpus=1, **streams)

    with ThreadPoolExecutor() as pool:
        codes = list(pool.map(run, FLAVOURS, [prepare(version) for version in FLAVOURS]))
    for version, code in zip(FLAVOURS, codes, strict=True):
        check(version, code, (tmp_path / version).read_text())


def check(version, code, printed):
    assert code == 0, printed
    checks, report = (json.JSONDecoder().raw_decode(printed.split(f"{key}: ")[-1])[0] for key in ("selftest", "report"))

    assert [row["check"] for row in checks] == list(CHECKS)
    lacking = {"check": "group_reads", "result": "unsupported"}
    lacking["detail"] = "this kernel lacks inherited group reads, added in Linux 6.12"
    assert [row for row in checks if row["result"] != "passed"] == ([lacking] if version == "6.1" else [])

    [process] = report["processes"]
    writers = {f["name"]: f["self_samples"] for f in process["functions"] if f["self_samples"]}
    assert writers == {"increment": 200, "reset": 4, "before_main": 1}
    assert (process["counters"]["counter:w"], process["counters"]["small:w"]) == (205, 0)
