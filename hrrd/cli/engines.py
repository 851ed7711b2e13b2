"""`hrrd engines`: a live view of the GPUs' engines and of the processes that use them."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hrrd.errors import UsageError
from hrrd.gpu import GpuMonitor
from hrrd.gpu.monitor import MIN_INTERVAL_S
from hrrd.gpu.summary import summarise
from hrrd.host.files import PROC_ROOT, SYS_ROOT, read_text
from hrrd.host.procfs import Procfs
from hrrd.text.terminal import printable, size, table

_MAX_INTERVAL_S = 3600
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=int, metavar="N", help="stop after N updates (default: run until Ctrl-C)")
    parser.add_argument("--interval", type=float, default=1.0, metavar="SECONDS", help="between updates (default: 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    parser.add_argument("--proc-root", type=Path, default=PROC_ROOT, metavar="DIR", help="where procfs is")
    parser.add_argument("--sys-root", type=Path, default=SYS_ROOT, metavar="DIR", help="where sysfs is")


def run(args: argparse.Namespace) -> int:
    if args.count is not None and not 1 <= args.count <= sys.maxsize:
        raise UsageError(f"--count must be a positive number of updates, not {args.count}")
    if not MIN_INTERVAL_S <= args.interval <= _MAX_INTERVAL_S:
        raise UsageError(f"--interval must be from {MIN_INTERVAL_S} to {_MAX_INTERVAL_S} seconds, not {args.interval}")
    for flag, root in (("--proc-root", args.proc_root), ("--sys-root", args.sys_root)):
        if not root.is_dir():
            raise UsageError(f"{flag} {root} is not a folder")
    live = sys.stdout.isatty() and args.count != 1
    roots = {"proc_root": args.proc_root, "sys_root": args.sys_root}
    with GpuMonitor(interval_s=min(args.interval, 0.1), hold_xe=True, **roots) as monitor:
        monitor.read_all()
        count = args.count or (None if monitor.snapshot() else 1)
        for update in itertools.islice(_updates(monitor, Procfs(args.proc_root), args.interval), count):
            text = json.dumps(update) if args.json else _CLEAR_SCREEN * live + "\n".join(_render(update))
            print(text, flush=True)
    return 0


def _updates(monitor: GpuMonitor, procfs: Procfs, interval_s: float) -> Iterator[dict[str, Any]]:
    def comm_of(pid: int) -> str | None:
        stat = procfs.stat(pid)
        return stat.comm if stat else read_text(procfs.root / f"{pid}/comm")

    watched: set[int] = set()
    earlier = None
    while True:
        started = time.monotonic()
        pids = set(procfs.pids()) if monitor.snapshot() else set()
        for pid in watched - pids:
            monitor.unwatch(pid)
        for pid in pids - watched:
            monitor.watch(pid)
        watched = pids
        monitor.read_all()
        monitor.take()  # no archive wants them
        gpus, now_ns = monitor.snapshot(), time.monotonic_ns()
        if earlier is None:
            started = time.monotonic()
        else:
            yield {
                "schema_version": 1,
                "time_ns": now_ns,
                "devices": summarise(gpus, earlier, comm_of),
                "sources": [status._asdict() for status in monitor.statuses()],
            }
        earlier = gpus
        time.sleep(max(started + interval_s - time.monotonic(), 0))


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _render(update: dict[str, Any]) -> Iterator[str]:
    for device in update["devices"]:
        title = "  ".join(filter(None, (device["pci_bdf"], device["driver"], device["pci_id"])))
        yield printable(f"{title}  busiest engine {_percent(device['busy_share'])}")
        if readings := [text for series in device["series"] if (text := _describe(series))]:
            yield printable("  " + ", ".join(readings))
        if device["engines"]:
            yield from table(("ENGINE OR GROUP", "CLASS", "BUSY", ""), _engine_rows(device), "<<><", "  ")
        if device["clients"]:
            yield from table(("PID", "COMMAND", "MEMORY", "BUSY"), map(_client_row, device["clients"]), "><><", "  ")
        yield ""
    for source in update["sources"]:
        if source["state"] != "working":
            yield printable(f"{source['source']} {source['state']}: {source['reason']}")


def _engine_rows(device: dict[str, Any]) -> Iterator[list[str]]:
    for engine in device["engines"]:
        # A reason that all engines share is printed once, below the tables.
        reason = engine["reason"] if device["state"] == "working" else None
        yield [engine["name"], engine["engine_class"], _percent(engine["busy_share"]), reason or ""]
    for group in device["groups"]:
        if group["type"].endswith("_ALL") and len(group["engines"]) > 1:
            tile = "" if group["subdevice"] is None else f"tile {group['subdevice']}"
            yield [group["type"].removeprefix("ZES_ENGINE_GROUP_"), tile, _percent(group["busy_share"]), ""]


def _client_row(client: dict[str, Any]) -> list[str]:
    sizes = [kinds.get("resident", kinds.get("total", 0)) for kinds in client["memory_bytes"].values()]
    busy = "  ".join(f"{engine['engine_class']} {_percent(engine['busy_share'])}" for engine in client["engines"])
    return [str(client["pid"]), client["comm"] or "?", size(sum(sizes)) if sizes else "-", busy or "-"]


def _describe(series: dict[str, Any]) -> str | None:
    name, labels, value, rate = series["name"], series["labels"], series["value"], series.get("per_second")
    gt = f"gt{labels['gt']} " if "gt" in labels else ""
    if name == "gpu_frequency" and labels["kind"] == "actual":
        return f"{gt}{value} MHz"
    if name == "gpu_sleep" and rate is not None:
        return f"{gt}asleep {rate / 1e9:.0%}"
    if name == "gpu_energy" and rate is not None:
        return f"{labels['domain']} {rate / 1e6:.1f} W"
    if name == "gpu_power":
        return f"{value / 1e6:.1f} W"
    if name == "gpu_memory_used":
        return f"{labels['region']} {size(value)}"
    if name == "gpu_throttled" and value:
        return f"{gt}throttled ({labels['reason']})"
    if name == "gpu_unattributed_busy" and rate and rate >= 1e7:
        return f"unattributed {labels['engine_class']} {rate / 1e9 / int(labels['capacity']):.0%}"
    return "suspended" if name == "gpu_suspended" and value else None
