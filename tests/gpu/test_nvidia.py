"""NVIDIA GPUs, through the real pynvml over a stand-in for the library."""

import ctypes.util
import itertools
import json
import shutil
import signal
import sys

import pytest
from pytest import approx

from tests.archive.synthetic import SECOND, START_NS
from tests.gpu import nvml
from tests.gpu.nvml import DRIVER_NOT_LOADED, GPU, H100, NO_PERMISSION, NOT_SUPPORTED, OTHER_GPU, NvidiaDriver
from tests.gpu.simulation import MS, Training, share
from tests.gpu.trees import status, values, write
from tests.support import HRRD, report, wait_for

LISTS = [f"nvmlDeviceGet{kind}RunningProcesses_v3" for kind in ("Compute", "Graphics", "MPSCompute")]


def shares(entries):
    return {entry["name"]: entry["busy_share"] for entry in entries}


def test_engines_shows_the_device_and_its_processes(host, nvidia):
    nvidia.set(decoder_percent=20, throttle_bits=0x1 | 0x4, period_ms=20)
    for pid, size, kind in ((41, 3 << 30, "compute"), (41, 3 << 30, "graphics"), (42, -1, "compute"), (43, 7, "mps")):
        host.add_process(pid)
        nvidia.add_process(pid, size, kind=kind)
    nvidia.add_process(999)
    nvidia.run_kernel(41, percent=50)
    nvidia.run_kernel(999, percent=30)
    [device] = host.engines(0.3, env=nvidia.environment)["devices"]
    assert (device["driver"], device["pci_id"], device["state"]) == ("nvidia", "10de:2330", "working")
    assert shares(device["engines"]) == approx({"sm": 0.8, "enc": 0, "dec": 0.2}, abs=1e-4)
    assert device["busy_share"] == approx(0.8, abs=1e-4)
    assert all(engine["sampled"] for engine in device["engines"])
    both_lists, idle, of_mps = device["clients"]
    assert (both_lists["pid"], both_lists["memory_bytes"]) == (41, {"vram": {"resident": 3 << 30}})
    assert shares(both_lists["engines"]) == approx({"sm": 0.5, "enc": 0, "dec": 0}, abs=1e-4)
    assert (idle["pid"], idle["memory_bytes"]) == (42, {}), "NVML's 'not available' is not a size"
    assert (shares(idle["engines"]), of_mps["pid"]) == ({"sm": 0, "enc": 0, "dec": 0}, 43)
    text = host.run("--count", 1, "--interval", 0.3, env=nvidia.environment).stdout
    assert "temperature: gpu 61 C" in text and "throttled: any 100%, power_cap 100%" in text
    assert "no readings of: SMs active" in text


def test_a_period_that_outlasts_an_update_still_gives_a_share(host, nvidia):
    nvidia.set(period_ms=1000)
    nvidia.run_kernel(9, percent=80)
    lines = host.run("--json", "--count", 3, "--interval", 0.11, env=nvidia.environment).stdout.splitlines()
    assert [json.loads(line)["devices"][0]["busy_share"] for line in lines] == approx([0.8] * 3, abs=1e-4)


@pytest.mark.parametrize("period_ms", [2, 167, 1000])
@pytest.mark.parametrize("quirk", ["none", "rubbish", "boot_stamps"])
def test_each_sample_lies_on_the_period_that_it_describes(nvidia, simulate, period_ms, quirk):
    training = Training(3100, 700)
    training.run_on(nvidia, 5, 10)
    nvidia.add_process(5)
    nvidia.set(period_ms=period_ms, rubbish=int(quirk == "rubbish"))
    run = simulate(5)
    if quirk == "boot_stamps":
        nvidia.set(wall_offset_ns=0)
    readings = [
        r for r in run.run(10).of(5, "gpu_engine_busy", engine="sm") if r.time_ns - r.span_ns > START_NS + SECOND
    ]
    for time_ns, span_ns, _, value in readings:
        true_ns = training.busy_ns(time_ns - START_NS) - training.busy_ns(time_ns - span_ns - START_NS)
        assert (span_ns, value) == (period_ms * MS, approx(true_ns, abs=span_ns / 100))
    assert all(a.time_ns == b.time_ns - b.span_ns for a, b in itertools.pairwise(readings))
    assert len(readings) * period_ms >= 7000 and run.figures()["resolution sm samples"] == period_ms * MS
    assert share(run.of(5, "gpu_process_busy", engine_class="sm")) == approx(0.77, abs=0.06)
    assert ("corrections rubbish" in run.figures()) == (quirk == "rubbish")


