"""A loop that reads results back from the GPU so often that the GPU runs dry in between."""

from __future__ import annotations

from collections.abc import Iterator

from hrrd.analysis.explain.facts import JobFacts
from hrrd.analysis.explain.finding import Finding, at, with_gpus
from hrrd.analysis.explain.kinds.gpu_idle import idle_stretch, long_stalls
from hrrd.analysis.marks import Mark

KIND = "host-sync"

_LEAST_SHARE = 0.1


def find(job: JobFacts) -> Iterator[Finding]:
    """Time in a sync alone means only that the GPU is the limit."""
    for rank, gpu in with_gpus(job):
        if not (stretch := idle_stretch(rank)):
            continue
        time = rank.time_in(stretch)
        reading = time.marked(Mark.GPU_READBACK)
        # With long stalls, what the CPU does between the syncs is the cause, and not the syncs.
        if time.share(Mark.GPU_READBACK) >= _LEAST_SHARE and not long_stalls(gpu, stretch):
            place = reading.main_place()
            text = f"left the GPU idle {stretch.share:.0%} of the time, by reading results back{at(place)}."
            evidence = [
                f"The loop waited {time.share(Mark.GPU_READBACK):.0%} of the time for copies from the GPU. "
                "After each, the GPU has no work until the CPU has launched more."
            ]
            advice = "Keep values on the GPU, and call .item(), .cpu() or print on them only every so many steps."
            yield Finding.over(stretch, KIND, rank, text, place, evidence, advice, "gpu-idle")
