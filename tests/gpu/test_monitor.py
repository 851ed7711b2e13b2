"""Devices that come, go and block."""

import sys
import threading
from collections import Counter

import pytest

import hrrd.gpu
from hrrd.errors import UsageError
from hrrd.gpu import GpuMonitor, GpuUpdate, device_state, hotplug
from tests.gpu.trees import Hang, status, write
from tests.support import descriptors, wait_for

A, B = "0000:03:00.0", "0000:04:00.0"
BUSY = {"device/gpu_busy_percent": 50}


def observed_ns(monitor, address):
    usages = [gpu.engines[0].usage for gpu in monitor.snapshot() if gpu.device.pci_bdf == address and gpu.engines]
    return usages[0].observed_ns if usages and usages[0] else 0


def wait_for_progress(monitor, address):
    before = observed_ns(monitor, address)
    wait_for(lambda: observed_ns(monitor, address) > before, f"a reading of {address}")


def gpu_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("hrrd-gpu")}


def test_the_public_names():
    assert hrrd.gpu.__all__ == ["EngineGroup", "Gpu", "GpuMonitor", "GpuUpdate", "Usage"]


@pytest.mark.parametrize("interval_s", [0, 0.009, 1.5, float("nan")])
def test_an_interval_out_of_range_is_refused(interval_s):
    with pytest.raises(UsageError, match=r"from 0\.01 to 1"):
        GpuMonitor(interval_s=interval_s)


def test_a_host_without_a_gpu_says_so_and_runs_only_discovery(start_monitor):
    before = gpu_threads()
    monitor = start_monitor(5)
    monitor.unwatch(5)
    [(source, state, reason)] = monitor.statuses()
    assert (source, state) == ("gpu", "absent") and "no GPU" in reason
    assert monitor.take() == GpuUpdate()
    assert [thread.name for thread in gpu_threads() - before] == ["hrrd-gpu-discovery"]


def test_closing_ends_the_threads_and_their_descriptors(host, start_monitor):
    wait_for(lambda: not gpu_threads(), "earlier tests' threads")
    before = Counter(descriptors())
    host.add_card(A, "amdgpu", BUSY)
    start_monitor(5).close()
    wait_for(lambda: not gpu_threads(), "the threads to end")
    wait_for(lambda: Counter(descriptors()) <= before, "the descriptors to be closed")


@pytest.mark.parametrize("has_pyudev", [True, False])
def test_the_rescan_follows_a_gpu_that_comes_goes_and_returns(host, start_monitor, monkeypatch, has_pyudev):
    monkeypatch.setattr(hotplug, "RESCAN_S", 0.05)
    if not has_pyudev:
        monkeypatch.setitem(sys.modules, "pyudev", None)
    monitor = start_monitor(5, interval_s=0.02)
    for _ in range(2):
        host.add_card(A, "amdgpu", BUSY)
        wait_for_progress(monitor, A)
        assert status(monitor, f"gpu:{A}").state == "working"
        assert [note.details["pci_bdf"] for note in monitor.take().notes_by_pid[5]][-1:] == [A]
        host.remove_card(A)
        wait_for(lambda: not monitor.snapshot(), "the removal")
        assert status(monitor, f"gpu:{A}")[1:] == device_state.REMOVED
        assert status(monitor, "gpu").state == "absent"
        monitor.take()


def test_a_removed_gpu_loses_its_figures_before_any_rescan(host, start_monitor, monkeypatch):
    monkeypatch.setattr(hotplug, "_UDEV_AFTER_S", 3600)
    monkeypatch.setattr(hotplug, "RESCAN_S", 3600)
    host.add_card(A, "amdgpu", BUSY)
    monitor = start_monitor()
    wait_for_progress(monitor, A)
    host.remove_card(A)
    monitor.flush(10)
    assert [gpu.totals for gpu in monitor.snapshot()] == [{}]
    assert status(monitor, f"gpu:{A}").state == "failed"


def test_a_blocked_gpu_is_not_idle_and_stalls_nothing(host, start_monitor, monkeypatch):
    card = host.add_card(A, "amdgpu", BUSY)
    host.add_card(B, "amdgpu", BUSY)
    monitor = start_monitor(5, interval_s=0.02)
    monkeypatch.setattr(device_state, "BLOCKED_AFTER_NS", 300_000_000)
    hang = Hang(card / "device/gpu_busy_percent")
    wait_for(lambda: "blocked" in status(monitor, f"gpu:{A}").reason, "the block to be noticed")
    assert monitor.snapshot()[0].totals == {}
    wait_for_progress(monitor, B)
    monitor.flush()
    assert B in {reading.series.labels[0][1] for reading in monitor.take().by_pid[5]}

    hang.end(50)
    wait_for(lambda: status(monitor, f"gpu:{A}").state == "working", "the GPU to recover")
    hang = Hang(card / "device/gpu_busy_percent")
    wait_for(lambda: "blocked" in status(monitor, f"gpu:{A}").reason, "the second block")
    monitor.close()
    hang.end(50)


def test_engines_that_stop_answering_vanish(host, start_monitor):
    card = host.add_card(A, "amdgpu", BUSY)
    monitor = start_monitor()
    wait_for_progress(monitor, A)
    write(card / "device/gpu_busy_percent", "")
    monitor.flush(10)
    [gpu] = monitor.snapshot()
    assert (gpu.status.state, gpu.totals) == ("failed", {})


def test_the_last_readings_are_there_for_one_take_after_unwatch(host, start_monitor):
    host.add_card(A, "amdgpu", BUSY)
    monitor = start_monitor(5, interval_s=0.01)
    for _ in range(3):
        wait_for_progress(monitor, A)
    monitor.unwatch(5)
    busy = [reading for reading in monitor.take().by_pid[5] if reading.series.name == "gpu_engine_busy"]
    assert round(sum(r.value for r in busy) / sum(r.span_ns for r in busy), 3) == 0.5
    monitor.flush(10)
    assert monitor.take() == GpuUpdate()
