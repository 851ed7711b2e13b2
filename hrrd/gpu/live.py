"""The updates of `hrrd engines`: every GPU, and every process that uses one."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from hrrd.gpu.monitor import GpuMonitor
from hrrd.gpu.summary import summarise
from hrrd.host.files import read_text
from hrrd.host.procfs import Procfs


def updates(monitor: GpuMonitor, procfs: Procfs, interval_s: float) -> Iterator[dict[str, Any]]:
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
