"""The parts of the line that introduces a job."""

from __future__ import annotations

from collections.abc import Sequence

from hrrd.analysis.jobs import labels_of_job
from hrrd.quantities import plural
from hrrd.records import RUN_LABEL, WORLD_SIZE_LABEL

_NEVER_SHOWN = (RUN_LABEL, WORLD_SIZE_LABEL, "pod_uid")
_OF_ONE_HOST = ("pod", "container", "unit")
_LONGEST_VALUE = 40


def whereabouts(pid: int, hosts: Sequence[str], *, with_host: bool) -> str:
    """`with_host` is for archives of several hosts."""
    if len(hosts) > 1:
        return plural(len(hosts), "host")
    return f"pid {pid}" + (f" on {hosts[0]}" if with_host else "")


def shown_labels(labels: dict[str, str], hosts: Sequence[str]) -> list[str]:
    hidden = _NEVER_SHOWN + _OF_ONE_HOST * (len(hosts) > 1)
    return [f"{key}={value[:_LONGEST_VALUE]}" for key, value in labels_of_job(labels).items() if key not in hidden]
