"""What each driver's sysfs files give. The PMUs themselves are tested in the lab."""

from hrrd.gpu.devices import find_devices
from tests.gpu.trees import fdinfo, status, values, write
from tests.support import wait_for

A, B = "0000:00:02.0", "0000:03:00.0"
XE_FORMATS = {
    "event": "config:0-11",
    "engine_instance": "config:12-19",
    "engine_class": "config:20-27",
    "gt": "config:60-63",
}


def xe_engines(*folders):
    return {f"device/{folder}/job_timeout_max": 10000 for folder in folders}


def test_gpus_are_told_from_connectors_and_display_chips(host):
    host.add_card(B, "xe")
    host.add_card(A, "i915", render=False)
    host.add_card("0000:05:00.0", "ast", render=False)
    host.add_card("0000:06:00.0", "nouveau")
    write(host.sys / "class/drm/card0-DP-1/device/uevent", "DRIVER=xe\nPCI_SLOT_NAME=0000:07:00.0")
    write(host.sys / "class/drm/version", "drm 1.1.0")
    write(host.sys / "class/accel/accel0/device/uevent", "DRIVER=intel_vpu\nPCI_SLOT_NAME=0000:00:0b.0")
    found = [(device.pci_bdf, device.driver) for device in find_devices(host.sys)]
    assert found == [(A, "i915"), ("0000:00:0b.0", "intel_vpu"), (B, "xe"), ("0000:06:00.0", "nouveau")]


def test_i915_lists_the_engines_that_it_cannot_open(host, start_monitor):
    host.add_card(B, "i915", {"engine/ccs0/class": 4, "engine/rcs0/class": 0})
    events = {
        "vcs1-busy": "config=0x2010",
        "rcs0-busy": "config=0x0",
        "rcs0-busy.unit": "ns",
        "rcs0-wait": "config=0x1",
    }
    host.add_pmu("i915_0000_03_00.0", events | {"render-group-busy": "config=0x100007", "bcs0-busy": "config=zero"})
    [gpu] = start_monitor().snapshot()
    reasons = {stats.engine.name: stats.reason for stats in gpu.engines}
    assert list(reasons) == ["rcs0", "bcs0", "vcs1", "ccs0"]
    assert reasons["vcs1"].startswith("cannot open i915_0000_03_00.0/vcs1-busy/: ")
    assert "needs a number" in reasons["bcs0"] and "has no event ccs0-busy" in reasons["ccs0"]
    assert gpu.status.state == "failed"
    assert {stats.usage for stats in gpu.engines + gpu.groups} == {None}


def test_i915_sensors_of_each_gt(host, start_monitor):
    files = {
        "gt_act_freq_mhz": 1,
        "gt/gt0/rps_act_freq_mhz": 1300,
        "gt/gt0/punit_req_freq_mhz": 1450,
        "gt/gt1/rps_act_freq_mhz": 0,
        "gt/gt1/rc6_residency_ms": 5000,
        "gt/gt1/throttle_reason_status": 1,
        "gt/gt1/throttle_reason_thermal": 1,
        "gt/gt1/throttle_reason_pl1": 0,
        "device/hwmon/hwmon3/name": "i915",
        "device/hwmon/hwmon3/energy1_input": 7_000_000,
        "device/hwmon/hwmon4/name": "i915_gt1",
        "device/hwmon/hwmon4/energy1_input": 9_000_000,
    }
    card = host.add_card(B, "i915", files)
    monitor = start_monitor()
    [gpu] = monitor.snapshot()
    assert values(gpu, "gpu_frequency") == {("0", "actual"): 1300, ("0", "requested"): 1450, ("1", "actual"): 0}
    assert values(gpu, "gpu_throttled") == {("1", "any"): 1, ("1", "thermal"): 1}

    write(card / "gt/gt1/throttle_reason_status", 0)
    write(card / "gt/gt1/rc6_residency_ms", 5040)
    write(card / "device/hwmon/hwmon4/energy1_input", 5)  # a reset, which is no rise
    write(card / "device/hwmon/hwmon3/energy1_input", 7_250_000)

    def settled():
        monitor.flush(10)
        [gpu] = monitor.snapshot()
        return values(gpu, "gpu_energy") == {("card",): 250_000, ("gt1",): 0} and values(gpu, "gpu_sleep").get(("1",))

    assert wait_for(settled, "the counters to be read again") == 40_000_000
    assert values(monitor.snapshot()[0], "gpu_throttled") == {("1", "any"): 0, ("1", "thermal"): 0}


def test_a_sensor_that_fails_vanishes_with_its_reason_and_costs_nothing_else(host, start_monitor):
    card = host.add_card(A, "i915", {"gt_act_freq_mhz": 350, "gt_cur_freq_mhz": 400})
    monitor = start_monitor()
    write(card / "gt_act_freq_mhz", "N/A")
    monitor.flush(10)
    assert values(monitor.snapshot()[0], "gpu_frequency") == {("0", "requested"): 400}
    assert "N/A" in status(monitor, f"gpu:{A}:frequency-0-actual").reason
    write(card / "gt_act_freq_mhz", 300)
    monitor.flush(10)
    assert status(monitor, f"gpu:{A}:frequency-0-actual").state == "working"


