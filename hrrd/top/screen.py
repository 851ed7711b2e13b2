"""One update of `hrrd top`: the GPUs, and then the processes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator

from hrrd.analysis.live import HottestFunctions
from hrrd.analysis.names import shorten
from hrrd.host.users import user_name
from hrrd.printable import printable
from hrrd.quantities import plural, size
from hrrd.records import with_script
from hrrd.text.terminal import table
from hrrd.top.gpus import gpu_details, gpu_table, share
from hrrd.top.scrape import View

ORDERS = ("cpu", "gpu", "memory", "faults")
_MAX_PROBLEMS = 3
_OVERFLOW_PID = "other"
_FINDINGS: dict[str | None, str] = {"hang": "HUNG", "straggler": "STRAGGLER"}
_RUNNING_CPUS, _THROTTLED_SHARE = 0.01, 0.1

Figures = dict[str, float]


def render(
    view: View, hottest: HottestFunctions, order: str, top: int, height: int = 10**6, width: int = 160
) -> list[str]:
    processes = _processes(view)
    lost = sum(rate or 0 for _, rate in view.rates("lost_samples_total"))
    cpus = sum(figures.get("cpu", 0) for figures in processes.values())
    living = sum(pid != _OVERFLOW_PID for pid, _ in processes)
    title = f"{time.strftime('%T')}  {view.url}  {plural(living, 'process')} using {cpus:.1f} CPUs"
    gpus = list(gpu_table(view))
    head = [printable(title + (f"  LOSING {lost:,.0f} samples/s" if lost else "")), "", *gpus, ""]
    foot = [*_problems(view)][:_MAX_PROBLEMS]
    if problem := hottest.problem():
        foot.append(printable(f"Function names are private, and come only from the archive. Cannot read {problem}."))
        foot.append("Run as the daemon's user or root, and name the archive if it is elsewhere: hrrd top DIR")
    shown = sorted(processes, key=lambda key: (-processes[key].get(order, -1), -processes[key].get("cpu", 0), key))
    rows, info = [], {labels.get("pid"): labels for labels, _ in view.levels("process_info")}
    found_in = {labels.get("pid"): labels.get("kind") for labels, _ in view.levels("finding_active")}
    for pid, comm in shown[: max(1, min(top, height - len(head) - len(foot) - 2))]:
        figures = processes[pid, comm]
        found = hottest.of(int(pid), comm) if not problem and pid.isdecimal() and len(pid) < 11 else None
        rows.append(
            [
                pid,
                with_script(comm, found and found.script),
                *(share(figures.get(name)) for name in ("cpu", "gpu")),
                *(size(figures[name]) if name in figures else "-" for name in ("memory", "gpu_memory")),
                f"{figures['faults']:,.0f}" if "faults" in figures else "-",
                info.get(pid, {}).get("rank", "-"),
                _user(info.get(pid, {}).get("uid", "-"), is_local=view.is_local),
                _FINDINGS.get(found_in.get(pid)) or _state(figures),
                f"{found.share:4.0%} {shorten(found.function, max(20, width - 105))}" if found else "-",
            ]
        )
    header = [
        "PID",
        "COMMAND",
        "CPU",
        "GPU",
        "MEMORY",
        "GPU MEM",
        "FAULTS/S",
        "RANK",
        "USER",
        "STATE",
        "HOTTEST FUNCTION",
    ]
    return [*head, *table(header, rows, "><>>>>>><<<"), *(["", *foot] if foot else [])]


def _user(uid: str, *, is_local: bool) -> str:
    """Another host's uid may be another user here."""
    return user_name(int(uid)) if is_local and uid.isdecimal() else uid


def _state(figures: Figures) -> str:
    """What it mostly did since the last update."""
    if "cpu" not in figures:
        return "-"
    if figures["cpu"] < _RUNNING_CPUS:
        return "sleeping"
    if figures.get("throttled", 0) > _THROTTLED_SHARE:
        return "throttled"
    return "queued" if figures.get("queued", 0) > figures["cpu"] / 2 else "running"


def render_details(view: View) -> list[str]:
    """The GPUs with all their details, in place of the processes."""
    return [printable(f"{time.strftime('%T')}  {view.url}"), "", *gpu_table(view), *gpu_details(view)]


def _processes(view: View) -> dict[tuple[str, str], Figures]:
    """The living, by pid and name, and the sum of those past `max_series` while that is active.

    The dead, and a process's earlier names, keep their series for a while, but not their `process_info`.
    """
    processes: dict[tuple[str, str], Figures] = defaultdict(dict)
    sources = {
        "cpu": view.rates("process_cpu_seconds_total"),
        "faults": view.rates("process_page_faults_total"),
        "gpu": view.rates("gpu_process_busy_seconds_total"),
        "queued": view.rates("process_run_queue_delay_seconds_total"),
        "throttled": view.rates("process_cgroup_throttled_seconds_total"),
        "memory": view.levels("process_resident_bytes"),
        "gpu_memory": view.levels("gpu_process_memory_bytes"),
    }
    for name, values in sources.items():
        for labels, value in values:
            figures = processes[labels.get("pid", ""), labels.get("comm", "")]
            if value is not None:  # of the classes of engines, the busiest
                figures[name] = (
                    max(figures.get(name, 0), min(1, value)) if name == "gpu" else figures.get(name, 0) + value
                )
    names = {labels.get("pid", ""): labels.get("comm", "") for labels, _ in view.levels("process_info")}
    overflow = {key: figures for key, figures in processes.items() if key[0] == _OVERFLOW_PID and any(figures.values())}
    return {key: processes[key] for key in names.items()} | overflow


def _problems(view: View) -> Iterator[str]:
    failed = {of.get("source") for of, value in view.levels("source_state") if value and of.get("state") == "failed"}
    for labels, _ in view.levels("source_problem"):
        if labels.get("source") in failed:
            yield printable(f"{labels['source']} failed: {labels.get('reason')}")