@pytest.mark.parametrize("step_s", [-3600, -3, 3, 3600])
def test_setting_the_clock_costs_a_second_and_no_more(nvidia, simulate, step_s):
    nvidia.add_process(5)
    nvidia.run_kernel(5, end_ns=START_NS + 5 * SECOND)
    nvidia.run_kernel(5, START_NS + 5 * SECOND, percent=40)
    run = simulate(5).run(5.5)
    nvidia.set(step_at_ns=run.clock.now_ns, step_ns=step_s * SECOND)
    run.clock.wall_offset_ns += step_s * SECOND
    run.run(12)
    for name, labels in (("gpu_engine_busy", {"engine": "sm"}), ("gpu_process_busy", {"engine_class": "sm"})):
        later = [r for r in run.of(5, name, **labels) if r.time_ns - r.span_ns > START_NS + 9 * SECOND]
        assert share(later) == approx(0.4, abs=0.01) and sum(r.span_ns for r in later) > 6 * SECOND


def test_a_ring_that_gets_no_samples_while_idle_shows_the_idle_time(nvidia, simulate):
    nvidia.set(ring_rests=1)
    nvidia.add_process(5)
    nvidia.run_kernel(5, START_NS + 4 * SECOND, START_NS + 6 * SECOND)
    readings = simulate(5).run(10).of(5, "gpu_engine_busy", engine="sm")
    assert sum(r.value for r in readings) == approx(2 * SECOND, rel=0.02)
    assert sum(r.span_ns for r in readings) > 8.5 * SECOND


def test_without_a_ring_the_percentage_stands_in_and_says_how_late_it_may_be(nvidia, simulate):
    nvidia.set(nvmlDeviceGetSamples=NOT_SUPPORTED, period_ms=1000)
    Training(6000, 3000).run_on(nvidia, 5, 20)
    figures = simulate().run(18).figures()
    assert figures["engine_busy sm"] == approx(0.45 * SECOND, rel=0.1)
    assert figures["resolution sm percentage"] == 2 * SECOND


@pytest.mark.parametrize(
    ("driver", "has_memory", "has_share"), [(530030, False, False), (535113, True, False), (570086, True, True)]
)
def test_pids_in_a_container_are_trusted_as_far_as_the_driver_translates_them(
    host, nvidia, simulate, driver, has_memory, has_share
):
    host.enter_pid_namespace()
    nvidia.set(driver=driver)
    nvidia.add_process(5, host_pid=7005)
    nvidia.add_process(0, host_pid=6)  # a neighbour, whose pid on the host is also one of ours
    nvidia.run_kernel(7005, percent=30)
    nvidia.run_kernel(6, percent=60)
    run = simulate(5, 6).run(5)
    assert bool(run.of(5, "gpu_process_memory")) == has_memory
    own = run.of(5, "gpu_process_busy", engine_class="sm")
    assert (own and share(own)) == (approx(0.3, abs=0.01) if has_share else [])
    assert not run.of(6, "gpu_process_busy") + run.of(6, "gpu_process_memory")
    assert [state for state, reason in run.problems().values() if "--pid=host" in reason] == ["absent"] * (
        not has_share
    )


