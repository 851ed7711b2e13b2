"""AMD GPUs, from the files of amdgpu and amdkfd."""

import os
import struct
import tempfile
from pathlib import Path

import pytest
from pytest import approx

from hrrd.gpu.drivers.amd.gpu_metrics import decode
from tests.gpu.amd import FIRST, RX_7800_XT, SECOND_GPU, add_card, add_rocm_process, mi300
from tests.gpu.simulation import MS, share
from tests.gpu.trees import Host, fdinfo, write
from tests.support import NOBODY, as_user


def test_a_published_radeon(host, simulate):
    others = {"max_link_speed": "16.0 GT/s PCIe", "max_link_width": 16, "mem_busy_percent": 7}
    others |= {"mem_info_vram_used": 1 << 30, "mem_info_vram_total": 16 << 30}
    device = add_card(host, FIRST, RX_7800_XT | others)
    run = simulate().run(2)
    assert run.figures() == approx(
        {
            "engine_busy gpu": 0.02e9,
            "group_active ALL": 0.02e9,
            "resolution gpu percentage": 2e9,
            "frequency actual": 2011,
            "frequency_limit max": 2254,
            "memory_frequency actual": 456,
            "memory_frequency max": 1218,
            "memory_used vram": 1 << 30,
            "memory_total vram": 16 << 30,
            "memory_active time": 0.07e9,
            "power": 32e6,
            "power_limit card": 236e6,
            "temperature edge": 24_000,
            "temperature junction": 31_000,
            "temperature mem": 48_000,
            "throttled any": 0,
            "throttle_time any": 0,
            **{f"pcie_speed {kind}": 16_000 for kind in ("actual", "max")},
            **{f"pcie_width {kind}": 16 for kind in ("actual", "max")},
        }
    )
    ppt0, temp_hotspot = 0, 36  # SMU_THROTTLER_ bits
    write(device / "gpu_metrics", RX_7800_XT["gpu_metrics"][:112] + struct.pack("<Q", 1 << ppt0 | 1 << temp_hotspot))
    throttled = {name: value for name, value in run.run(2).figures().items() if name.startswith("throttled")}
    assert throttled == {"throttled any": 1, "throttled power_cap": 1, "throttled thermal": 1}
    assert run.problems() == {}


@pytest.mark.parametrize("minor", range(4, 10))
def test_every_version_of_an_instincts_table(host, simulate, minor):
    device = add_card(host, FIRST, {"gpu_busy_percent": 1, "ras/umc_err_count": "ue: 0\nce: 12\nde: 0"})
    run = simulate(hardware=lambda elapsed_ns: write(device / "gpu_metrics", mi300(minor, elapsed_ns))).run(1)
    write(device / "ras/umc_err_count", "ue: 1\nce: 12\nde: 2")
    expected = {
        "engine_busy gpu": 0.75e9,
        "group_active ALL": 0.75e9,
        "resolution gpu counter": 0.1e9,
        "memory_active bandwidth": 0.3e9,
        "energy card": 600e6,
        "pcie_traffic both": 1e9,
        "fabric_traffic rx": 7e6 * 1024,
        "fabric_traffic tx": 14e6 * 1024,
        "errors pcie_replay correctable": 1,
        "earlier_errors pcie_replay correctable": 4,
        "errors umc correctable": 0,
        "errors umc uncorrectable": 1,
        "errors umc deferred": 2,
        "earlier_errors umc correctable": 12,
    }
    if minor >= 6:
        for reason, part in (("any", 0.25), ("power_cap", 0.25), ("socket_thermal", 0.1), ("prochot", 0)):
            expected |= {f"throttle_time {reason}": part * 1e9, f"throttled {reason}": int(part > 0)}
    if minor >= 7:
        expected |= {"fabric_links up": 6, "fabric_links down": 1}
    assert run.run(4).figures() == approx(expected, rel=0.001)
    assert run.gpu.engines[0].usage.observed_ns == 4900 * MS and not run.gpu.engines[0].engine.sampled
    assert run.problems() == {}


def test_an_mi200_has_its_counter_in_version_1_3():
    raw = bytearray(RX_7800_XT["gpu_metrics"])
    raw[80:88] = struct.pack("<II", 123, 45)
    table = decode(bytes(raw))
    assert (table["gfx_activity_acc"].values, table["mem_activity_acc"].values) == ([123], [45])
    assert "gfx_activity_acc" not in decode(RX_7800_XT["gpu_metrics"])


@pytest.mark.parametrize("minor", [6, 9])
@pytest.mark.parametrize(("mode", "percents"), [("DPX", [100, 50]), ("CPX", [100, 100, 100, 100, 20, 20, 80, 80])])
def test_each_partition_has_its_own_figure_and_processes(host, simulate, minor, mode, percents):
    device = add_card(host, FIRST, {"current_compute_partition": mode}, len(percents))
    add_rocm_process(host, 5, {FIRST: 1 << 30}, partition=1)
    run = simulate(5, hardware=lambda ns: write(device / "gpu_metrics", mi300(minor, ns, len(percents)))).run(3)
    assert [100 * share(run.of(5, "gpu_engine_busy", tile=n)) for n in range(len(percents))] == approx(percents)
    assert [client.tile for client in run.gpu.clients if client.client_id is None] == [1]


