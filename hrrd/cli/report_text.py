"""The report for a terminal. It is drawn from the same data as the JSON, so the two cannot disagree."""

from __future__ import annotations

import heapq
import shutil
import signal
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from hrrd.archive.window import to_datetime
from hrrd.cli.terminal import duration, plural, printable, size, table

Json = dict[str, Any]

_CPU = "task-clock"
_CLOCKS = (_CPU, "cpu-clock")
_DETAILED = 3
_MAX_REMARKS = 5


def render(processes: Iterable[Json], remarks: list[str], top: int, everything: bool) -> Iterator[str]:
    by_name: dict[str, Counter[str]] = defaultdict(Counter)
    details: list[tuple[int, int, list[str]]] = []
    count = 0
    for count, process in enumerate(processes, 1):
        cpu_ns = process["counters"].get(_CPU, 0)
        by_name[process["comm"]].update(
            processes=process.get("rolled_up", 1),
            cpu=cpu_ns,
            samples=process["samples"],
            unsampled=process.get("unsampled_ns", 0),
            incomplete=not process["complete"] and not process["running"] and process["pid"] != 0,
        )
        if everything or len(details) < _DETAILED or cpu_ns > details[0][0]:
            heapq.heappush(details, (cpu_ns, -count, list(_process(process, top))))
        if not everything and len(details) > _DETAILED:
            heapq.heappop(details)
    if count > 1:
        yield from _overview(by_name, top)
    for position, (_, _, lines) in enumerate(sorted(details, reverse=True)):
        yield from [""] * (count > 1 or position > 0) + lines
    if count > len(details):
        remarks = [f"{count - len(details):,} more are left out; choose with --pid or --comm, or add --all.", *remarks]
    if remarks:
        yield from ["", *map(printable, remarks)]


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}%" if whole else "-"


def _overview(by_name: dict[str, Counter[str]], top: int) -> Iterator[str]:
    total = sum(by_name.values(), Counter())
    yield (
        f"{plural(total['processes'], 'process')} used {duration(total['cpu'])} of CPU time, of which "
        f"{duration(total['unsampled'])} ({_percent(total['unsampled'], total['cpu'])}) was counted but not sampled."
    )
    if total["incomplete"]:
        yield f"Incomplete archives: {total['incomplete']:,}. hrrd archive verify says why."
    yield ""
    rows = [
        [f"{row['processes']:,}", duration(row["cpu"]), duration(row["unsampled"]), f"{row['samples']:,}", name]
        for name, row in sorted(by_name.items(), key=lambda item: -item[1]["cpu"])[:top]
    ]
    yield from table(["processes", "CPU time", "not sampled", "samples", "name"], rows, ">>>><", "  ")


def describe_end(end: Json | None) -> str:
    if not end:
        return "end unknown"
    if end.get("oom_kill"):
        return "killed: out of memory"
    if isinstance(number := end.get("signal"), int):
        known = {member.value: member.name for member in signal.Signals}
        return f"killed by {known.get(number, f'signal {number}')}"
    if "exit_code" in end:
        return f"exited with {end['exit_code']}"
    texts = {"exited": "ended, status unknown", "detached": "still running when the capture ended"}
    return texts.get(end["reason"], "the recorder died before it did")


def _process(process: Json, top: int) -> Iterator[str]:
    yield printable(_title(process))
    for line in _facts(process):
        yield f"  {printable(line)}"
    names = list(process["counters"])
    if len(process["threads"]) > 1:
        rows = [
            [str(t["tid"]), f"{t['samples']:,}", *(_amount(n, t["counters"].get(n)) for n in names), t["comm"]]
            for t in process["threads"][:top]
        ]
        yield from ["", *table(["tid", "samples", *names, "thread"], rows, ">" * (len(names) + 2) + "<", "  ")]
        yield from _more(len(process["threads"]) - top, "thread")
    if process["functions"]:
        yield from ["", *_functions(process, top)]
    if process["gpu"]:
        yield from ["", *_gpu(process["gpu"], top)]
    if "hip" in process:
        yield from ["", *_hip(process["hip"], top)]
    if warnings := list(_warnings(process)):
        yield from ["", *(f"  {printable(line)}" for line in warnings)]


def _title(process: Json) -> str:
    if "rolled_up" in process:
        return f"{process['comm']}  {process['rolled_up']:,} short-lived, rolled up under pid {process['parent_pid']}"
    parts = [process["comm"], f"pid {process['pid']}"]
    if "start_ns" in process:
        start = to_datetime(process["start_ns"] + process["wall_offset_ns"])
        parts.append(f"{start:%F %T} for {duration(process['end_ns'] - process['start_ns'])}")
    if process["running"]:
        return "  ".join([*parts, "being captured"])
    ending = [describe_end(process["end"])] if process["end"] else []
    return "  ".join([*parts, *ending, *([] if process["complete"] else ["INCOMPLETE"])])