def test_xe_lists_a_class_by_its_gt_and_says_why_it_is_not_read(host, start_monitor):
    host.add_card(A, "xe", xe_engines("tile0/gt0/engines/rcs", "tile0/gt0/engines/ccs", "tile0/gt1/engines/vcs"))
    host.add_card(B, "xe", xe_engines("tile0/gt0/engines/ccs", "tile1/gt1/engines/ccs"))
    host.add_card("0000:04:00.0", "xe")
    host.add_pmu(
        "xe_0000_03_00.0", {"engine-active-ticks": "event=0x02", "engine-total-ticks": "event=0x03"}, XE_FORMATS
    )
    host.add_pmu("xe_0000_04_00.0", {"gt-c6-residency": "event=0x01"}, XE_FORMATS)
    no_pmu, two_tiles, old_firmware = start_monitor().snapshot()
    assert [(stats.engine.name, stats.engine.gt) for stats in no_pmu.engines] == [("rcs0", 0), ("ccs0", 0), ("vcs0", 1)]
    assert "no PMU named xe_0000_00_02.0" in no_pmu.engines[0].reason
    assert [(stats.engine.name, stats.engine.tile) for stats in two_tiles.engines] == [("ccs0-gt0", 0), ("ccs0-gt1", 1)]
    assert "engine-active-ticks,gt=1,engine_class=4,engine_instance=0" in two_tiles.engines[1].reason
    assert "GuC" in old_firmware.status.reason


def test_a_virtual_function_points_to_its_card(host, start_monitor):
    card = host.add_card("0000:03:00.1", "xe")
    (card / "device/physfn").symlink_to(f"../{B}")
    assert f"its card is {B}" in start_monitor().snapshot()[0].status.reason


def test_a_suspended_xe_is_left_alone_until_it_resumes(host, start_monitor):
    card = host.add_card(B, "xe", {"device/tile0/gt0/freq0/act_freq": 700, "device/power/runtime_status": "active"})
    host.set_fd(5, 3, fdinfo(B, 1, "xe", cycles_rcs=1, total_cycles_rcs=10))
    monitor = start_monitor(5)

    def seen():
        monitor.flush(10)
        [gpu] = monitor.snapshot()
        return (
            values(gpu, "gpu_suspended"),
            values(gpu, "gpu_frequency"),
            gpu.clients[0].engines["render"].reported.cycles,
        )

    write(card / "device/power/runtime_status", "suspended")
    monitor.flush(10)
    host.set_fd(5, 3, fdinfo(B, 1, "xe", cycles_rcs=5, total_cycles_rcs=20))
    assert seen() == ({(): 1}, {}, 1)
    write(card / "device/power/runtime_status", "active")
    assert seen() == ({(): 0}, {("0", "actual"): 700}, 5)


def add_rocm_host(host):
    files = {"gpu_busy_percent": 75, "mem_info_vram_used": 1 << 33, "hwmon/hwmon1/power1_average": 310_000_000}
    host.add_card("0000:c1:00.0", "amdgpu", {f"device/{name}": text for name, text in files.items()})
    kfd = host.sys / "class/kfd/kfd"
    for node, (gpu_id, location) in enumerate([(0, 0), (4101, 0xC100), (4102, 0xC101), (777, 0x2100)]):
        write(kfd / f"topology/nodes/{node}/gpu_id", gpu_id)
        write(kfd / f"topology/nodes/{node}/properties", f"cpu_cores_count 0\nlocation_id {location}\ndomain 0")
    usage = {
        "5/vram_4101": 1000,
        "5/vram_4102": 200,
        "5/vram_777": 9,
        "5/sdma_4101": 10,
        "6/vram_4101": 0,
        "7/vram_4101": 1,
    }
    for name, value in usage.items():
        write(kfd / "proc" / name, value)
    return kfd


def test_amdgpu_and_rocm(host, start_monitor):
    kfd = add_rocm_host(host)
    monitor = start_monitor(5, 6)
    write(kfd / "proc/5/sdma_4101", 13)
    monitor.flush(10)
    [gpu] = monitor.snapshot()
    assert round(gpu.groups[0].usage.share_since(), 3) == 0.75
    assert (values(gpu, "gpu_memory_used"), values(gpu, "gpu_power")) == ({("vram",): 1 << 33}, {(): 310_000_000})
    [client] = gpu.clients
    assert (client.pid, client.memory) == (5, {"kfd-vram": {"resident": 1200}})
    assert client.engines["kfd-sdma"].usage.busy_ns == 3000


def test_rocm_pids_are_not_trusted_in_another_pid_namespace(host, start_monitor):
    add_rocm_host(host)
    host.enter_pid_namespace()
    monitor = start_monitor(5)
    assert monitor.snapshot()[0].clients == []
    assert "pid namespace" in status(monitor, "gpu:0000:c1:00.0:processes").reason
