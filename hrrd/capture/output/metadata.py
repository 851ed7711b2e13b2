"""What the archive says about a process besides its data: user, labels, and where HRR may be capturing it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from hrrd.archive.write.hrr_folder import HrrSearch
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.discovery.labels import Pods, cgroup_labels, environment_labels, workload_of
from hrrd.host.cgroups import Cgroups, main_path
from hrrd.host.files import to_text
from hrrd.host.procfs import TICK_NS, Procfs
from hrrd.records import ProcessId, ProcessInfo, SourceStatus

HRR_VARIABLE = "HIP_HRR_CAPTURE_OUTPUT"
_SAME_START_TICKS = 10**9 // TICK_NS


@dataclass
class Describer:
    """`trust_environment` lets a process name an HRR base. A daemon must not: a hung mount would stall its writes."""

    procfs: Procfs
    labels: Mapping[str, str] = field(default_factory=dict)
    hrr_bases: tuple[str, ...] = ()
    trust_environment: bool = False
    pods: Pods = field(default_factory=Pods)
    host_name: str | None = None

    def __post_init__(self) -> None:
        self._boot_id = self.procfs.boot_id()
        self.cgroups = Cgroups(self.procfs.root)

    def labels_of(self, cgroup_path: str) -> dict[str, str]:
        labels = cgroup_labels(cgroup_path)
        return labels | self.pods.labels(labels.get("pod_uid"))

    def is_still_there(self, process: CapturedProcess) -> bool:
        """Whether the pid is still this process's. A start time worked out from a FORK record is made exact."""
        stat = self.procfs.stat(process.pid)
        if stat is None or abs(stat.start_ticks - process.start_ticks) > (0 if process.outlet else _SAME_START_TICKS):
            return False
        process.start_ticks = stat.start_ticks
        return True

    def refresh(self, process: CapturedProcess) -> HrrSearch | None:
        """Update the process's user and labels. One that is gone keeps what it had, or inherited."""
        ids = self.procfs.effective_ids(process.pid) if process.threads and self.is_still_there(process) else None
        if ids is None:
            return None
        environment = self.procfs.environment(process.pid)
        process.uid = ids[0]
        process.cgroups = self.procfs.cgroups(process.pid) or process.cgroups
        self.cgroups.borrow(process.pid, process.cgroups)
        process.labels = self.labels_of(main_path(process.cgroups)) | environment_labels(environment)
        bases = list(self.hrr_bases)
        if self.trust_environment and (named := os.fsdecode(environment.get(HRR_VARIABLE.encode(), b""))).strip():
            bases.append(named)
        if not bases:
            return None
        own_view = f"{self.procfs.root}/{process.pid}"
        paths = [f"{own_view}/root{base}" if os.path.isabs(base) else f"{own_view}/cwd/{base}" for base in bases]
        return HrrSearch((*self.hrr_bases, *paths), self.procfs.inner_pid(process.pid), *ids)

    def info(self, process: CapturedProcess, host_sources: list[SourceStatus]) -> ProcessInfo:
        ancestor = process.parent
        while ancestor and not ancestor.workload:
            ancestor = ancestor.parent
        process.workload = (
            workload_of(process.labels)
            or process.workload
            or (ancestor and ancestor.workload)
            or f"{process.comm}@{process.uid}"
        )
        return ProcessInfo(
            id=ProcessId(self._boot_id, process.pid, process.start_ticks),
            parent_pid=process.parent_pid,
            comm=process.comm,
            uid=process.uid,
            workload=process.workload,
            labels={**process.labels, **self.labels},
            sources=tuple(s for s in (*host_sources, *process.sources.values()) if s.state != "working"),
            host=self.host_name or to_text(os.fsencode(os.uname().nodename)),
        )