def _facts(process: Json) -> Iterator[str]:
    if "command_line" in process:
        yield process["command_line"][:500]
    if labels := [f"{key}={value}" for key, value in process.get("labels", {}).items() if key != "run"]:
        yield " ".join(labels)
    totals = []
    for name, value in process["counters"].items():
        share = process["multiplexed_counters"].get(name)
        remark = " (user mode only)" if name in process["user_only_counters"] else ""
        totals.append(
            f"{name} {_amount(name, value)}{remark}" + (f" (scaled from {share:.0%} of the time)" if share else "")
        )
    if totals:
        yield ", ".join(totals)
    if isinstance(rusage_ns := (process.get("end") or {}).get("rusage_cpu_ns"), int):
        yield f"getrusage, with its children and with start-up and exit, which no event sees: {duration(rusage_ns)}"
    if capture := process.get("capture"):
        rate = f"at {capture['frequency_hz']} Hz" if "frequency_hz" in capture else f"every {capture['period']}"
        line = f"{plural(process['samples'], 'sample')} of {capture['trigger']} {rate}, {process['lost']:,} lost"
        if "unsampled_ns" in process:
            share = _percent(process["unsampled_ns"], process["counters"][_CPU])
            line += f"; {duration(process['unsampled_ns'])} ({share}) counted but not sampled"
        yield line


def _amount(counter: str, value: int | None) -> str:
    return "-" if value is None else duration(value) if counter in _CLOCKS else f"{value:,}"


def _more(count: int, noun: str) -> list[str]:
    return [f"  ... and {plural(count, f'more {noun}')}"] if count > 0 else []


def _functions(process: Json, top: int) -> Iterator[str]:
    functions, trigger = process["functions"], process["capture"]["trigger"]
    names = list(functions[0]["counters"])
    marks = {name: "~" * (name in process["estimated_function_counters"]) for name in names}
    whole = sum(function["counters"].get(trigger, 0) for function in functions)
    # A caller with no samples of its own is shown only if it holds a fair part of the time.
    notable = [f for f in functions if f["self_samples"] or f["total_samples"] * 10 >= process["samples"]]
    chosen = sorted(notable, key=lambda function: -function["counters"].get(trigger, 0))[:top]
    width = max(40, shutil.get_terminal_size((160, 0)).columns - 42 - sum(len(name) + 2 for name in names))
    rows = [
        [
            _percent(function["counters"].get(trigger, 0), whole),
            _percent(function["total_counters"].get(trigger, 0), whole),
            *(marks[name] + _amount(name, function["counters"][name]) for name in names),
            function["name"] if len(function["name"]) <= width else function["name"][: width - 3] + "...",
            function["module"][:60],
        ]
        for function in chosen
    ]
    yield from table(["self", "total", *names, "function", "module"], rows, ">" * (len(names) + 2) + "<<", "  ")
    yield from _more(len(functions) - len(chosen), "function")
    if estimated := [name for name in names if marks[name]]:
        example = next((name for name in estimated if name not in _CLOCKS), estimated[0])
        yield printable(
            f"  ~ is an estimate: it goes to whatever the next sample hits. For exact figures: -e {example}"
        )


def _gpu(readings: list[Json], top: int) -> Iterator[str]:
    rows = []
    for reading in readings:
        labels = reading["labels"]
        if reading["name"] in ("gpu_engine_busy", "gpu_process_busy") and "share" in reading:
            what, value = labels.get("engine") or labels.get("engine_class", ""), f"{reading['share']:.1%} busy"
        elif reading["name"] == "gpu_process_memory" and reading.get("peak") and labels.get("kind") != "shared":
            what, value = f"{labels.get('region', '')} {labels.get('kind', '')}", f"{size(reading['peak'])} at most"
        else:
            continue
        whose = labels.get("child", "this process") if reading["name"].startswith("gpu_process_") else "whole device"
        rows.append((-reading.get("share", 0), [labels.get("pci_bdf", ""), whose, what, value]))
    chosen = sorted(row for _, row in sorted(rows)[:top])
    yield from table(["GPU", "whose", "engine or memory", ""], chosen, "<<<>", "  ")
    yield from _more(len(rows) - top, "row")


def _hip(hip: Json, top: int) -> Iterator[str]:
    rows = [[f"{row['count']:,}", "launch", row["kernel"][:200]] for row in hip["launches"][:top]]
    rows += [[f"{row['count']:,}", "copy", f"{row['api']}, {size(row['bytes'])}"] for row in hip["copies"]]
    rows += [[f"{row['count']:,}", "synchronise", row["api"]] for row in hip["synchronisations"]]
    rows += [[f"{row['count']:,}", "other", row["api"]] for row in hip["other"][:top]]
    yield from table(["HIP calls", "", "from HRR's capture"], rows, "><<", "  ")


def _warnings(process: Json) -> Iterator[str]:
    yield from (f"Damage: {problem}" for problem in process["problems"][:_MAX_REMARKS])
    for gap in process["gaps"][:_MAX_REMARKS]:
        start = to_datetime(gap["start_ns"] + process.get("wall_offset_ns", 0))
        lost = f", {plural(gap['lost'], 'record')} lost" if gap["lost"] else ""
        yield f"Gap at {start:%F %T} for {duration(gap['end_ns'] - gap['start_ns'])}: {gap['reason']}{lost}"
    yield from (line.strip() for line in _more(len(process["gaps"]) - _MAX_REMARKS, "gap"))
    for heading, reasons in (("Not counted", process["absent_counters"]), ("No names in", process["unnamed_modules"])):
        by_reason = defaultdict(list)
        for name, reason in reasons.items():
            by_reason[reason].append(name)
        for reason, names in list(by_reason.items())[:_MAX_REMARKS]:
            yield f"{heading} {', '.join(names[:_MAX_REMARKS])}{', ...' * (len(names) > _MAX_REMARKS)}: {reason}"
    yield from (f"Source {source['source']} {source['state']}: {source['reason']}" for source in process["sources"])
