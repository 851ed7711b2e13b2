"""Python functions, from trampolines and from py-spy."""

import functools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hrrd.discovery.family import descendants
from hrrd.host.procfs import Procfs
from tests.running import attach, function, record
from tests.support import hrrd, report, require, require_root, wait_for

SCRIPT = """
import os, sys, time, zlib
def squeeze(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        zlib.compress(os.urandom(50000))
def step():
    squeeze(float(sys.argv[1]))
if sys.argv[2:]:
    print("ready", flush=True)
    input()
    if os.fork():
        os.wait()
        input()
step()
"""
pytestmark = pytest.mark.usefixtures("may_count_kernel")


@functools.cache
def with_trampolines():
    probe = "import sys; sys.activate_stack_trampoline('perf'); import os; os.unlink(f'/tmp/perf-{os.getpid()}.map')"
    names = [os.environ.get("HRRD_TEST_PYTHON"), sys.executable, *(f"python3.{minor}" for minor in range(12, 16))]
    found = (path for name in names if name and (path := shutil.which(name)))
    path = next((p for p in found if subprocess.run([p, "-c", probe], capture_output=True).returncode == 0), None)
    require(path, "needs Python 3.12 or later; name one in HRRD_TEST_PYTHON")
    return path


def test_trampolines_put_python_functions_above_the_c_that_they_call(tmp_path):
    [process], _ = record(tmp_path, "--python", "--", with_trampolines(), "-c", SCRIPT, 0.7)
    Path(f"/tmp/perf-{process['pid']}.map").unlink()
    assert "python_functions" not in process
    assert function(process, "step")["total_samples"] > 0.85 * process["samples"]
    assert process["stack_ends"]["complete"] > 0.95 * process["samples"]
    folded = hrrd("export", tmp_path / "out", "--format", "folded").stdout
    assert any(";step;squeeze;" in line and "deflate" in line.partition(";squeeze;")[2] for line in folded.splitlines())
    assert "_PyEval_EvalFrameDefault" in hrrd("export", tmp_path / "out", "--format", "folded", "--all-frames").stdout
    assert ";step;_PyEval" not in folded


def test_a_perf_map_in_other_namespaces_and_a_forked_child(tmp_path, spawn):
    require_root()
    inside = 'mount -t tmpfs tmpfs /tmp && exec "$@"'
    command = [with_trampolines(), "-X", "perf", "-c", SCRIPT, 1.5, "fork"]
    target = spawn("unshare", "-mpf", "--kill-child", "sh", "-c", inside, "sh", *command, ready=True)
    target.stdin.write("\n")
    hrrd("record", "-o", tmp_path / "out", "-p", target.pid, "-d", 1)
    child = max(report(tmp_path / "out")["processes"], key=lambda process: process["samples"])
    assert function(child, "squeeze")["total_samples"] > 0.9 * child["samples"] > 5


@pytest.mark.slow
def test_py_spy_is_a_second_profile(tmp_path):
    environment = os.environ | {"PYTHONPERFSUPPORT": "0"}
    [process], _ = record(tmp_path, "--python", "--", sys.executable, "-c", SCRIPT, 3, env=environment)
    assert function(process, "squeeze")["total_samples"] == 0
    top = process["python_functions"][0]
    assert top["name"] == "squeeze" and top["counters"]["task-clock"] > 0.6 * process["counters"]["task-clock"]
    assert "sampled apart" in hrrd("report", tmp_path / "out").stdout and process["complete"]


def test_py_spy_is_stopped_when_the_capture_ends(tmp_path, spawn):
    target = spawn(sys.executable, "-c", "print('ready', flush=True)\nwhile True: pass", ready=True)
    recorder = attach(spawn, tmp_path / "out", target.pid, "--python")

    def py_spy():
        return next(
            (child for child in descendants(Procfs(), Procfs().stat(recorder.pid)) if child.comm == "py-spy"), None
        )

    status = wait_for(lambda: (child := py_spy()) and Procfs().status(child.pid), "py-spy")
    assert not int(status["SigBlk"], 16) & 1 << signal.SIGINT - 1
    recorder.terminate()
    assert recorder.wait(60) == 0