def test_processes_are_listed_seldom_and_a_new_one_soon(host, nvidia, simulate):
    host.enter_pid_namespace()
    nvidia.add_process(5)
    nvidia.add_process(0, host_pid=7000)
    for pid in (5, 7000):
        nvidia.run_kernel(pid, percent=40)
    run = simulate(5, 6, 7).run(61)
    before = nvidia.calls()
    calls = (run.run(60), nvidia.calls() - before)[1]
    assert calls[LISTS[0]] == 2 * 6 and sum(calls[name] for name in LISTS) == 24, "pynvml calls a list twice"
    assert calls.total() / 60 < 16

    nvidia.add_process(6)
    nvidia.set(used_bytes=6 << 30)
    assert run.run(3).monitor.named_pids() == {5, 6}
    nvidia.add_process(7)
    nvidia.run_kernel(7, run.clock.now_ns, percent=10)
    assert run.run(3).monitor.named_pids() == {5, 6, 7}


def test_mig_instances_have_their_own_engines_memory_and_processes(nvidia, simulate):
    nvidia.set(instances_0=2, gpm=1, gpm_2=50)
    for pid, instance, percent in ((5, 1, 90), (6, 2, 20)):
        nvidia.add_process(pid, pid << 30, instance=instance)
        nvidia.run_kernel(pid, instance=instance, percent=percent)
    run = simulate(5, 6).run(5)
    expected = {"engine_busy sm-gi1 1": 0.9e9, "engine_busy sm-gi2 2": 0.2e9, "sm_active 2": 0.1e9}
    assert {name: run.figures()[name] for name in expected} == approx(expected)
    assert run.figures()["memory_total vram 2"] == 9984 << 20
    assert {r.value for r in run.of(6, "gpu_process_memory", tile=2)} == {6 << 30}
    assert list(run.problems()) == [f"gpu:{GPU}:process-utilization"]

    nvidia.set(instances_0=1)
    assert [name for name in run.run(12).figures() if name.endswith(" 2")] == []
    assert run.gpu.status.state == "working"


def test_mig_without_gpm_keeps_memory_and_says_why_there_is_no_load(nvidia, simulate):
    nvidia.set(instances_0=1)
    nvidia.add_process(5, instance=1)
    run = simulate(5).run(3)
    assert run.gpu.status.state == "absent" and "Hopper" in run.gpu.status.reason
    assert run.of(5, "gpu_process_memory") and not run.of(5, "gpu_engine_busy")


def test_every_figure_of_an_h100(nvidia, simulate):
    nvidia.set(**H100)
    nvidia.run_kernel(5)
    run = simulate().run(3)
    nvidia.set(field_4=2, field_94=5)
    for xid in (48, 48, 79):
        nvidia.raise_xid(xid)
    figures = {
        name: value for name, value in run.run(10).figures().items() if "busy" not in name and "group" not in name
    }
    assert figures == approx(
        {
            "resolution sm samples": 167e6,
            "sm_active": 0.8e9,
            "sm_occupancy": 0.25e9,
            "tensor_active": 0.4e9,
            "temperature gpu": 61_000,
            "temperature memory": 70_000,
            "energy card": 300e6,
            "power_limit card": 700e6,
            "frequency actual": 1755,
            "frequency_limit max": 1980,
            "memory_frequency actual": 2619,
            "memory_frequency max": 2620,
            "memory_active bandwidth": 0.6e9,
            "memory_used vram": 5 << 30,
            "memory_total vram": 81559 << 20,
            "pcie_traffic tx": 100 << 20,
            "pcie_traffic rx": 9000 << 20,
            "fabric_traffic tx": 90_000_000 << 10,
            "fabric_traffic rx": 18_000 << 10,
            "fabric_links up": 16,
            "fabric_links down": 2,
            **{f"throttled {reason}": 1 for reason in ("any", "power_cap", "hardware_slowdown")},
            "throttle_time any": 1e9,
            "throttle_time hardware_slowdown": 1e9,
            "throttle_time power_cap": 0.25e9,
            **{f"throttle_time {reason}": 0 for reason in ("software_thermal", "hardware_thermal", "power_brake")},
            "errors ecc correctable": 0,
            "earlier_errors ecc correctable": 7,
            "errors ecc uncorrectable": 2,
            "errors nvlink_crc correctable": 0,
            "errors pcie_replay correctable": 5,
            "errors xid": 3,
            "xid_errors 48": 2,
            "xid_errors 79": 1,
            "remapped_rows correctable": 3,
            "remapped_rows uncorrectable": 1,
            "row_remapping pending": 1,
            "row_remapping failed": 0,
        }
    )
    assert run.problems() == {}


