"""Linux perf_event through ctypes. docs/perf-library.md shows how to use it."""

from hrrd.errors import PerfError
from hrrd.perf.abi import Attr, EventType, ReadFormat, RecordType, SampleType
from hrrd.perf.counts import Count, GroupCount, Scaler
from hrrd.perf.decode import (
    Comm,
    Decoder,
    Exit,
    Fork,
    Lost,
    Mmap,
    Other,
    Read,
    Record,
    Sample,
    Switch,
    Throttle,
)
from hrrd.perf.event import Event, Group
from hrrd.perf.names import EventSpec, breakpoint_event, parse_event
from hrrd.perf.pmu import Pmu
from hrrd.perf.ring import Ring
from hrrd.perf.traps import Trap, take_trap

__all__ = [
    "Attr",
    "Comm",
    "Count",
    "Decoder",
    "Event",
    "EventSpec",
    "EventType",
    "Exit",
    "Fork",
    "Group",
    "GroupCount",
    "Lost",
    "Mmap",
    "Other",
    "PerfError",
    "Pmu",
    "Read",
    "ReadFormat",
    "Record",
    "RecordType",
    "Ring",
    "Sample",
    "SampleType",
    "Scaler",
    "Switch",
    "Throttle",
    "Trap",
    "breakpoint_event",
    "parse_event",
    "take_trap",
]