@pytest.mark.parametrize(
    ("raw", "state", "words"),
    [
        (struct.pack("<HBB", 120, 1, 10) + bytes(116), "absent", "has 1.10"),
        (struct.pack("<HBB", 120, 2, 1) + bytes(116), "absent", "has 2.1"),
        (struct.pack("<HBB", 400, 1, 5) + bytes(396), "absent", "1.5 has 400 bytes"),
        (mi300(6, 0)[:200], "failed", "cut short at 200"),
        (struct.pack("<HBBI", 16, 1, 9, 2**31) + b"\xff" * 8, "failed", "damaged"),
        (b"", "failed", "cut short"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_table_that_is_not_known_is_refused_and_the_percentage_stands_in(host, simulate, raw, state, words):
    add_card(host, FIRST, {"gpu_metrics": raw, "gpu_busy_percent": 40})
    run = simulate().run(2)
    [(found, reason)] = run.problems().values()
    assert found == state and words in reason
    assert run.figures()["engine_busy gpu"] == approx(0.4e9)


def test_a_reset_of_the_firmware_costs_one_reading(host, simulate):
    device = add_card(host, FIRST, {})
    run = simulate(5, hardware=lambda ns: write(device / "gpu_metrics", mi300(6, 5 * 10**9 + ns % (3 * 10**9)))).run(5)
    run.monitor.unwatch(5)
    assert run.gpu.engines[0].usage == (0.75 * 4800 * MS, 4800 * MS)
    assert run.figures()["energy card"] == approx(600e6, rel=0.001)


def test_rocms_memory_is_counted_once_and_its_copies_are_timed(host, simulate):
    add_card(host, FIRST, {"gpu_busy_percent": 75})
    add_rocm_process(host, 5, {FIRST: 3 << 30})
    add_rocm_process(host, 6, {FIRST: 0})
    sdma = host.sys / "class/kfd/kfd/proc/5/sdma_1930"
    run = simulate(5, 6, hardware=lambda elapsed_ns: write(sdma, elapsed_ns // 10_000)).run(5)
    memory = {s.labels[1][1]: total.value for s, total in run.gpu.process_totals[5].items() if s.kind == "gauge"}
    assert memory == {"kfd-vram": 3 << 30, "vram": 0, "gtt": 12 << 10, "cpu": 0}
    assert share(run.of(5, "gpu_process_busy", engine_class="kfd-sdma")) == approx(0.1)
    assert [client.pid for client in run.gpu.clients if client.client_id is None] == [5]


def test_the_fdinfo_of_a_client_without_engine_time_is_read_seldom(host, simulate):
    for address in (FIRST, SECOND_GPU):
        add_card(host, address, {"gpu_busy_percent": 75})
    add_rocm_process(host, 5, {FIRST: 1 << 30, SECOND_GPU: 0})
    run = simulate(5).run(30)
    before = run.gpu.call_costs["fdinfo"].calls
    assert run.run(60).gpu.call_costs["fdinfo"].calls - before == 12
    host.set_fd(5, 3, fdinfo(FIRST, 53, "amdgpu", engine_gfx="600 ns"))
    before = run.run(5).gpu.call_costs["fdinfo"].calls
    assert run.run(1).gpu.call_costs["fdinfo"].calls - before == 10


def test_a_card_that_is_held_but_unused_is_let_go_in_the_end(host, simulate):
    add_card(host, FIRST, {"gpu_busy_percent": 0, "power/control": "auto", "power/runtime_status": "active"})
    host.set_fd(5, 3, fdinfo(FIRST, 1, "amdgpu"))
    run = simulate(5, interval_s=1).run(590)
    assert run.gpu.engines[0].usage.observed_ns == 589 * 10**9
    assert run.run(100).gpu.engines[0].usage.observed_ns < 610 * 10**9


def test_rocm_pids_are_not_trusted_in_another_pid_namespace(host, simulate):
    add_card(host, FIRST, {"gpu_busy_percent": 75})
    add_rocm_process(host, 5, {FIRST: 1 << 30})
    host.enter_pid_namespace()
    run = simulate(5).run(2)
    assert [client.memory["vram"] for client in run.gpu.clients] == [{"resident": 1 << 30}]
    assert "pid namespace" in run.problems()[f"gpu:{FIRST}:processes"][1] and not run.monitor.named_pids()


def test_a_topology_that_the_cgroup_hides_is_reported():
    prefix = as_user(NOBODY)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        host = Host(Path(folder))
        add_card(host, FIRST, {"gpu_busy_percent": 75})
        for file in (host.sys / "class/kfd/kfd/topology/nodes/1930").iterdir():
            file.chmod(0o600)
        sources = {source["source"]: source for source in host.engines(prefix=prefix)["sources"]}
    assert "render node" in sources[f"gpu:{FIRST}:processes"]["reason"]


def test_pids_are_named_without_the_topology(host, simulate):
    host.add_card(FIRST, "amdgpu", {"device/gpu_busy_percent": 75})
    add_rocm_process(host, 5, {FIRST: 1 << 30})
    assert simulate().run(1).monitor.named_pids() == {5}
