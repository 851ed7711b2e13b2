"""A loop that waits for a CPU, because the job or the host has more threads at work than there are CPUs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hrrd.analysis.explain.facts import JobFacts, Rank, Stretch
from hrrd.analysis.explain.finding import CannotCheckError, Finding
from hrrd.analysis.marks import Mark
from hrrd.quantities import plural
from hrrd.records import ALLOWED_CPUS, MAIN_RUN_QUEUE_DELAY, OTHER_RUN_QUEUE_DELAY

KIND = "oversubscribed"

_LEAST_SHARE = 0.33
_FILLS_ITS_CPUS = 0.75


def find(job: JobFacts) -> Iterator[Finding]:
    ranks = [r for r in job.ranks if MAIN_RUN_QUEUE_DELAY in r.process.readings or r.process.has_waits]
    if not ranks:
        raise CannotCheckError("the recording has neither run-queue delays nor waits")
    for rank in ranks:
        time = rank.steady_time
        delay_ns = rank.per_bin(time.marked(Mark.PREEMPTED))
        if rank.tid == rank.process.pid:
            delay_ns = np.maximum(delay_ns, rank.rise_per_bin(MAIN_RUN_QUEUE_DELAY))
        in_pool_ns = rank.per_bin(time.marked(Mark.THREAD_POOL).without(Mark.PREEMPTED))
        if not rank.process.has_waits and in_pool_ns.any():
            in_pool_ns = rank.steady_ns - rank.per_bin(time.without(Mark.THREAD_POOL))
        # The loop also waits for those threads of its pool that have no CPU.
        for_pool_ns = np.minimum(in_pool_ns, rank.rise_per_bin(OTHER_RUN_QUEUE_DELAY) / 2)
        if stretch := rank.worst_stretch(np.maximum(delay_ns, for_pool_ns), _LEAST_SHARE):
            yield _explain(job, rank, stretch)


def _explain(job: JobFacts, rank: Rank, stretch: Stretch) -> Finding:
    used, allowed = job.cpus_used(stretch.span), rank.process.level(ALLOWED_CPUS, stretch.end_ns)
    delays = (MAIN_RUN_QUEUE_DELAY, OTHER_RUN_QUEUE_DELAY)
    queued = sum(p.rise(series, stretch.span) for p in job.processes for series in delays) / (
        stretch.end_ns - stretch.start_ns
    )
    text, evidence = f"waited for a CPU {stretch.share:.0%} of the time", [f"The job used {used:.1f} CPUs."]
    advice = "Run fewer threads, workers or ranks, or give the job CPUs of its own."
    if allowed:
        evidence.append(
            f"On average {queued:.1f} more of its threads were ready, and it may use {plural(allowed, 'CPU')}."
        )
        if used >= _FILLS_ITS_CPUS * allowed:
            text += ", because the job has more threads at work than CPUs"
            advice = "Run fewer threads (OMP_NUM_THREADS, torch.set_num_threads), workers or ranks, or allow more CPUs."
        else:
            text += ", because other work took the host's CPUs"
            advice = "Give the job CPUs of its own, or move the other work. hrrd top shows who is busy."
    return Finding.over(stretch, KIND, rank, f"{text}.", None, evidence, advice)
