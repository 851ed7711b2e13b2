"""Chooses the labels of each process's profiles. A store keeps a series for each set, so their number is bounded."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Mapping

from hrrd.archive.format.summary import Summary
from hrrd.printable import printable
from hrrd.records import JOB_LABEL, RANK_GUESS_LABEL, RANK_LABEL, RUN_LABEL, ProcessInfo

MAX_LABELS = 24  # Pyroscope takes 30, and adds some of its own
MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 128, 256
SERVICE, HOST, OTHER_SERVICE = "service_name", "host", "other"
_ACTIVE_NS = 3600 * 10**9
_MAIN_LABELS = (JOB_LABEL, RANK_LABEL, RANK_GUESS_LABEL, "pod", "namespace")

Labels = tuple[tuple[str, str], ...]


def plain_name(name: str) -> str:
    """A name that every version of Pyroscope keeps as it is. Those that start with two underscores are its own."""
    name = re.sub("[^A-Za-z0-9_]", "_", name[:MAX_NAME_LENGTH])
    return name if re.match("[A-Za-z]", name) else f"label_{name}"


def _cleaned(labels: Mapping[str, str | None]) -> Labels:
    """The first of those that a store would take for the same, and no more than it accepts."""
    kept: dict[str, tuple[str, str]] = {}
    for name, value in labels.items():
        if value and len(kept) < MAX_LABELS:
            pair = printable(name)[:MAX_NAME_LENGTH], printable(value)[:MAX_VALUE_LENGTH]
            kept.setdefault(plain_name(name), pair)
    return tuple(sorted(kept.values()))


class SeriesLimit:
    """Gives processes their labels. Past a host's limit, those with a new set share one series, `other`."""

    def __init__(self, max_series: int, common: Mapping[str, str]) -> None:
        self._max_series, self._common = max_series, dict(common)
        self._service, self._host = self._common.pop("service.name", None), self._common.pop("host.name", None)
        self._last_used_ns: dict[str | None, dict[Labels, int]] = defaultdict(dict)

    def count(self, now_ns: int) -> int:
        return sum(ns > now_ns - _ACTIVE_NS for used in self._last_used_ns.values() for ns in used.values())

    def labels_of(self, summary: Summary, since_ns: int) -> tuple[Labels, bool]:
        """For a process's data from a time on. Also gives whether they are its own."""
        process = summary.process
        labels, used = self._own_labels(process), self._last_used_ns[process.host]
        if labels not in used and len(used) >= self._max_series - 1:
            for stale in [known for known, ns in used.items() if ns < since_ns - _ACTIVE_NS]:
                del used[stale]
        other = _cleaned({SERVICE: OTHER_SERVICE, HOST: process.host or self._host, **self._common})
        is_own = labels in used or len(used.keys() - {other}) < self._max_series - 1
        labels = labels if is_own else other
        used[labels] = max(used.get(labels, 0), summary.wall_span[1])
        return labels, is_own

    def _own_labels(self, process: ProcessInfo) -> Labels:
        given = process.labels
        service = given.get(SERVICE) or self._service or os.path.basename(process.script or "") or process.comm
        main = {SERVICE: service or "unknown_service", HOST: process.host or given.get(HOST) or self._host}
        main |= {"comm": process.comm, **{name: given.get(name) for name in _MAIN_LABELS}}
        main[JOB_LABEL] = main[JOB_LABEL] or given.get("slurm_job") or given.get(RUN_LABEL)
        rest = {**self._common, **dict(sorted(given.items()))}
        return _cleaned(main | {name: value for name, value in rest.items() if not main.get(name)})
