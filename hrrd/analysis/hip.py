"""Summarises the HIP calls that HRR captured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from hrrd.analysis.demangle import demangle
from hrrd.analysis.results import HipResult
from hrrd.archive.format.hip_apis import GRAPH_LAUNCHES
from hrrd.archive.format.hip_calls import HipCall

MAX_KERNELS = 10_000
_MAX_NAME_LENGTH = 4096


def summarise_calls(calls: Iterable[HipCall]) -> HipResult:
    launches: Counter[str] = Counter()
    by_kind: dict[str, Counter[str]] = {"copy": Counter(), "synchronisation": Counter(), "other": Counter()}
    copied: Counter[str] = Counter()
    unsized: Counter[str] = Counter()
    for call in calls:
        if call.kind == "launch":
            kernel = (call.kernel or ("[graph]" if call.api in GRAPH_LAUNCHES.values() else "[unnamed]"))[
                :_MAX_NAME_LENGTH
            ]
            launches[kernel if kernel in launches or len(launches) < MAX_KERNELS else "[other kernels]"] += 1
        else:
            by_kind[call.kind][call.api] += 1
            copied[call.api] += call.size or 0
            unsized[call.api] += call.size is None
    return {
        "calls": launches.total() + sum(counts.total() for counts in by_kind.values()),
        "launches": [{"kernel": demangle(kernel), "count": count} for kernel, count in launches.most_common()],
        "copies": [
            {"api": api, "count": count, "bytes": copied[api], "unsized": unsized[api]}
            for api, count in by_kind["copy"].most_common()
        ],
        "synchronisations": [{"api": api, "count": count} for api, count in by_kind["synchronisation"].most_common()],
        "other": [{"api": api, "count": count} for api, count in by_kind["other"].most_common()],
    }
