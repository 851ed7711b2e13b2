"""NVIDIA GPUs, through the real pynvml over a stand-in for the library."""

import ctypes.util
import os
import sys

import pytest
from pytest import approx

from tests.gpu.trees import status, write

GPU = "0000:17:00.0"


def add_gpu(host, address=GPU):
    write(host.sys / "bus/pci/drivers/nvidia" / address / "uevent", "DRIVER=nvidia\nPCI_ID=10DE:2330")


@pytest.fixture
def read(host, nvml_folder):
    add_gpu(host)
    for pid in (41, 42, 43):
        host.add_process(pid)

    def read(fault=""):
        update = host.engines(0.3, env=os.environ | {"LD_LIBRARY_PATH": str(nvml_folder), "NVML_FAULT": fault})
        device = update["devices"][0]
        device["series"] = {(s["name"], *s["labels"].values()): s for s in device["series"]}
        return device, {source["source"]: source for source in update["sources"]}

    return read


def shares(entries):
    return {entry["name"]: entry["busy_share"] for entry in entries}


def test_device_and_process_figures(read):
    device, _ = read()
    assert (device["driver"], device["pci_id"], device["state"]) == ("nvidia", "10de:2330", "working")
    assert shares(device["engines"]) == approx({"sm": 0.8, "enc": 0, "dec": 0.2}, abs=1e-4)
    assert device["busy_share"] == approx(0.8, abs=1e-4)
    assert all(engine["sampled"] for engine in device["engines"])
    gauges = {key: series["value"] for key, series in device["series"].items() if "per_second" not in series}
    assert gauges == {
        ("gpu_memory_used", "vram"): 5 << 30,
        ("gpu_frequency", "actual"): 1755,
        ("gpu_throttled", "any"): 1,
        ("gpu_throttled", "power_cap"): 1,
    }
    assert 100e6 < device["series"]["gpu_energy", "card"]["per_second"] < 900e6  # 300 W

    both_lists, idle = device["clients"]
    assert (both_lists["pid"], both_lists["memory_bytes"]) == (41, {"vram": {"resident": 3 << 30}})
    assert shares(both_lists["engines"]) == approx({"sm": 0.5, "enc": 0, "dec": 0.2}, abs=1e-4)
    assert (idle["pid"], idle["memory_bytes"]) == (42, {}), "NVML's 'not available' is not a size"
    assert shares(idle["engines"]) == {"sm": 0, "enc": 0, "dec": 0}


def test_host_pids_are_not_trusted_in_another_pid_namespace(host, read):
    host.enter_pid_namespace()
    device, sources = read()
    assert device["clients"] == []
    assert "--pid=host" in sources[f"gpu:{GPU}:processes"]["reason"]
    assert device["busy_share"] == approx(0.8, abs=1e-4)


def test_mig_keeps_memory_and_says_why_there_is_no_utilisation(read):
    device, _ = read("mig")
    assert device["state"] == "absent" and "MIG" in device["reason"]
    assert device["busy_share"] is None
    assert device["clients"][0]["memory_bytes"] == {"vram": {"resident": 3 << 30}}
    assert set(shares(device["clients"][0]["engines"]).values()) == {None}


def test_power_stands_in_where_energy_is_not_counted(read):
    device, _ = read("old")
    assert device["series"]["gpu_power",]["value"] == 70_000_000
    assert ("gpu_energy", "card") not in device["series"]


@pytest.mark.parametrize(("fault", "words"), [("lost", "GPU is lost"), ("no-driver", "Driver Not Loaded")])
def test_a_broken_gpu_has_no_figures(read, fault, words):
    device, _ = read(fault)
    assert device["state"] == "failed" and words in device["reason"]
    assert (device["busy_share"], device["series"], device["clients"]) == (None, {}, [])


def test_a_gpu_that_the_container_was_not_given_costs_only_itself(host, read):
    add_gpu(host, "0000:65:00.0")
    device, sources = read()
    assert device["state"] == "working"
    assert sources["gpu:0000:65:00.0"]["state"] == "absent"


def test_the_missing_extra_is_named(host, start_monitor, monkeypatch):
    add_gpu(host)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "hrrd[nvidia]" in status(start_monitor(), f"gpu:{GPU}").reason


def test_the_missing_library_is_named(host):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has the real library")
    add_gpu(host)
    assert "libnvidia-ml.so.1 was not found" in host.engines()["devices"][0]["reason"]
