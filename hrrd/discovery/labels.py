"""Labels from a cgroup path, and the names of pods."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Mapping

from hrrd.host.files import to_text
from hrrd.records import SLURM_JOB_LABEL, SLURM_SLUID_LABEL

_CONTAINER = re.compile(
    r"(?:^|^docker-|^crio-|^cri-containerd-|^libpod-(?:payload-)?|^nerdctl-|:)([0-9a-f]{64})(?:\.scope)?$"
)
_POD = re.compile(r"(?:^|-)pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})(?:$|\.slice)")
_SLURM_JOB = re.compile(r"job_([0-9]+)$")
_SLURM_SLUID = re.compile(r"slurmstepd\.scope/(s[0-9A-Z]{13})(?:/|$)")
_UNIT = re.compile(r"[^:]+\.(?:service|scope)$")
_DOWNWARD_API = {"POD_NAME": "pod", "POD_NAMESPACE": "namespace", "POD_UID": "pod_uid"}
_RELIST_S = 0.5
_GROUPING = ("pod_uid", SLURM_SLUID_LABEL, SLURM_JOB_LABEL, "container")


def cgroup_labels(path: str) -> dict[str, str]:
    """Where cgroups nest, as in Kubernetes inside Docker, the innermost id wins. An unknown shape gives none."""
    labels = {}
    for part in path.split("/"):
        if match := _POD.search(part):
            labels["pod_uid"] = match[1].replace("_", "-")
        if match := _CONTAINER.search(part):
            labels["container"] = match[1]
        elif _UNIT.match(part):
            labels["unit"] = part
        elif (match := _SLURM_JOB.match(part)) and "slurm" in path:
            labels[SLURM_JOB_LABEL] = match[1]
    if match := _SLURM_SLUID.search(path):
        labels[SLURM_SLUID_LABEL] = match[1]
    if labels.keys() & set(_GROUPING):
        labels.pop("unit", None)  # that would be the runtime's own unit
    return labels


def workload_of(labels: Mapping[str, str]) -> str | None:
    """The pod, job, container or service that a process belongs to. It shares one fair share of the budgets."""
    for key in _GROUPING:
        if key in labels:
            return f"{key}={labels[key]}"
    return f"unit={labels['unit']}" if labels.get("unit", "").endswith(".service") else None


def own_cgroup(path: str) -> str | None:
    """The part of a path that is one workload's own: its container, job or service. A login session is nobody's."""
    parts = path.split("/")
    labels = cgroup_labels(path)
    key = next((key for key in ("container", SLURM_SLUID_LABEL, SLURM_JOB_LABEL, "unit") if key in labels), None)
    if key is None or (key == "unit" and not re.fullmatch(r"(?!user@).*\.service", labels[key])):
        return None
    prefixes = ("/".join(parts[:end]) for end in range(2, len(parts) + 1))
    return next(prefix for prefix in prefixes if cgroup_labels(prefix).get(key) == labels[key])


class Pods:
    """Names pods without cluster credentials: ours from the downward API, others from the kubelet's log folders."""

    def __init__(self, log_folder: str | None = None, environment: Mapping[str, str] | None = None) -> None:
        environment = environment or {}
        self._own = {label: environment[key][:253] for key, label in _DOWNWARD_API.items() if environment.get(key)}
        self._log_folder = log_folder
        self._by_uid: dict[str, dict[str, str]] = {}
        self._listed_s = -_RELIST_S

    def labels(self, pod_uid: str | None) -> dict[str, str]:
        """A sidecar's own cgroup namespace hides its pod's uid, so what has none is taken to be in our pod."""
        if pod_uid is None or pod_uid == self._own.get("pod_uid"):
            return self._own
        if pod_uid not in self._by_uid and self._log_folder and time.monotonic() - self._listed_s >= _RELIST_S:
            self._listed_s = time.monotonic()
            with contextlib.suppress(OSError):
                names = (name.split("_") for name in map(to_text, os.listdir(os.fsencode(self._log_folder))))
                self._by_uid = {n[2]: {"namespace": n[0], "pod": n[1]} for n in names if len(n) == 3}
        return self._by_uid.get(pod_uid) or ({} if "pod_uid" in self._own else self._own)
