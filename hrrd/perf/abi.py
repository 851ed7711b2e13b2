"""The structures and constants of linux/perf_event.h. A test compares them with the system's headers."""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from enum import IntEnum, IntFlag
from typing import Any

SYSCALL_NUMBERS = {"x86_64": 298, "aarch64": 241}


class EventType(IntEnum):
    """What `perf_event_attr.type` can be: enum perf_type_id."""

    HARDWARE = 0
    SOFTWARE = 1
    TRACEPOINT = 2
    HW_CACHE = 3
    RAW = 4
    BREAKPOINT = 5


PMU_TYPE_SHIFT = 32


class Hardware(IntEnum):
    """The generalised hardware events: enum perf_hw_id."""

    CPU_CYCLES = 0
    INSTRUCTIONS = 1
    CACHE_REFERENCES = 2
    CACHE_MISSES = 3
    BRANCH_INSTRUCTIONS = 4
    BRANCH_MISSES = 5
    BUS_CYCLES = 6
    STALLED_CYCLES_FRONTEND = 7
    STALLED_CYCLES_BACKEND = 8
    REF_CPU_CYCLES = 9


class Cache(IntEnum):
    """The caches of cache events: enum perf_hw_cache_id."""

    L1D = 0
    L1I = 1
    LL = 2
    DTLB = 3
    ITLB = 4
    BPU = 5
    NODE = 6


class CacheOp(IntEnum):
    """The operations of cache events: enum perf_hw_cache_op_id."""

    READ = 0
    WRITE = 1
    PREFETCH = 2


class CacheResult(IntEnum):
    """The results of cache events: enum perf_hw_cache_op_result_id."""

    ACCESS = 0
    MISS = 1


class Software(IntEnum):
    """The events that the kernel counts by itself: enum perf_sw_ids."""

    CPU_CLOCK = 0
    TASK_CLOCK = 1
    PAGE_FAULTS = 2
    CONTEXT_SWITCHES = 3
    CPU_MIGRATIONS = 4
    PAGE_FAULTS_MIN = 5
    PAGE_FAULTS_MAJ = 6
    ALIGNMENT_FAULTS = 7
    EMULATION_FAULTS = 8
    DUMMY = 9
    BPF_OUTPUT = 10
    CGROUP_SWITCHES = 11


class Breakpoint(IntFlag):
    """The accesses that trigger a breakpoint. `bp_type`, from linux/hw_breakpoint.h."""

    R = 1
    W = 2
    X = 4


class SampleType(IntFlag):
    """The fields that a sample can have: enum perf_event_sample_format."""

    IP = 1 << 0
    TID = 1 << 1
    TIME = 1 << 2
    ADDR = 1 << 3
    READ = 1 << 4
    CALLCHAIN = 1 << 5
    ID = 1 << 6
    CPU = 1 << 7
    PERIOD = 1 << 8
    STREAM_ID = 1 << 9
    RAW = 1 << 10
    BRANCH_STACK = 1 << 11
    REGS_USER = 1 << 12
    STACK_USER = 1 << 13
    WEIGHT = 1 << 14
    DATA_SRC = 1 << 15
    IDENTIFIER = 1 << 16
    TRANSACTION = 1 << 17
    REGS_INTR = 1 << 18
    PHYS_ADDR = 1 << 19
    AUX = 1 << 20
    CGROUP = 1 << 21
    DATA_PAGE_SIZE = 1 << 22
    CODE_PAGE_SIZE = 1 << 23
    WEIGHT_STRUCT = 1 << 24


class BranchSampleType(IntFlag):
    """The bits of `branch_sample_type` that change a sample's layout."""

    HW_INDEX = 1 << 17
    COUNTERS = 1 << 19


class ReadFormat(IntFlag):
    """The fields that reading an event can give: enum perf_event_read_format."""

    TOTAL_TIME_ENABLED = 1 << 0
    TOTAL_TIME_RUNNING = 1 << 1
    ID = 1 << 2
    GROUP = 1 << 3
    LOST = 1 << 4


class RecordType(IntEnum):
    """The kinds of record in a ring: enum perf_event_type."""

    MMAP = 1
    LOST = 2
    COMM = 3
    EXIT = 4
    THROTTLE = 5
    UNTHROTTLE = 6
    FORK = 7
    READ = 8
    SAMPLE = 9
    MMAP2 = 10
    AUX = 11
    ITRACE_START = 12
    LOST_SAMPLES = 13
    SWITCH = 14
    SWITCH_CPU_WIDE = 15
    NAMESPACES = 16
    KSYMBOL = 17
    BPF_EVENT = 18
    CGROUP = 19
    TEXT_POKE = 20
    AUX_OUTPUT_HW_ID = 21


class Misc(IntEnum):
    """A record header's `misc` field. What bits 13 and 14 mean depends on the record's type."""

    CPUMODE_MASK = 7
    KERNEL = 1
    USER = 2
    COMM_EXEC = 1 << 13
    SWITCH_OUT = 1 << 13
    SWITCH_OUT_PREEMPT = 1 << 14
    MMAP_BUILD_ID = 1 << 14


class Context(IntEnum):
    """Markers inside a callchain. Every entry from MAX upward is one, not an address."""

    HV = 2**64 - 32
    KERNEL = 2**64 - 128
    USER = 2**64 - 512
    GUEST = 2**64 - 2048
    GUEST_KERNEL = 2**64 - 2176
    GUEST_USER = 2**64 - 2560
    MAX = 2**64 - 4095


