"""Tries each source of data on this host, and says what works. The result names no user, host or process."""

from __future__ import annotations

import os
import platform
import time
from pathlib import Path
from typing import Any

from hrrd import __version__
from hrrd.errors import PerfError
from hrrd.gpu import GpuMonitor
from hrrd.gpu.evidence import gather_evidence
from hrrd.gpu.summary import summarise
from hrrd.host.cpus import online_cpus
from hrrd.host.privileges import Capability, Privileges
from hrrd.perf import Event, Pmu, ReadFormat, SampleType, parse_event
from hrrd.records import SourceStatus

_SAMPLE_S = 0.5
_READ_TIMEOUT_S = 2.0


def diagnose(proc_root: Path, sys_root: Path) -> dict[str, Any]:
    gpus, gpu_statuses = _try_gpus(proc_root, sys_root)
    return {
        "schema_version": 1,
        "hrrd": __version__,
        "host": _host(sys_root),
        "sources": [status._asdict() for status in (*_try_perf(), *gpu_statuses)],
        "gpus": gpus,
    }


def _host(sys_root: Path) -> dict[str, Any]:
    privileges = Privileges.read()
    try:
        distribution = platform.freedesktop_os_release().get("PRETTY_NAME")
    except OSError:
        distribution = None
    return {
        "kernel": os.uname().release,
        "machine": os.uname().machine,
        "distribution": distribution,
        "python": platform.python_version(),
        "cpus": len(online_cpus(sys_root)),
        "root": os.geteuid() == 0,
        "capabilities": [f"CAP_{capability.name}" for capability in Capability if privileges.has(capability)],
        "perf_event_paranoid": privileges.paranoid,
        "seccomp_filtered": privileges.seccomp_filtered,
        "in_user_namespace": privileges.in_user_namespace,
        "pmus": [pmu.name for pmu in Pmu.all(sys_root)],
    }


def _try_perf() -> list[SourceStatus]:
    """Every event is opened on this process alone, and is never enabled."""
    samples_with_counters = {
        "inherit": 1,
        "sample_period": 10_000_000,
        "sample_type": SampleType.READ | SampleType.TID,
        "read_format": ReadFormat.GROUP,
    }
    if refusal := _refusal("task-clock:u"):
        return [SourceStatus("perf", "failed", refusal)]
    refusals = {
        "perf": None,
        "perf:kernel-mode": _refusal("task-clock"),
        "perf:hardware-counters": _refusal("cycles:u"),
        "perf:counters-in-samples": _refusal("task-clock:u", **samples_with_counters),
    }
    return [SourceStatus(name, "absent" if why else "working", why or "") for name, why in refusals.items()]


def _refusal(event: str, **fields: int) -> str | None:
    try:
        Event(parse_event(event).attr(disabled=1, **fields), name=event).close()
    except PerfError as error:
        return str(error)
    return None


def _try_gpus(proc_root: Path, sys_root: Path) -> tuple[list[dict[str, Any]], list[SourceStatus]]:
    with GpuMonitor(proc_root=proc_root, sys_root=sys_root) as monitor:
        monitor.flush(_READ_TIMEOUT_S)
        if earlier := monitor.snapshot():
            time.sleep(_SAMPLE_S)
            monitor.flush(_READ_TIMEOUT_S)
        evidence = {gpu.device: gather_evidence(gpu.device, proc_root, sys_root) for gpu in earlier}
        gpus = [gpu for gpu in monitor.snapshot() if gpu.device in evidence]
        statuses = monitor.statuses()
    # No process was watched, so nothing was learnt about reading other processes' fdinfo.
    statuses = [status for status in statuses if status.source != "gpu:fdinfo"]
    if any(gpu.device.driver != "nvidia" for gpu in gpus) and not Privileges.read().has(Capability.SYS_PTRACE):
        reason = "the GPU time of other users' processes needs CAP_SYS_PTRACE; device-wide figures do not"
        statuses.append(SourceStatus("gpu:fdinfo", "absent", reason))
    summaries = summarise(gpus, earlier, lambda pid: None)
    return [
        summary | {"evidence": evidence[gpu.device]} for gpu, summary in zip(gpus, summaries, strict=True)
    ], statuses