def test_an_older_gpu_gives_what_it_has_and_reports_no_failure(nvidia, simulate):
    lacking = ("TotalEnergyConsumption", "MemoryInfo_v2", "EnforcedPowerLimit", "MigMode")
    nvidia.set(**{f"nvmlDeviceGet{name}": NOT_SUPPORTED for name in lacking}, field_82=0)
    nvidia.set(field_197=0, field_rate_197=1000, field_198=0)
    run = simulate().run(3)
    figures = run.figures()
    assert (figures["power"], figures["memory_active time"]) == (70_000_000, approx(0.33e9))
    assert figures["memory_used vram"] == (5 << 30) + (469 << 20)
    assert not {"energy card", "power_limit card", "temperature memory", "pcie_traffic tx"} & figures.keys()
    assert run.problems() == {}
    nvidia.set(field_197=2**40)  # so the counts do not wrap at 32 bits
    assert run.run(3).figures()["pcie_traffic tx"] == approx(1000)


def test_gpm_that_is_refused_is_reported_and_the_ring_goes_on(nvidia, simulate):
    nvidia.set(gpm=1, period_ms=1000, nvmlGpmSampleGet=NO_PERMISSION)
    nvidia.run_kernel(5, percent=70)
    run = simulate(5).run(8)
    assert run.problems() == {
        f"gpu:{GPU}:gpm": ["absent", "cannot read it: nvmlGpmSampleGet answered: Insufficient Permissions"]
    }
    assert run.gpu.engines[0].usage == approx((0.7 * 8e9, 8e9), rel=0.2) and "sm_active" not in run.figures()


def test_a_pause_lets_go_of_every_gpu_until_it_ends(nvidia, simulate):
    nvidia.add_gpus(2)
    nvidia.set(**H100)
    run = simulate().run(2)
    assert nvidia.is_held and nvidia.calls()["nvmlInitWithFlags"] == 1
    run.monitor.pause(True)
    assert run.run(1) and not nvidia.is_held
    calls = nvidia.calls()
    assert (calls["nvmlGpmSampleFree"], calls["nvmlEventSetFree"]) == (calls["nvmlGpmSampleAlloc"], 2)
    assert run.run(30).figures() == {"errors xid": 0} and nvidia.calls() == calls and "paused" in run.gpu.status.reason
    run.monitor.pause(False)
    assert run.run(2).problems() == {} and run.figures()["temperature gpu"] == 61_000
    run.close()
    assert not nvidia.is_held


@pytest.mark.parametrize("how", ["unbound", "lost"])
def test_when_one_gpu_leaves_all_are_let_go_once(host, nvidia, simulate, how):
    nvidia.add_gpus(2)
    run = simulate().run(2)
    if how == "unbound":
        shutil.rmtree(host.sys / "bus/pci/drivers/nvidia" / OTHER_GPU)
    else:
        nvidia.raise_xid(79, gpu=1)
        nvidia.set(lost_1=1)
    assert run.run(2) and not nvidia.is_held
    assert run.run(3) and not nvidia.is_held
    staying, gone = run.run(40).monitor.snapshot()
    assert (staying.status.state, gone.status.state, nvidia.calls()["detached"]) == ("working", "failed", 1)
    assert values(gone, "gpu_temperature") == {}
    if how == "lost":
        assert "GPU is lost" in gone.status.reason and values(gone, "gpu_xid_errors") == {("79",): 1}
        nvidia.set(lost_1=0)
        assert run.run(12).problems() == {}, "it is taken up again after its reset"


