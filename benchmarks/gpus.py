"""What reading eight GPUs costs. They are stand-ins, so this shows hrrd's own time and its calls, not a driver's."""

import subprocess
import sys
import time

from tests.gpu import amd, nvml
from tests.gpu.trees import Host, write

GPUS, WARM_UP_S, MEASURED_S = 8, 20, 20
MONITOR = f"""\
import sys, time
from pathlib import Path
from hrrd.gpu import GpuMonitor
with GpuMonitor(proc_root=Path(sys.argv[1]), sys_root=Path(sys.argv[2])) as monitor:
    for pid in range(1, {GPUS + 1}):
        monitor.watch(pid)
    for seconds in ({WARM_UP_S}, {MEASURED_S}):
        started_s = time.process_time()
        for _ in range(seconds):
            time.sleep(1)
            monitor.take()
        print((time.process_time() - started_s) / seconds, flush=True)
"""


def monitor(host, **options):
    """It prints its share of a CPU after the warm-up, and again at the end."""
    return subprocess.Popen([sys.executable, "-c", MONITOR, host.proc, host.sys], stdout=subprocess.PIPE, **options)


def new_host(bench, name):
    (folder := bench.folder / name).mkdir()
    return Host(folder)


def nvidia_gpus(bench):
    """eight busy H100s with a rank on each"""
    library = nvml.build(bench.folder)
    for number in bench.rounds:
        driver = nvml.NvidiaDriver(host := new_host(bench, f"host-{number}"), library)
        driver.add_gpus(GPUS)
        driver.set(**nvml.H100)
        for gpu in range(GPUS):
            driver.add_process(gpu + 1, gpu=gpu)
            driver.run_kernel(gpu + 1, gpu=gpu)
        with monitor(host, env=driver.environment) as process:
            process.stdout.readline()
            before = driver.calls()
            bench.note("% of a CPU, with the stand-in's own time", 100 * float(process.stdout.readline()))
            calls = driver.calls() - before
        bench.note("calls a second for each GPU", calls.total() / GPUS / MEASURED_S)
        lists = sum(count for name, count in calls.items() if "RunningProcesses" in name)
        bench.note("of those, for lists of processes", lists / GPUS / MEASURED_S)


def amd_gpus(bench):
    """eight busy MI300s, and eight ranks that each have all of them open"""
    addresses = [f"0000:{0xC1 + gpu:02x}:00.0" for gpu in range(GPUS)]
    for number in bench.rounds:
        host = new_host(bench, f"host-{number}")
        devices = [amd.add_card(host, address, amd.RX_7800_XT) for address in addresses]
        for rank, own in enumerate(addresses):
            amd.add_rocm_process(host, rank + 1, {address: 2**30 * (address == own) for address in addresses})
        with monitor(host) as process:
            while process.poll() is None:
                table = amd.mi300(8, time.monotonic_ns())
                for device in devices:
                    write(device / "gpu_metrics", table)
                time.sleep(0.03)
            bench.note("% of a CPU", 100 * float(process.stdout.readlines()[1]))


ALL = [nvidia_gpus, amd_gpus]
