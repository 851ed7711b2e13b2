"""Compares our ABI with what a C compiler makes of the system's header."""

import ctypes
import os
import re
import subprocess

from hrrd.perf import abi
from tests.support import require_program

PREFIXES = {
    abi.EventType: "PERF_TYPE_",
    abi.Hardware: "PERF_COUNT_HW_",
    abi.Cache: "PERF_COUNT_HW_CACHE_",
    abi.CacheOp: "PERF_COUNT_HW_CACHE_OP_",
    abi.CacheResult: "PERF_COUNT_HW_CACHE_RESULT_",
    abi.Software: "PERF_COUNT_SW_",
    abi.Breakpoint: "HW_BREAKPOINT_",
    abi.SampleType: "PERF_SAMPLE_",
    abi.BranchSampleType: "PERF_SAMPLE_BRANCH_",
    abi.ReadFormat: "PERF_FORMAT_",
    abi.RecordType: "PERF_RECORD_",
    abi.Misc: "PERF_RECORD_MISC_",
    abi.Context: "PERF_CONTEXT_",
    abi.OpenFlag: "PERF_FLAG_",
    abi.Ioctl: "PERF_EVENT_IOC_",
}
STRUCTURES = {
    abi.Attr: "perf_event_attr",
    abi.ControlPage: "perf_event_mmap_page",
    abi.RecordHeader: "perf_event_header",
}
# What a distribution's header may be too old for.
RECENT = {"config3", "aux_action", "PERF_SAMPLE_BRANCH_COUNTERS", "PERF_FORMAT_LOST"}
HEADERS = ("linux/hw_breakpoint.h", "linux/perf_event.h", "stddef.h", "stdio.h", "sys/syscall.h")
INCLUDES = "".join(f"#include <{header}>\n" for header in HEADERS)


def fields(structure):
    for name, kind, *width in structure._fields_:
        if issubclass(kind, ctypes.Union):
            yield from fields(kind)
        elif not name.startswith("_"):
            yield name, width[0] if width else None


def test_every_enumeration_is_compared():
    enumerations = {value for value in vars(abi).values() if hasattr(value, "__members__") and value.__members__}
    assert enumerations == set(PREFIXES)


def test_sizes_offsets_and_constants_match_the_header(tmp_path):
    cc = require_program("cc")
    header = subprocess.run([cc, "-E", "-dD", "-"], input=INCLUDES, capture_output=True, text=True, check=True).stdout
    missing = RECENT - set(re.findall(r"\w+", header))
    expected = {
        "PERF_PMU_TYPE_SHIFT": abi.PMU_TYPE_SHIFT,
        "PERF_IOC_FLAG_GROUP": abi.IOC_FLAG_GROUP,
        "SYS_perf_event_open": abi.SYSCALL_NUMBERS[os.uname().machine],
    }
    for enumeration, prefix in PREFIXES.items():
        expected |= {
            prefix + name: int(m) for name, m in enumeration.__members__.items() if prefix + name not in missing
        }
    for structure, c_name in STRUCTURES.items():
        for name, width in fields(structure):
            if name in missing:
                continue
            if width:
                word = int.from_bytes(bytes(structure(**{name: 2**width - 1}))[40:48], "little")
                expected[
                    f"((union {{ struct {c_name} a; __u64 w[6]; }}){{.a = {{.{name} = {2**width - 1}}}}}).w[5]"
                ] = word
            else:
                expected[f"offsetof(struct {c_name}, {name})"] = getattr(structure, name).offset
                expected[f"sizeof(((struct {c_name} *)0)->{name})"] = getattr(structure, name).size
        if structure is not abi.Attr:
            expected[f"sizeof(struct {c_name})"] = ctypes.sizeof(structure)
    if "config3" in missing:
        expected["sizeof(struct perf_event_attr)"] = abi.Attr.config3.offset
    else:
        expected["PERF_ATTR_SIZE_VER8"] = ctypes.sizeof(abi.Attr)

    prints = "".join(f'printf("%llu\\n", (unsigned long long)({expression}));\n' for expression in expected)
    (tmp_path / "abi.c").write_text(f"{INCLUDES}int main(void) {{\n{prints}}}\n")
    subprocess.run([cc, tmp_path / "abi.c", "-o", tmp_path / "abi"], check=True)
    printed = subprocess.run([tmp_path / "abi"], capture_output=True, text=True, check=True).stdout.split()
    assert len(expected) > 250
    assert dict(zip(expected, map(int, printed), strict=True)) == expected
