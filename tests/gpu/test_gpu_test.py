"""`hrrd doctor --gpu-test`, against NVML's stand-in. The lab runs it against a kernel driver."""

import json
import os
import socket
import sys

import pytest
from pytest import approx

from hrrd.doctor.gpu_test.checks import Phase, Response, check_engine, check_process, check_vendor_tool
from hrrd.doctor.gpu_test.vendor_tools import TOOLS
from hrrd.records import Reading
from tests.gpu.simulation import MS
from tests.support import HRRD, hrrd, wait_for

PHASES = [Phase(n * 3200 * MS, (n + 1) * 3200 * MS, n % 2 == 1) for n in range(7)]
# As much of PyTorch as the load uses. A kernel takes 20 ms on the stand-in's GPU.
FAKE_TORCH = """\
import os, time
__version__ = "0"
def append(name, *row):
    with open(f"{os.environ['NVML_STAND_IN']}/{name}", "a") as file:
        print(0, -1, os.getpid(), *row, file=file)
class cuda:
    is_available = lambda: False
class xpu:
    is_available = lambda: True
    def synchronize():
        append("kernels", time.monotonic_ns(), time.monotonic_ns() + 100_000_000, 100)
        time.sleep(0.02)
class rand:
    def __init__(self, *size, device):
        append("processes", os.getpid(), 2**30, 0)
    def __matmul__(self, other):
        return self
"""
NVIDIA_SMI = """\
#!/bin/sh
[ "$1 $2" = "-i 0000:17:00.0" ] && echo "$(cat "$0.percent"), 5120, 61" && echo 0 > "$0.percent"
"""


def response(late_ms=0, busy=1.0, idle=0.0, until_ms=26_000):
    shares = {ms: busy if (ms - late_ms - 50) // 3200 % 2 else idle for ms in range(100, until_ms, 100)}
    return Response([Reading(ms * MS, 100 * MS, None, int(share * 100 * MS)) for ms, share in shares.items()], PHASES)


@pytest.mark.parametrize(
    ("how", "failed"),
    [
        ({}, []),
        ({"late_ms": 700}, ["lag"]),
        ({"late_ms": -400}, ["lag"]),
        ({"busy": 0.4}, ["busy"]),
        ({"idle": 0.3}, ["idle"]),
        ({"until_ms": 15_000}, ["coverage"]),
    ],
)
def test_each_check_fails_for_its_own_fault(how, failed):
    assert response(**how).lag_ns == approx(how.get("late_ms", 0) * MS, abs=20 * MS)
    assert [check.check for check in check_engine(response(**how), 167 * MS, 0) if check.result != "passed"] == failed


def test_the_comparisons_can_fail():
    assert [check_process(response(busy=own), response(), "").result for own in (0.9, 0.4)] == ["passed", "failed"]
    answers = ({"celsius": 52}, {"celsius": 70}, {"memory_mib": 9})
    results = [check_vendor_tool("tool", "busy", theirs, {"celsius": [40, 50]}).result for theirs in answers]
    assert results == ["passed", "failed", "unsupported"]


@pytest.mark.parametrize(
    ("name", "output", "figures"),
    [
        ("nvidia-smi", "98, 40536, 63\n", {"busy_percent": 98, "memory_mib": 40536, "celsius": 63}),
        ("nvidia-smi", "[N/A], [Insufficient Permissions], 41\n", {"celsius": 41}),
        (
            "amd-smi",
            "GPU: 0\n    USAGE:\n        GFX_ACTIVITY: 100 %\n    TEMPERATURE:\n"
            "        EDGE: N/A\n        HOTSPOT: 45 °C\n"
            "    MEM_USAGE:\n        USED_VRAM: 283 MB\n        USED_VISIBLE_VRAM: 999 MB\n",
            {"busy_percent": 100, "memory_mib": 283, "celsius": 45},
        ),
        (
            "xpu-smi",
            "Timestamp, DeviceId, GPU Core Temperature (Celsius Degree), GPU Memory Used (MiB)\n"
            "06:14:46.000,    0, 47.00, 27.91\n",
            {"celsius": 47, "memory_mib": 27.91},
        ),
    ],
    ids=lambda value: value if value in ("nvidia-smi", "amd-smi", "xpu-smi") else "",
)
def test_the_vendors_output_is_understood(name, output, figures):
    assert next(tool for tool in TOOLS if tool.name == name).parse(output) == figures


def doctor(host, *arguments, **options):
    return hrrd("doctor", "--sys-root", host.sys, "--gpu-test", *arguments, check=False, **options)


@pytest.mark.slow
def test_with_the_users_pytorch_and_the_vendors_tool(host, nvidia, tmp_path):
    (tmp_path / "torch.py").write_text(FAKE_TORCH)
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "nvidia-smi.percent").write_text("100")
    nvidia.set(period_ms=1000)
    environment = nvidia.environment | {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = doctor(host, "--python", sys.executable, env=environment, cwd=tmp_path)
    [path] = tmp_path.glob("hrrd-gpu-test-*.json")
    report = json.loads(text := path.read_text())
    assert {check["result"] for check in report["checks"]} == {"passed"}, done.stdout
    assert (done.returncode, len(report["checks"]), report["resolution_ns"]) == (0, 7, 1000 * MS)
    assert report["call_costs"]["nvmlDeviceGetSamples"]["calls"] > 20 and path.name in done.stdout
    assert not [word for word in (f'"{socket.gethostname()}"', str(tmp_path)) if word in text]


def test_a_load_that_ends_is_reported_with_its_last_words(host, nvidia, tmp_path):
    done = doctor(host, "-o", tmp_path / "report", "echo no such kernel >&2", env=nvidia.environment)
    assert done.returncode == 1 and "ended before the test did: no such kernel" in done.stderr
    assert not (tmp_path / "report").exists()


def test_the_load_does_not_outlive_a_killed_test(host, nvidia, tmp_path, spawn):
    load = f"sleep 600 & echo $! > {tmp_path}/new && mv {tmp_path}/new {tmp_path}/pid; wait"
    test = spawn(*HRRD, "doctor", "--sys-root", host.sys, "--gpu-test", load, env=nvidia.environment, cwd=tmp_path)
    wait_for((tmp_path / "pid").exists, "the load")
    fd = os.open(f"/proc/{(tmp_path / 'pid').read_text().strip()}", os.O_PATH)
    test.kill()
    wait_for(lambda: not os.access("exe", os.F_OK, dir_fd=fd), "the load to be killed")
    os.close(fd)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["true"], 1, "no GPU whose engines"),
        (["--python", "/no/such"], 2, "is not a program"),
        (["--python", "false"], 2, "has no PyTorch"),
        (["--python", "python3", "true"], 2, "not both"),
        (["-o", ".", "true"], 1, "exists"),
    ],
)
def test_what_cannot_work_gets_one_line(host, tmp_path, arguments, code, words):
    done = doctor(host, *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (code, 1) and words in done.stderr
