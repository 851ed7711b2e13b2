"""AMD GPUs as folders of files, with `gpu_metrics` laid out as in Linux 7.2's kgd_pp_interface.h."""

import ctypes
import struct
from ctypes import c_uint16 as u16
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64

from tests.gpu.trees import fdinfo, write

FIRST, SECOND_GPU = "0000:c1:00.0", "0000:c2:00.0"
# The files of a Radeon RX 7800 XT, from LACT's snapshots (MIT licence; tests/snapshots/amd/rx7800xt at 238e315).
RX_7800_XT = {
    "gpu_metrics": struct.pack(
        "<60H",
        *(120, 769, 24, 31, 48, 34, 32, 34, 24, 0, 0, 32, 0, 0, 0, 0, 2612, 29192, 676, 0, 2011, 65535, 909, 25, 25),
        *(25, 25, 2011, 750, 456, 25, 25, 25, 25, 0, 0, 868, 16, 160, *[65535] * 13, 768, 985, 704, 65535, 0, 0, 0, 0),
    ),
    "gpu_busy_percent": 2,
    "current_link_speed": "16.0 GT/s PCIe",
    "current_link_width": 16,
    "pp_dpm_mclk": "0: 96Mhz \n1: 456Mhz *\n2: 772Mhz \n3: 1218Mhz ",
    "pp_dpm_sclk": "0: 500Mhz\n1: 77Mhz *\n2: 2254Mhz",
    "hwmon/hwmon4/freq1_input": 2011000000,
    "hwmon/hwmon4/freq2_input": 456000000,
    "hwmon/hwmon4/power1_average": 32000000,
    "hwmon/hwmon4/power1_cap": 236000000,
    "hwmon/hwmon4/temp1_input": 24000,
    "hwmon/hwmon4/temp1_label": "edge",
    "hwmon/hwmon4/temp2_input": 31000,
    "hwmon/hwmon4/temp2_label": "junction",
    "hwmon/hwmon4/temp3_input": 48000,
    "hwmon/hwmon4/temp3_label": "mem",
}
_RESIDENCIES = [f"{name}_residency_acc" for name in ("prochot", "ppt", "socket_thm", "vr_thm", "hbm_thm")]


