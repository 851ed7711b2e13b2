"""Decodes amdgpu's binary file `gpu_metrics` (kgd_pp_interface.h). Bytes in, named numbers out."""

from __future__ import annotations

import struct
from typing import NamedTuple

from hrrd.gpu.drivers.sensors import NotOfferedError


class Metric(NamedTuple):
    """The values of one field, without those that the firmware left unfilled, and the width at which they wrap."""

    values: list[int]
    bits: int


Table = dict[str, Metric]

# Each field is its struct code and its name, in the order of the C structure. A dash is a field that is not used.
_RADEON = "10H:- Q:energy_accumulator Q:system_clock_counter 14H:- I:- 4H:- I:gfx_activity_acc I:mem_activity_acc 4H:-"
_CLOCK = "Q:energy_accumulator Q:system_clock_counter"
_RESIDENCIES = (
    "I:accumulation_counter I:prochot_residency_acc I:ppt_residency_acc I:socket_thm_residency_acc "
    "I:vr_thm_residency_acc I:hbm_thm_residency_acc"
)
_ACTIVITY = "I:- 4H:- I:gfx_activity_acc I:mem_activity_acc Q:pcie_bandwidth_acc 2Q:- Q:pcie_replay_count_acc Q:-"
_XGMI = "8Q:xgmi_read_data_acc 8Q:xgmi_write_data_acc"
_LINKS = "8H:xgmi_link_status H:-"
_TAIL = "Q:- 21H:-"


def _partitions(jpeg_engines: int, other_counters: int) -> str:
    return "H:num_partition 0Q:-" + f" 8I:- {jpeg_engines + 4}H:- 8Q:gfx_busy_acc {other_counters}Q:-" * 8 + " I:-"


_LAYOUTS = {
    (1, 1): _RADEON,
    (1, 2): f"{_RADEON} Q:-",
    (1, 3): f"{_RADEON} Q:- 4H:- Q:indep_throttle_status",
    (1, 4): f"10H:- {_CLOCK} I:- {_ACTIVITY} {_XGMI} {_TAIL} H:-",
    (1, 5): f"42H:- {_CLOCK} I:- {_ACTIVITY} 2I:- {_XGMI} {_TAIL} H:-",
    (1, 6): f"6H:- {_CLOCK} {_RESIDENCIES} {_ACTIVITY} 2I:- {_XGMI} {_TAIL} {_partitions(32, 0)}",
    (1, 7): f"6H:- Q:- {_CLOCK} {_RESIDENCIES} {_ACTIVITY} 2I:- {_XGMI} {_LINKS} {_TAIL} {_partitions(32, 8)}",
    (1, 8): f"6H:- Q:- {_CLOCK} {_RESIDENCIES} {_ACTIVITY} 2I:- {_XGMI} {_LINKS} {_TAIL} {_partitions(40, 32)}",
}
# From 1.9 on, each field says what it is: by enum amdgpu_metrics_attr_id and enum amdgpu_metrics_attr_type.
_SELF_DESCRIBING = (1, 9)
_ATTRIBUTES = {
    7: "energy_accumulator",
    8: "system_clock_counter",
    9: "accumulation_counter",
    10: "prochot_residency_acc",
    11: "ppt_residency_acc",
    12: "socket_thm_residency_acc",
    13: "vr_thm_residency_acc",
    14: "hbm_thm_residency_acc",
    20: "gfx_activity_acc",
    21: "mem_activity_acc",
    22: "pcie_bandwidth_acc",
    25: "pcie_replay_count_acc",
    29: "xgmi_read_data_acc",
    30: "xgmi_write_data_acc",
    31: "xgmi_link_status",
    43: "gfx_busy_acc",
}
_ATTRIBUTE_CODES = "BBHHIIQQ"
_HEADER = struct.Struct("<HBB")

_Field = tuple[str, int, struct.Struct]


def _compile(layout: str) -> tuple[int, list[_Field]]:
    """The structure's size, and the name, offset and format of each field that is used."""
    offset, fields = _HEADER.size, []
    for codes, name in (field.split(":") for field in layout.split()):
        offset += -offset % struct.calcsize(codes[-1])
        if name != "-":
            fields.append((name, offset, struct.Struct(f"<{codes}")))
        offset += struct.calcsize(f"<{codes}")
    return offset + -offset % 8, fields


_COMPILED = {version: _compile(layout) for version, layout in _LAYOUTS.items()}


def decode(raw: bytes) -> Table:
    """Raises NotOfferedError for a version or a size that is not known, and ValueError for a damaged table."""
    try:
        size, major, minor = _HEADER.unpack_from(raw)
        if (major, minor) == _SELF_DESCRIBING:
            fields = _described_fields(raw[:size])
        elif (major, minor) in _COMPILED:
            known_size, fields = _COMPILED[major, minor]
            if size != known_size:
                raise NotOfferedError(f"gpu_metrics {major}.{minor} has {size} bytes, not the known {known_size}")
        else:
            raise NotOfferedError(f"hrrd reads gpu_metrics 1.1 to 1.9, and this GPU has {major}.{minor}")
        table: Table = {}
        for name, offset, layout in fields:
            bits = 8 * struct.calcsize(layout.format[-1])
            unfilled = (1 << bits) - 1  # the driver fills a table with ones before it copies in what the firmware has
            if values := [value for value in layout.unpack_from(raw, offset) if value != unfilled]:
                table[name] = Metric(table[name].values + values if name in table else values, bits)
    except (struct.error, IndexError):
        raise ValueError(f"gpu_metrics is damaged, or cut short at {len(raw)} bytes") from None
    return table


def _described_fields(raw: bytes) -> list[_Field]:
    offset, fields = _HEADER.size + 4, []
    for _ in range(struct.unpack_from("<I", raw, _HEADER.size)[0]):
        [encoding] = struct.unpack_from("<Q", raw, offset)
        layout = struct.Struct(f"<{encoding & 0x3FF}{_ATTRIBUTE_CODES[encoding >> 20 & 0xF]}")
        if name := _ATTRIBUTES.get(encoding >> 10 & 0x3FF):
            fields.append((name, offset + 8, layout))
        offset += 8 + layout.size
    return fields
