"""A loop whose kernels are so small that the CPU cannot launch them fast enough."""

from __future__ import annotations

from collections.abc import Iterator

from hrrd.analysis.explain.facts import JobFacts
from hrrd.analysis.explain.finding import Finding, at, with_gpus
from hrrd.analysis.explain.kinds.gpu_idle import idle_stretch
from hrrd.analysis.explain.thread_time import ThreadTime
from hrrd.analysis.marks import Mark

KIND = "launch-bound"

_ON_CPU, _LAUNCHING, _MOST_IN_SYNCS = 0.7, 0.1, 0.1


def find(job: JobFacts) -> Iterator[Finding]:
    for rank, _ in with_gpus(job):
        if not (stretch := idle_stretch(rank)):
            continue
        own = rank.time_in(stretch)
        backward = (helper.time.marked(Mark.BACKWARD).within(stretch.span).on_cpu() for helper in rank.helpers)
        time, wall_ns = (
            ThreadTime.joined(job.paths, [own.without(Mark.ASLEEP), *backward]),
            stretch.lost_ns / stretch.share,
        )
        launching, syncing = time.share(Mark.GPU_LAUNCH), time.share(Mark.GPU_SYNC)
        if time.total_ns >= _ON_CPU * wall_ns and launching >= _LAUNCHING and syncing < _MOST_IN_SYNCS:
            place = own.marked(Mark.GPU_LAUNCH).main_place()
            text = f"left the GPU idle {stretch.share:.0%} of the time, by launching many small kernels{at(place)}."
            evidence = [
                f"The loop filled a CPU, with {launching:.0%} in launches and {syncing:.0%} waiting for the GPU."
            ]
            advice = "Use larger batches, fused operators, torch.compile or CUDA graphs."
            yield Finding.over(stretch, KIND, rank, text, place, evidence, advice, "gpu-idle")
