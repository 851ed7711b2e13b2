"""What `hrrd archive ls` says of each process."""

from __future__ import annotations

from typing import Literal, TypedDict

from hrrd.analysis.results import End
from hrrd.archive.read.listing import Entry

ArchiveState = Literal["HRR only", "running", "complete", "incomplete"]


class _ListedProcessRequiredKeys(TypedDict):
    """The keys that every ListedProcess has."""

    pid: int
    archive: str
    folder: str
    state: ArchiveState
    complete: bool
    pinned: bool
    comm: str
    labels: dict[str, str]


class ListedProcess(_ListedProcessRequiredKeys, total=False):
    """One row of the listing. The keys here are missing where hrrd has written nothing about the process."""

    parent_pid: int
    host: str | None
    script: str | None
    uid: int | None
    start_ns: int
    end_ns: int
    wall_offset_ns: int
    end: End | None


def state_of(entry: Entry) -> ArchiveState:
    if entry.route is None:
        return "HRR only"
    if entry.is_running:
        return "running"
    return "complete" if entry.summary and entry.summary.complete else "incomplete"


def list_process(entry: Entry) -> ListedProcess:
    state = state_of(entry)
    row: ListedProcess = {
        "pid": entry.pid,
        "archive": entry.root.path,
        "folder": "/".join(entry.route or entry.hrr_route or "."),
        "state": state,
        "complete": state == "complete",
        "pinned": entry.is_pinned,
        "comm": "[unknown]",
        "labels": {},
    }
    if summary := entry.summary:
        row |= {
            "comm": summary.process.comm,
            "script": summary.process.script,
            "parent_pid": summary.process.parent_pid,
            "host": summary.process.host,
            "uid": summary.process.uid,
            "labels": summary.process.labels,
            "start_ns": summary.first_ns,
            "end_ns": summary.last_ns,
            "wall_offset_ns": summary.wall_offset_ns,
            "end": summary.end,
        }
    return row
