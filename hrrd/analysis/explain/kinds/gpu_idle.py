"""A GPU that is idle for much of the loop's time, in no pattern that another kind knows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hrrd.analysis.explain.facts import JobFacts, Rank, Stretch
from hrrd.analysis.explain.finding import Finding, at, with_gpus
from hrrd.analysis.gpu_idle.activity import Activity
from hrrd.analysis.gpu_idle.results import gpu_name
from hrrd.analysis.gpu_idle.use import Use
from hrrd.analysis.gpu_idle.verdict import MOST_SHARE
from hrrd.analysis.marks import TRAINING, Mark
from hrrd.quantities import duration

KIND = "gpu-idle"

_LEAST_SHARE = 0.25
_IN_USE = 0.02


def find(job: JobFacts) -> Iterator[Finding]:
    for rank, gpu in with_gpus(job):
        if (stretch := idle_stretch(rank)) and (finding := _explain(rank, gpu, stretch)):
            yield finding


def idle_stretch(rank: Rank) -> Stretch | None:
    """When the GPU was idle for much of the time. None for one that the job hardly used."""
    if not rank.gpu or rank.gpu.activity.busy_ns < _IN_USE * rank.gpu.activity.observed_ns:
        return None
    ends = rank.bin_edges_ns[1:].astype(np.int64)
    idle, _ = rank.gpu.activity.split(ends, np.full_like(ends, rank.bins.step_ns))
    return rank.worst_stretch(idle * rank.steady_ns, _LEAST_SHARE)


def long_stalls(gpu: Use, stretch: Stretch) -> Activity | None:
    """The GPU's activity with its stalls marked, if those that the readings resolve make up most of its idle time."""
    activity, _ = gpu.activity.within(*stretch.span).resolving(gpu.resolution.ns, gpu.resolution.lag_ns)
    return activity if activity.resolved_idle_ns >= MOST_SHARE * activity.idle_ns > 0 else None


def _explain(rank: Rank, gpu: Use, stretch: Stretch) -> Finding | None:
    time = rank.time_in(stretch)
    serving = time.marked(Mark.INPUT | Mark.SERVER)
    if serving.total_ns > stretch.lost_ns / 2 and not time.keeps_showing(TRAINING | Mark.LOADER):
        return None  # a server has no requests
    name, place = gpu_name(gpu.figures() | {"rank": None}), None
    if not (activity := long_stalls(gpu, stretch)):
        evidence = [
            f"The pauses are too short to tell what filled them: readings resolve {duration(gpu.resolution.ns)}."
        ]
    else:
        in_stalls = time.weighted(activity.split(time.end_ns, time.span_ns)[0])
        place = in_stalls.main_place()
        # With waits, time that no row covers was not sampled. Without them, the thread slept somewhere unknown.
        known_ns = in_stalls.total_ns if rank.process.has_waits else activity.resolved_idle_ns
        share = in_stalls.by_function()[place.function] / known_ns if place else 0
        place = place if share >= MOST_SHARE else None
        evidence = [
            f"{place.function} filled {min(1, share):.0%} of the stalls." if place else "No function stands out."
        ]
    text = f"left {name} idle {stretch.share:.0%} of the time" + f", mostly{at(place)}" * bool(place) + "."
    advice = "Overlap the CPU's work with the GPU's: move it to another thread or process, or do it in fewer steps."
    return Finding.over(stretch, KIND, rank, text, place, evidence, advice, "gpu-idle")