class OpenFlag(IntFlag):
    """The flags of perf_event_open: PERF_FLAG_*."""

    FD_NO_GROUP = 1 << 0
    FD_OUTPUT = 1 << 1
    PID_CGROUP = 1 << 2
    FD_CLOEXEC = 1 << 3


class Ioctl(IntEnum):
    """The requests that an event's descriptor takes: PERF_EVENT_IOC_*."""

    ENABLE = 0x2400
    DISABLE = 0x2401
    REFRESH = 0x2402
    RESET = 0x2403
    PERIOD = 0x40082404
    SET_OUTPUT = 0x2405
    SET_FILTER = 0x40082406
    ID = 0x80082407
    SET_BPF = 0x40042408
    PAUSE_OUTPUT = 0x40042409
    QUERY_BPF = 0xC008240A
    MODIFY_ATTRIBUTES = 0x4008240B


IOC_FLAG_GROUP = 1


def _bits(names: str) -> list[tuple[str, Any, int]]:
    """Consecutive bit fields of one 64-bit word, each written as `name` or `name:width`."""
    parts = (name.partition(":") for name in names.split())
    return [(name, c_uint64, int(width or 1)) for name, _, width in parts]


def _union(**members: Any) -> type[ctypes.Union]:
    return type("Union", (ctypes.Union,), {"_fields_": list(members.items())})


class Attr(ctypes.Structure):
    """The description of an event that perf_event_open takes: struct perf_event_attr.

        Fields are set by keyword; `size` is filled in.

    An older kernel accepts the structure as long as the fields that it does not know are zero.
    """

    _anonymous_ = ("_period", "_wakeup", "_config1", "_config2")
    _fields_ = (
        ("type", c_uint32),
        ("size", c_uint32),
        ("config", c_uint64),
        ("_period", _union(sample_period=c_uint64, sample_freq=c_uint64)),
        ("sample_type", c_uint64),
        ("read_format", c_uint64),
        *_bits(
            """disabled inherit pinned exclusive exclude_user exclude_kernel exclude_hv exclude_idle mmap comm
            freq inherit_stat enable_on_exec task watermark precise_ip:2 mmap_data sample_id_all exclude_host
            exclude_guest exclude_callchain_kernel exclude_callchain_user mmap2 comm_exec use_clockid
            context_switch write_backward namespaces ksymbol bpf_event aux_output cgroup text_poke build_id
            inherit_thread remove_on_exec sigtrap _reserved_1:26"""
        ),
        ("_wakeup", _union(wakeup_events=c_uint32, wakeup_watermark=c_uint32)),
        ("bp_type", c_uint32),
        ("_config1", _union(bp_addr=c_uint64, kprobe_func=c_uint64, uprobe_path=c_uint64, config1=c_uint64)),
        ("_config2", _union(bp_len=c_uint64, kprobe_addr=c_uint64, probe_offset=c_uint64, config2=c_uint64)),
        ("branch_sample_type", c_uint64),
        ("sample_regs_user", c_uint64),
        ("sample_stack_user", c_uint32),
        ("clockid", c_int32),
        ("sample_regs_intr", c_uint64),
        ("aux_watermark", c_uint32),
        ("sample_max_stack", c_uint16),
        ("_reserved_2", c_uint16),
        ("aux_sample_size", c_uint32),
        ("aux_action", c_uint32),
        ("sig_data", c_uint64),
        ("config3", c_uint64),
    )

    def __init__(self, **fields: int) -> None:
        super().__init__(size=ctypes.sizeof(Attr))
        self._update(fields)

    def replace(self, **fields: int) -> Attr:
        """A copy with some fields changed."""
        copy = Attr.from_buffer_copy(self)
        copy._update(fields)
        return copy

    def _update(self, fields: dict[str, int]) -> None:
        for name, value in fields.items():
            if not hasattr(Attr, name):  # ctypes would keep a misspelt field as a plain attribute
                raise TypeError(f"perf_event_attr has no field {name!r}")
            setattr(self, name, value)


class ControlPage(ctypes.Structure):
    """struct perf_event_mmap_page, the first page of a ring."""

    _fields_ = (
        ("version", c_uint32),
        ("compat_version", c_uint32),
        ("lock", c_uint32),
        ("index", c_uint32),
        ("offset", c_int64),
        ("time_enabled", c_uint64),
        ("time_running", c_uint64),
        ("capabilities", c_uint64),
        ("pmc_width", c_uint16),
        ("time_shift", c_uint16),
        ("time_mult", c_uint32),
        ("time_offset", c_uint64),
        ("time_zero", c_uint64),
        ("size", c_uint32),
        ("_reserved_1", c_uint32),
        ("time_cycles", c_uint64),
        ("time_mask", c_uint64),
        ("_reserved", c_uint8 * (116 * 8)),
        ("data_head", c_uint64),
        ("data_tail", c_uint64),
        ("data_offset", c_uint64),
        ("data_size", c_uint64),
        ("aux_head", c_uint64),
        ("aux_tail", c_uint64),
        ("aux_offset", c_uint64),
        ("aux_size", c_uint64),
    )


class RecordHeader(ctypes.Structure):
    """What every record in a ring starts with: struct perf_event_header."""

    _fields_ = (("type", c_uint32), ("misc", c_uint16), ("size", c_uint16))
