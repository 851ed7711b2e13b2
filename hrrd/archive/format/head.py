"""The record that opens every segment: whose data follows, how it was measured, and on which clock."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from hrrd import __version__
from hrrd.archive.format.body import (
    MAX_COLUMNS,
    Fields,
    Load,
    MalformedError,
    checked,
    checked_pairs,
    checked_rows,
    unpack,
)
from hrrd.archive.format.framing import Kind, Scan
from hrrd.records import CaptureInfo, CounterInfo, Ownership, ProcessId, ProcessInfo, SourceStatus

_MAX_HEADS_TRIED = 4
MAX_LABELS = 256


def wall_offset_ns() -> int:
    """What to add to CLOCK_MONOTONIC, at present, to get the time since the epoch."""
    return time.time_ns() - time.monotonic_ns()


def process_to_json(process: ProcessInfo) -> dict[str, Any]:
    """Without the pids, and with labels as pairs: HRR's manifest reader is misled by a nested "pid" key."""
    return {
        "boot_id": process.id.boot_id,
        "start_ticks": process.id.start_ticks,
        "host": process.host,
        "comm": process.comm,
        "script": process.script,
        "uid": process.uid,
        "workload": process.workload,
        "labels": sorted(process.labels.items())[:MAX_LABELS],
        "hrr_path": process.hrr_path,
        "command_line": process.command_line,
        "sources": process.sources[:MAX_LABELS],
        "ownership": process.ownership,
    }


_PROCESS = Fields(
    boot_id=str,
    start_ticks=int,
    comm=str,
    uid=(int, None),
    workload=str,
    labels=list,
    hrr_path=(str, None),
    command_line=(str, None),
    sources=list,
)


def process_from_json(pid: Any, parent_pid: Any, rest: dict[str, Any]) -> ProcessInfo:
    boot_id, start_ticks, comm, uid, workload, labels, hrr_path, command_line, sources = _PROCESS(rest)
    if len(labels) > MAX_LABELS or len(sources) > MAX_LABELS:
        raise MalformedError("a process has too many labels or sources")
    statuses = tuple(SourceStatus(*row) for row in checked_rows(sources, str, str, str)) if sources else ()
    who, parent = ProcessId(boot_id, checked(pid, int), start_ticks), checked(parent_pid, int)
    host, script = (checked(rest.get(key), str, None) for key in ("host", "script"))
    ownership = None
    if rest.get("ownership") is not None:
        [ownership] = (Ownership(*row) for row in checked_rows([rest["ownership"]], (int, None), int, bool))
    later = (host, script, ownership)
    return ProcessInfo(
        who, parent, comm, uid, workload, checked_pairs(labels), hrr_path, command_line, statuses, *later
    )


@dataclass(frozen=True)
class Head:
    """Says which process a segment is of, and how it was captured."""

    process: ProcessInfo
    capture: CaptureInfo
    wall_offset_ns: int

    def to_json(self) -> dict[str, Any]:
        return {
            "writer": f"hrrd {__version__}",
            "pid": self.process.id.pid,
            "parent_pid": self.process.parent_pid,
            **process_to_json(self.process),
            "wall_offset_ns": self.wall_offset_ns,
            **vars(self.capture),
            "counters": [vars(counter) for counter in self.capture.counters],
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Head:
        counters = [checked(counter, dict) for counter in checked(document.get("counters"), list)]
        if not 0 < len(counters) <= MAX_COLUMNS:
            raise MalformedError("a segment has no counters, or too many")
        absent = checked(document.get("absent_counters"), dict)
        flags = ("is_time", "user_only", "multiplexable")
        capture = CaptureInfo(
            strategy=checked(document.get("strategy"), str),
            counters=tuple(
                CounterInfo(checked(c.get("name"), str), *(checked(c.get(flag), bool) for flag in flags))
                for c in counters
            ),
            stacks=checked(document.get("stacks"), str),
            frequency_hz=checked(document.get("frequency_hz"), int, None),
            period=checked(document.get("period"), int, None),
            absent_counters={checked(name, str): checked(reason, str) for name, reason in absent.items()},
        )
        process = process_from_json(document.get("pid"), document.get("parent_pid"), document)
        return cls(process, capture, checked(document.get("wall_offset_ns"), int))

    @classmethod
    def find(cls, scan: Scan) -> Head | None:
        """A segment's last good head. It is written again when the process changes its name."""
        for packet in [packet for packet in reversed(scan.packets) if packet.kind == Kind.HEAD][:_MAX_HEADS_TRIED]:
            try:
                return cls.from_json(unpack(packet, Load())[0])
            except MalformedError as error:
                scan.damage.append(str(error))
        return None
