"""`hrrd archive ls` for a terminal."""

from __future__ import annotations

import time
from collections.abc import Iterable

from hrrd.analysis.inventory import ListedProcess
from hrrd.analysis.wording import describe_end
from hrrd.host.users import describe_user
from hrrd.quantities import duration
from hrrd.records import with_script
from hrrd.text.terminal import table


def render_inventory(processes: Iterable[ListedProcess], *, with_host: bool) -> list[str]:
    rows = [
        [
            *[process.get("host") or "-"] * with_host,
            str(process["pid"]),
            _user(process),
            with_script(process["comm"], process.get("script")),
            _local_time(process["start_ns"] + process["wall_offset_ns"]) if "start_ns" in process else "-",
            duration(process["end_ns"] - process["start_ns"]) if "start_ns" in process else "-",
            f"{process['state']}, pinned" if process["pinned"] else process["state"],
            "-" if process["state"] == "running" else describe_end(process.get("end")),
            " ".join(f"{key}={value}" for key, value in process["labels"].items()),
        ]
        for process in processes
    ]
    header = [*["host"] * with_host, "pid", "user", "name", "from", "for", "archive", "process", "labels"]
    return table(header, rows, "<" * with_host + "><<<><<<")


def _user(process: ListedProcess) -> str:
    return "-" if (uid := process.get("uid")) is None else describe_user(uid, process.get("host"))


def _local_time(wall_ns: int) -> str:
    return time.strftime("%F %T", time.localtime(max(0, wall_ns) // 10**9))
