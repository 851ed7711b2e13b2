"""The report's account of a process's life: its curves, its cgroup, its last minutes and its end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hrrd.analysis.wording import describe_end
from hrrd.archive.format.window import to_datetime
from hrrd.text.functions import fitted
from hrrd.text.terminal import duration, percent, size, sparkline, table

Json = dict[str, Any]

_FEWEST_STEPS = 4
_NO_LIMIT = 2**62


def resources(process: Json) -> Iterator[str]:
    gauges = {row["name"]: row for row in process["resources"] if "peak" in row and not row["labels"]}
    memory = []
    if resident := gauges.get("process_resident"):
        memory.append(f"{size(resident['peak'])} resident at most, {size(resident['last'])} at the last reading")
    used, limit = gauges.get("cgroup_memory_used"), gauges.get("cgroup_memory_limit")
    if limit and limit["last"] < _NO_LIMIT:
        reached = f", and it used up to {size(used['peak'])} ({percent(used['peak'], limit['last'])})" if used else ""
        memory.append(f"its cgroup's limit is {size(limit['last'])}{reached}")
    elif used:
        memory.append(f"its cgroup used up to {size(used['peak'])}")
    if memory:
        yield f"memory: {'; '.join(memory)}"
    waits = []
    for row in (row for row in process["resources"] if row.get("total")):
        figures, labels = f"{duration(row['total'])} ({percent(row['total'], row['covered_ns'])})", row["labels"]
        if row["name"] == "cgroup_throttled":
            yield f"its cgroup was throttled at its CPU limit for {figures}"
        elif row["name"] == "cgroup_pressure" and labels.get("kind") == "some":
            waits.append(f"for {labels.get('resource')} {figures}")
    if waits:
        yield f"pressure: some task of its cgroup waited {', '.join(waits)}"


def curves(timeline: Json) -> list[str]:
    rows = []
    for key, title in (("cpus", "CPU"), ("resident_bytes", "memory"), ("gpu_busy_share", "GPU")):
        known = [value for value in timeline.get(key, ()) if value is not None]
        if known and len(timeline[key]) >= _FEWEST_STEPS:
            peak = max(known)
            scale, text = (peak, size(peak)) if key == "resident_bytes" else (max(1, peak), f"{peak:.0%}")
            rows.append(f"  {title:6}  {sparkline(timeline[key], scale)}  peak {text}")
    return rows


def last_minutes(process: Json) -> Iterator[str]:
    last = process["last_minutes"]
    formats = {"cpus": "{:.0%}".format, "resident_bytes": size, "gpu_busy_share": "{:.0%}".format}
    titles = {key: title for key, title in zip(formats, ("CPU", "resident", "GPU"), strict=True) if key in last}
    rows = []
    for at, function in enumerate(last["hottest_function"]):
        end = to_datetime(last["start_ns"] + (at + 1) * last["step_ns"] + process["wall_offset_ns"])
        figures = ["-" if last[key][at] is None else formats[key](last[key][at]) for key in titles]
        time = f"{end:%T}" if last["step_ns"] >= 2e9 else f"{end:%T.%f}"[:-5]
        rows.append([time, *figures, fitted(function or "-")])
    yield f"  Its last {duration(last['step_ns'] * len(rows))}:"
    yield from table(["up to", *titles.values(), "hottest function"], rows, "<" + ">" * len(titles) + "<", "  ")
    yield f"  {rows[-1][0]}  {describe_end(process['end'])}"
