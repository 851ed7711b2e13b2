"""Runs a case of the zoo under `hrrd record` or `hrrd serve`."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests import programs
from tests.cgroups import own_cgroup
from tests.gpu import nvml
from tests.gpu.trees import Host
from tests.hanging_mount import HangingMount
from tests.lab.guest.cards import THIRD, Card
from tests.running import Daemon
from tests.support import HRRD, IN_GUEST, wait_for

PROGRAMS = Path(__file__).with_name("programs")
_ENDING_BY_THEMSELVES = ("vision", "diffusion")
_OOM_LIMIT_BYTES = 1200 << 20


class Run(contextlib.ExitStack):
    """One case on two CPUs, in a folder of its own. `torch` is an interpreter that has PyTorch."""

    def __init__(self, case, folder, torch):
        super().__init__()
        self.case, self.folder, self.out = case, folder, folder / "out"
        self._python = os.path.realpath(sys.executable) if case.gpu else torch
        self._script = shutil.copy(PROGRAMS / f"{case.program}.py", folder)
        self._environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        self._cpus = sorted(os.sched_getaffinity(0))[:2]
        self._nvidia, self._pids = None, []

    def spawn(self, *command, **options):
        options = {"stdin": subprocess.DEVNULL, "text": True, "env": self._environment, **options}
        process = subprocess.Popen(list(map(str, command)), cwd=self.folder, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def load_the_host(self):
        for cpu in self._cpus:
            self.spawn("taskset", "-c", cpu, "sh", "-c", "while :; do :; done")

    def under_record(self):
        command = self._prepare()
        self._finish(self.start(*HRRD, "record", "-q", "-o", self.out, "--host-name", "zoo", "--", *command))

    def under_serve(self):
        """torchrun is not captured."""
        daemon, launcher = self.start_under_serve()
        self._finish(launcher)
        daemon.stop()

    def start_under_serve(self):
        command = self._prepare()
        budget = ["--max-cpu", "1"] * IN_GUEST  # emulated, hrrd is ten times as slow
        daemon = Daemon(self.spawn, self.folder, *budget, "--host-name", "zoo", "--cmdline", f" -u {self._script} ")
        return daemon, self.start(*command)

    def start(self, *command):
        with (self.folder / "errors").open("w") as errors:
            first = self.spawn(*command, stdout=subprocess.PIPE, stderr=errors)
        self.callback(self.kill_job)
        lines = [first.stdout.readline() for _ in range(self.case.ranks or 1)]
        assert all(lines), (self.folder / "errors").read_text()
        self._pids = list(map(int, lines))
        return first

    def kill_job(self):
        """All at once, as a scheduler does. Each rank leads a process group, and says its pid when it is ready."""
        while self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pids.pop(), signal.SIGKILL)

    def _prepare(self):
        case, cpus = self.case, self._cpus
        if case.fault == "oversubscribed" and case.ranks:
            cpus = cpus[:1]
        command = ["setsid", "taskset", "-c", ",".join(map(str, cpus)), self._python]
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"]
        command += [*launch, case.ranks] if case.ranks else ["-u"]
        if case.fault == "slow-storage":
            self._environment["DATA"] = str(self.folder / "data")
            latency_s = 0.005 if case.program == "vision" else 0.04
            assert self.enter_context(HangingMount(self.folder / "data", self._script, latency_s)).works
        elif case.fault == "cpu-throttled":
            command[:0] = self.enter_context(own_cgroup(cpu_limit=0.4)).enter
        elif case.fault == "oom":
            command[:0] = self.enter_context(own_cgroup(memory_limit=_OOM_LIMIT_BYTES)).enter
        if case.gpu:
            self._prepare_gpu()
        return [*command, self._script, case.fault, case.seconds]

    def _prepare_gpu(self):
        built = os.environ.get("HRRD_TEST_PROGRAMS")
        shutil.copy(f"{built}/libcudart.so", self.folder) if built else programs.build_cudart(self.folder)
        if self.case.gpu == "lab":
            card = Card(THIRD).bind("xe")
            self.callback(card.unbind)
            card.control(f"throttle {2 * (self.case.fault == 'gpu-throttled')}")
            self._environment["GPU_WORK"] = card.node()
        else:
            nvml.require_no_real_driver()
            self._nvidia = nvml.NvidiaDriver(Host(self.folder), nvml.build(self.folder))
            self._environment = self._nvidia.environment | {"GPU_WORK": str(self._nvidia.folder / "kernels")}

    def _finish(self, first):
        end_s = time.monotonic() + self.case.seconds
        if self._nvidia:
            self._nvidia.add_process(self._pids[0])
        if self.case.fault == "gpu-error":
            time.sleep(self.case.seconds / 2)
            self._nvidia.raise_xid(79 if self.case.program == "generate" else 48)
        if self.case.program not in _ENDING_BY_THEMSELVES or self.case.kind == "hang":
            with contextlib.suppress(subprocess.TimeoutExpired):
                first.wait(end_s - time.monotonic())
            self.kill_job()
        wait_for(lambda: first.poll() is not None, "the job to end", 240)
