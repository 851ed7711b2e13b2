"""Labels from a cgroup path and from a short list of environment variables."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hrrd.host.files import to_text

_CONTAINER = re.compile(r"(?:^|^docker-|^crio-|^cri-containerd-|^libpod-|^nerdctl-|:)([0-9a-f]{64})(?:\.scope)?$")
_POD = re.compile(r"(?:^|-)pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})(?:$|\.slice)")
_SLURM_JOB = re.compile(r"job_([0-9]+)$")
_UNIT = re.compile(r"[^:]+\.(?:service|scope)$")
_ENVIRONMENT = {b"RANK": "rank", b"LOCAL_RANK": "local_rank"}
_GROUPING = ("pod_uid", "slurm_job", "container")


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
            labels["slurm_job"] = match[1]
    if labels.keys() & set(_GROUPING):
        labels.pop("unit", None)  # that would be the runtime's own unit
    return labels


def environment_labels(environment: Mapping[bytes, bytes]) -> dict[str, str]:
    return {label: to_text(environment[key][:32]) for key, label in _ENVIRONMENT.items() if key in environment}


def workload_of(labels: Mapping[str, str], comm: str, uid: int | None) -> str:
    """What shares one fair share of the budgets: a pod, job, container or service, or else a user's program."""
    for key in _GROUPING:
        if key in labels:
            return f"{key}={labels[key]}"
    return f"unit={labels['unit']}" if labels.get("unit", "").endswith(".service") else f"{comm}@{uid}"