def test_serve_lets_go_on_sigusr1_and_takes_up_an_upgraded_driver(host, tmp_path, spawn):
    (tmp_path / "lib").mkdir()
    driver = NvidiaDriver(host, nvml.build(tmp_path / "lib"))
    nvml.require_no_real_driver()
    target = spawn("sleep", 600)
    options = ["-o", tmp_path / "archive", "--listen", "127.0.0.1:0", "--pid", target.pid]
    daemon = spawn(*HRRD, "serve", *options, env=driver.environment)
    wait_for(lambda: driver.calls()["nvmlDeviceGetSamples"] and driver.is_held, "the GPU to be read")
    daemon.send_signal(signal.SIGUSR1)
    wait_for(lambda: not driver.is_held, "NVML to be let go")
    nvml.build(tmp_path / "lib", version=2)
    driver.set(library_version=2)
    daemon.send_signal(signal.SIGUSR2)
    wait_for(lambda: driver.is_held, "the new library to be used")
    daemon.terminate()
    assert daemon.wait() == 0 and not driver.is_held


def test_a_gpu_that_sysfs_does_not_show_is_found_unless_its_driver_is_unloaded(host, nvidia):
    shutil.rmtree(host.sys / "bus/pci")
    nvidia.run_kernel(9, percent=80)
    [device] = host.engines(env=nvidia.environment)["devices"]
    assert (device["pci_bdf"], device["pci_id"], device["busy_share"]) == (GPU, "10de:2330", approx(0.8))
    nvidia.set(nvmlDeviceGetPciInfo_v3=NOT_SUPPORTED)
    assert host.engines(env=nvidia.environment)["devices"][0]["pci_bdf"] == "nvml0"

    for name, text in (("vendor", "0x10de"), ("class", "0x030200")):
        write(host.sys / "bus/pci/devices" / GPU / name, text)
    before = nvidia.calls()
    assert host.engines(env=nvidia.environment)["devices"] == [] and nvidia.calls() == before


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"lost_0": 1}, "GPU is lost"), ({"nvmlInitWithFlags": DRIVER_NOT_LOADED}, "Driver Not Loaded")],
)
def test_a_broken_gpu_has_no_figures_and_is_not_held(nvidia, simulate, fault, words):
    nvidia.set(**fault)
    gpu = simulate().run(2).gpu
    assert gpu.status.state == "failed" and words in gpu.status.reason
    assert (gpu.totals, gpu.clients, nvidia.is_held) == ({}, [], False)


def test_a_gpu_that_the_container_was_not_given_costs_only_itself(nvidia, simulate):
    nvidia.add_gpus(2)
    nvidia.set(gpus=1)
    assert [gpu.status.state for gpu in simulate().run(2).monitor.snapshot()] == ["working", "absent"]


def test_the_missing_extra_is_named(nvidia, start_monitor, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "hrrd[nvidia]" in status(start_monitor(), f"gpu:{GPU}").reason


def test_the_missing_library_is_named_with_what_a_container_needs(host, nvidia):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has the real library")
    reason = host.engines()["devices"][0]["reason"]
    assert "libnvidia-ml.so.1 was not found" in reason and "--gpus all" in reason and "runtimeClassName" in reason


@pytest.mark.slow
def test_the_xid_that_kills_a_process_is_in_its_archive(nvidia, serve, spawn):
    nvml.require_no_real_driver()
    target = spawn("sleep", 600)
    nvidia.add_process(target.pid)
    daemon = serve("--pid", target.pid, env=nvidia.environment)

    def archived(name):
        [process] = report(daemon.out)["processes"]
        return process["complete"], [row["labels"] for row in process["gpu"] if row["name"] == name]

    daemon.wait_for_capture(target.pid)
    wait_for(lambda: archived("gpu_process_memory")[1], "the process to be known as a user")
    nvidia.raise_xid(31)
    target.kill()
    target.wait()
    wait_for(lambda: archived("")[0], "the archive to be closed")
    assert archived("gpu_xid_errors")[1] == [{"pci_bdf": GPU, "xid": "31"}]
