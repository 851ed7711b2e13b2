"""`hrrd archive ls` for a terminal."""

from __future__ import annotations

import time
from collections.abc import Iterable

from hrrd.analysis.inventory import ListedProcess
from hrrd.analysis.wording import describe_end
from hrrd.quantities import duration
from hrrd.records import with_script
from hrrd.text.terminal import table


def render_inventory(processes: Iterable[ListedProcess]) -> list[str]:
    rows = [
        [
            str(process["pid"]),
            with_script(process["comm"], process.get("script")),
            _local_time(process["start_ns"] + process["wall_offset_ns"]) if "start_ns" in process else "-",
            duration(process["end_ns"] - process["start_ns"]) if "start_ns" in process else "-",
            f"{process['state']}, pinned" if process["pinned"] else process["state"],
            "-" if process["state"] == "running" else describe_end(process.get("end")),
            " ".join(f"{key}={value}" for key, value in process["labels"].items()),
        ]
        for process in processes
    ]
    return table(["pid", "name", "from", "for", "archive", "process", "labels"], rows, "><<><<<")


def _local_time(wall_ns: int) -> str:
    return time.strftime("%F %T", time.localtime(max(0, wall_ns) // 10**9))
