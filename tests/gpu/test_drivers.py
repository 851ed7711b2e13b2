"""What each driver's sysfs files give. The PMUs themselves are tested in the lab."""

from hrrd.gpu.devices import find_devices
from tests.gpu.simulation import share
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


# From LACT's snapshot of an Arc B580 (MIT licence; tests/snapshots/intel/b580 at 238e315).
B580 = {
    "energy1_input": 11031745544,
    "energy1_label": "card",
    "energy2_input": 19014248107,
    "energy2_label": "pkg",
    "name": "xe",
    "power1_cap": 190000000,
    "power1_crit": 380000000,
    "temp2_input": 54000,
    "temp2_label": "pkg",
    "temp3_input": 56000,
    "temp3_label": "vram",
    "temp6_input": 52000,
    "temp6_label": "vram_ch_0",
}


def test_a_published_battlemage_and_its_energy_read_that_fails(host, simulate):
    files = {f"device/hwmon/hwmon2/{name}": text for name, text in B580.items()}
    files |= {f"device/tile0/gt0/freq0/{name}_freq": mhz for name, mhz in (("rpn", 400), ("rp0", 2850), ("max", 2000))}
    card = host.add_card(B, "xe", files)

    def hardware(elapsed_ns):
        has_failed = elapsed_ns // 10**9 in (0, 3)
        write(card / "device/hwmon/hwmon2/energy1_input", 0 if has_failed else B580["energy1_input"] + elapsed_ns // 10)

    assert simulate(hardware=hardware).run(6).figures() == {
        "energy card": 100e6,
        "energy pkg": 0,
        "power_limit card": 190e6,
        "temperature pkg": 54_000,
        "temperature vram": 56_000,
        "frequency_limit 0 min": 400,
        "frequency_limit 0 max": 2850,
        "frequency_limit 0 allowed": 2000,
    }


def test_the_link_is_that_of_the_slot_and_not_the_one_inside_the_card(host, simulate):
    """The published Arc cards all show one lane of 2.5 GT/s at the GPU itself."""
    card = host.add_card(B, "xe", behind="0000:00:01.0/0000:01:00.0/0000:02:01.0")
    gpu = (card / "device").resolve()
    for port in (gpu, *list(gpu.parents)[:3]):
        speed, width = ("16.0", 8) if port.name == "0000:01:00.0" else ("2.5", 1)
        write(port / "vendor", "0x8086")
        for prefix in ("current", "max"):
            write(port / f"{prefix}_link_speed", f"{speed} GT/s PCIe")
            write(port / f"{prefix}_link_width", width)
    upstream = gpu.parents[1]
    for name, text in (("correctable", "RxErr 3\nTOTAL_ERR_COR 3"), ("nonfatal", "TOTAL_ERR_NONFATAL 0")):
        write(upstream / f"aer_dev_{name}", text)
    write(upstream / "aer_dev_fatal", "TOTAL_ERR_FATAL 0")
    run = simulate().run(1)
    write(upstream / "aer_dev_fatal", "DLP 1\nTOTAL_ERR_FATAL 1")
    write(upstream / "current_link_width", 4)
    assert run.run(3).figures() == {
        "pcie_speed actual": 16_000,
        "pcie_speed max": 16_000,
        "pcie_width actual": 4,
        "pcie_width max": 8,
        "errors pcie correctable": 0,
        "errors pcie uncorrectable": 1,
        "earlier_errors pcie correctable": 3,
    }


def test_the_out_of_tree_i915_has_its_clients_memory_and_errors_in_sysfs(host, simulate):
    files = {f"engine/ccs{n}/class": 4 for n in range(8)} | {
        "lmem_total_bytes": 128 << 30,
        "lmem_avail_bytes": 100 << 30,
    }
    files |= {f"gt/gt{gt}/mem_RP0_freq_mhz": 1600 for gt in (0, 1)}
    errors = (
        "correctable_l3bank",
        "gsc_correctable_sram_ecc",
        "soc_fatal_hbm_ss0_0",
        "sgunit_nonfatal",
        "engine_reset",
    )
    files |= {f"gt/gt1/error_counter/{name}": 0 for name in (*errors, "driver_ggtt")}
    files |= {"clients/3/pid": 5, "clients/4/pid": "<6>", "clients/9/pid": 7}
    files |= {"clients/3/total_device_memory_buffer_objects/prelim_resident_created_bytes": 1 << 30}
    card = host.add_card(B, "i915", files)
    host.set_fd(5, 3, "pos:\t0")
    (host.proc / "5/fd").mkdir()
    (host.proc / "5/fd/3").symlink_to("/dev/dri/renderD191")
    run = simulate(5, 6, hardware=lambda elapsed_ns: write(card / "clients/3/busy/4", elapsed_ns // 2)).run(1)
    for name in (*errors, "driver_ggtt"):
        write(card / "gt/gt1/error_counter" / name, 1)
    assert run.run(3).figures() == {
        "memory_total vram": 128 << 30,
        "memory_used vram": 28 << 30,
        "memory_frequency 0 max": 1600,
        "memory_frequency 1 max": 1600,
        "errors 1 ras correctable": 2,
        "errors 1 ras uncorrectable": 2,
        "errors 1 engine_reset": 1,
    }
    assert [stats.engine.tile for stats in run.gpu.engines] == [0, 0, 0, 0, 1, 1, 1, 1]
    [client] = run.gpu.clients
    assert (client.pid, client.memory, run.monitor.named_pids()) == (5, {"local": {"resident": 1 << 30}}, {5, 7})
    assert share(run.of(5, "gpu_process_busy", engine_class="compute", capacity=8)) == 0.5
    assert list(run.problems()) == [f"gpu:{B}"], "only the PMU is missing"


def test_an_xe_virtual_function_does_not_promise_engine_time(host, start_monitor):
    card = host.add_card("0000:03:00.1", "xe")
    (card / "device/physfn").symlink_to(f"../{B}")
    host.set_fd(5, 3, fdinfo("0000:03:00.1", 1, "xe"))
    reason = status(start_monitor(5), "gpu:0000:03:00.1:processes").reason
    assert "virtual function" in reason and "newer kernel" not in reason
