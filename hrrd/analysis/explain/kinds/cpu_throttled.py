"""A job that its cgroup's CPU quota holds back."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hrrd.analysis.explain.facts import JobFacts
from hrrd.analysis.explain.finding import CannotCheckError, Finding
from hrrd.quantities import duration
from hrrd.records import CGROUP_CPU_LIMIT, CGROUP_THROTTLED

KIND = "cpu-throttled"

_LEAST_SHARE = 0.1


def find(job: JobFacts) -> Iterator[Finding]:
    if not (ranks := [rank for rank in job.ranks if CGROUP_THROTTLED in rank.process.readings]):
        raise CannotCheckError("the recording has no CPU figures of the job's cgroup")
    for rank in ranks:
        # The kernel adds up the throttled time of all CPUs, so it can exceed what one thread has lost.
        off_cpu_ns = (rank.steady_ns - rank.per_bin(rank.steady_time.on_cpu())).clip(0)
        if stretch := rank.worst_stretch(np.minimum(rank.rise_per_bin(CGROUP_THROTTLED), off_cpu_ns), _LEAST_SHARE):
            limit = rank.process.level(CGROUP_CPU_LIMIT, stretch.end_ns)
            quota = f" of {limit / 1000:g} CPUs" if limit else ""
            text = f"lost up to {stretch.share:.0%} of the time to the cgroup's CPU quota{quota}."
            evidence = [
                f"The cgroup was throttled for {duration(rank.process.rise(CGROUP_THROTTLED, stretch.span))}, "
                "summed over the CPUs.",
                f"The job used {job.cpus_used(stretch.span):.2f} CPUs.",
            ]
            advice = (
                "Raise the CPU limit, or run fewer threads and workers. "
                "Thread pools size themselves by the host's CPUs, not by the quota, so set OMP_NUM_THREADS."
            )
            yield Finding.over(stretch, KIND, rank, text, None, evidence, advice)
