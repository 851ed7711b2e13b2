"""Boils a job's findings down to the few that matter, and puts the worst first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from hrrd.analysis.explain.finding import Finding
from hrrd.analysis.explain.thread_time import overlap
from hrrd.analysis.query import SECOND_NS

MAX_OF_A_KIND = 3

STOPPING = ("hang", "crash", "oom", "gpu-error")
_OF_THE_CPU = ("cpu-throttled", "oversubscribed", "gil", "gc")
_OF_THE_LOOP = (*_OF_THE_CPU, "slow-storage", "data-loader", "checkpoint", "recompile")
_CAUSES = {
    "gpu-idle": (*_OF_THE_LOOP, "straggler", "host-sync", "launch-bound"),
    "host-sync": (*_OF_THE_LOOP, "straggler"),
    "launch-bound": _OF_THE_LOOP,
    "straggler": (*_OF_THE_LOOP, "gpu-throttled"),
    "data-loader": ("slow-storage", "cpu-throttled", "gc", "gil"),
    "slow-storage": ("checkpoint",),
    "gil": ("cpu-throttled",),
    "oversubscribed": ("cpu-throttled",),
    "memory-growth": ("oom", "recompile"),
}
"""For each kind, those that can be its cause. It is then told as their evidence."""
_MOST_OF_THE_COST = 0.5
_AFTER_A_HANG_NS = 60 * SECOND_NS


def worst_first(findings: list[Finding]) -> list[Finding]:
    findings = _merged(findings)
    causes = {id(effect): next((each for each in findings if _explains(each, effect)), None) for effect in findings}
    kept: dict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=_order):
        if not causes[id(finding)]:
            effects = [f"As a result: {each.summary}" for each in findings if causes[id(each)] is finding]
            kept[finding.kind].append(replace(finding, evidence=[*finding.evidence, *effects]))
    for alike in kept.values():
        if more := len(alike[MAX_OF_A_KIND:]):
            alike[0].evidence.append(f"{more} more of this kind are left out; choose a time or a rank to see them.")
    return sorted((finding for alike in kept.values() for finding in alike[:MAX_OF_A_KIND]), key=_order)


def _order(finding: Finding) -> tuple[int, int]:
    """What stops a job or spoils its results comes first, in the order in which it happened."""
    if finding.kind in STOPPING:
        return 0, finding.end_ns if finding.kind in ("crash", "oom") else finding.start_ns
    return 1, -finding.lost_ns


def _merged(findings: list[Finding]) -> list[Finding]:
    """One finding for the ranks that have the same trouble in the same function, with the figures of the worst."""
    alike: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in findings:
        is_of_one_rank = finding.kind in ("hang", "gpu-error", "gpu-throttled") or not finding.culprits
        function = finding.place and finding.place.function
        alike[id(finding) if is_of_one_rank else (finding.kind, function, finding.advice)].append(finding)
    merged = []
    for group in alike.values():
        worst = min(group, key=_order)
        culprits = list(dict.fromkeys(culprit for finding in group for culprit in finding.culprits))
        remark = [f"The figures are those of {worst.culprits[0].address}, which lost most."] if len(group) > 1 else []
        merged.append(replace(worst, culprits=culprits, evidence=[*worst.evidence, *remark]))
    return merged


def _explains(cause: Finding, effect: Finding) -> bool:
    if effect.kind == "crash":  # a timeout ends a hang, and a rank fails when its worker or its peer is killed
        is_after_hang = cause.kind == "hang" and 0 <= effect.end_ns - cause.start_ns < cause.lost_ns + _AFTER_A_HANG_NS
        return is_after_hang or (cause.kind == "oom" and abs(effect.end_ns - cause.end_ns) < _AFTER_A_HANG_NS)
    overlaps = overlap((cause.start_ns, cause.end_ns), (effect.start_ns, effect.end_ns))
    if cause.kind not in _CAUSES.get(effect.kind, ()) or not (overlaps or cause.kind == "oom"):
        return False
    if effect.kind == "straggler" and effect.culprits and cause.culprits != effect.culprits:
        return False  # what all ranks suffer from does not make one of them slower
    return cause.lost_ns >= _MOST_OF_THE_COST * effect.lost_ns