def _structure(fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": [(f[0], f[1]) for f in fields if f[2:] != (False,)]})


def _instinct_structure(minor):
    """Versions 1.4 to 1.8. A field with a third item is there only if that is true."""
    partition = _structure(
        [
            ("gfx_busy_inst", u32 * 8),
            ("jpeg_busy", u16 * (40 if minor == 8 else 32)),
            ("vcn_busy", u16 * 4),
            ("gfx_busy_acc", u64 * 8),
            ("gfx_below_host_limit_acc", u64 * 8, minor >= 7),
            ("three_more_limits", u64 * 24, minor == 8),
        ]
    )
    return _structure(
        [
            ("header", u16 * 2),
            ("temperatures_power_and_activity", u16 * 6),
            ("vcn_activity", u16 * 4, minor <= 5),
            ("jpeg_activity", u16 * 32, minor == 5),
            ("mem_max_bandwidth", u64, minor >= 7),
            ("energy_accumulator", u64),
            ("system_clock_counter", u64),
            ("throttle_status", u32, minor <= 5),
            *((name, u32, minor >= 6) for name in ["accumulation_counter", *_RESIDENCIES]),
            ("gfxclk_lock_status", u32),
            ("link_widths_and_speeds", u16 * 4),
            ("gfx_activity_acc", u32),
            ("mem_activity_acc", u32),
            *((f"pcie_{name}", u64) for name in ("bandwidth_acc", "bandwidth_inst", "l0_to_recov_count_acc")),
            *((f"pcie_{name}", u64) for name in ("replay_count_acc", "replay_rover_count_acc")),
            ("pcie_naks", u32 * 2, minor >= 5),
            ("xgmi_read_data_acc", u64 * 8),
            ("xgmi_write_data_acc", u64 * 8),
            ("xgmi_link_status", u16 * 8, minor >= 7),
            ("padding", u16, minor >= 7),
            ("firmware_timestamp", u64),
            ("current_clocks", u16 * (8 + 4 + 4 + 4 + 1)),
            ("num_partition", u16),
            ("xcp_stats", partition * 8, minor >= 6),
            ("pcie_lc_perf_other_end_recovery", u32, minor >= 6),
        ]
    )


# Version 1.9: each field's amdgpu_metrics_attr_id and its type's struct code.
_ATTRIBUTES = {
    "temperature_hotspot": (0, "H"),
    "energy_accumulator": (7, "Q"),
    "system_clock_counter": (8, "Q"),
    "accumulation_counter": (9, "Q"),
    **{name: (10 + place, "Q") for place, name in enumerate(_RESIDENCIES)},
    "gfx_activity_acc": (20, "I"),
    "mem_activity_acc": (21, "I"),
    "pcie_bandwidth_acc": (22, "Q"),
    "pcie_replay_count_acc": (25, "Q"),
    "xgmi_read_data_acc": (29, "Q"),
    "xgmi_write_data_acc": (30, "Q"),
    "xgmi_link_status": (31, "H"),
    "gfx_busy_acc": (43, "Q"),
}
_STRUCTURES = {minor: _instinct_structure(minor) for minor in range(4, 9)}


def instinct_metrics(minor, partitions=1, **values):
    """What is not given stays filled with ones, as the driver leaves it. `gfx_busy_acc` has a number for each die."""
    if minor == 9:
        body = b""
        for name, (number, code) in _ATTRIBUTES.items():
            given = values.get(name, -1)
            numbers = [n % 256 ** struct.calcsize(code) for n in (given if isinstance(given, list) else [given])]
            encoding = 2 * "BHIQ".index(code) << 20 | number << 10 | len(numbers)
            body += struct.pack(f"<Q{len(numbers)}{code}", encoding, *numbers)
        return struct.pack("<HBBI", 8 + len(body), 1, 9, len(_ATTRIBUTES)) + body
    structure = _STRUCTURES[minor]
    table = structure.from_buffer_copy(b"\xff" * ctypes.sizeof(structure))
    table.header[:] = ctypes.sizeof(structure), 1 | minor << 8
    for name, value in values.items():
        if name == "gfx_busy_acc" and minor >= 6:
            for die, count in enumerate(value):
                partition, within = divmod(die, len(value) // partitions)
                table.xcp_stats[partition].gfx_busy_acc[within] = count
        elif isinstance(value, list) and hasattr(table, name):
            getattr(table, name)[: len(value)] = value
        elif hasattr(table, name):
            setattr(table, name, value)
    return bytes(table)


def mi300(minor, elapsed_ns, partitions=1):
    """The table of a GPU that is 75% busy. Its 32-bit counts wrap in the second second."""
    ticks = elapsed_ns // 10**6
    return instinct_metrics(
        minor,
        partitions,
        system_clock_counter=10**12 + elapsed_ns,
        accumulation_counter=(ticks - 1550) % 2**32,
        gfx_activity_acc=(ticks * 75 - 100_000) % 2**32,
        mem_activity_acc=ticks * 30,
        energy_accumulator=2**40 + ticks * 600 * 2**16 // 1000,
        ppt_residency_acc=ticks // 4,
        socket_thm_residency_acc=ticks // 10,
        prochot_residency_acc=0,
        pcie_bandwidth_acc=10**11 + ticks * 8000,
        pcie_replay_count_acc=4 + (ticks > 2000),
        xgmi_read_data_acc=[0, *[ticks * 1000] * 7],
        xgmi_write_data_acc=[0, *[ticks * 2000] * 7],
        xgmi_link_status=[0xFFFF, 1, 1, 1, 1, 1, 1, 0],
        gfx_busy_acc=[ticks * percent for percent in (100, 100, 100, 100, 20, 20, 80, 80)],
    )


def add_card(host, address, files, partitions=1):
    """Gives the device's folder. amdkfd knows it as the bus number times 10, plus the partition."""
    bus = int(address[5:7], 16)
    for partition in range(partitions):
        node = host.sys / f"class/kfd/kfd/topology/nodes/{bus * 10 + partition}"
        write(node / "gpu_id", bus * 10 + partition)
        write(node / "properties", f"cpu_cores_count 0\nlocation_id {bus << 8 | partition}\ndomain 0")
    write(host.sys / "class/kfd/kfd/topology/nodes/0/gpu_id", 0)
    write(host.sys / "class/kfd/kfd/topology/nodes/0/properties", "cpu_cores_count 64\nlocation_id 0\ndomain 0")
    return host.add_card(address, "amdgpu", {f"device/{name}": text for name, text in files.items()}) / "device"


def add_rocm_process(host, pid, vram, partition=0):
    """`vram` has bytes by GPU. Each GPU that ROCm can see gets a client, with a few pages of GTT and no engine time."""
    for fd, (address, size) in enumerate(vram.items(), 3):
        keys = {"memory_vram": f"{size >> 10} KiB", "memory_gtt": "12 KiB", "memory_cpu": "0 KiB"}
        host.set_fd(pid, fd, fdinfo(address, pid * 10 + fd, "amdgpu", **keys))
        gpu_id = int(address[5:7], 16) * 10 + partition
        write(host.sys / f"class/kfd/kfd/proc/{pid}/vram_{gpu_id}", size)
        write(host.sys / f"class/kfd/kfd/proc/{pid}/sdma_{gpu_id}", 0)
