"""The kinds of finding. Each is a function of a job's facts, which raises CannotCheckError if those are too few."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from hrrd.analysis.explain.facts import JobFacts
from hrrd.analysis.explain.finding import Finding
from hrrd.analysis.explain.kinds import (
    checkpoint,
    cpu_throttled,
    crash,
    data_loader,
    garbage_collection,
    gil,
    gpu_error,
    gpu_idle,
    gpu_throttled,
    hang,
    host_sync,
    launch_bound,
    memory_growth,
    oom,
    oversubscribed,
    recompile,
    slow_storage,
    straggler,
)

KINDS: dict[str, Callable[[JobFacts], Iterable[Finding]]] = {
    module.KIND: module.find
    for module in (
        *(hang, straggler, data_loader, slow_storage, checkpoint, gil, garbage_collection, cpu_throttled),
        *(oversubscribed, host_sync, launch_bound, recompile, gpu_idle, gpu_throttled, gpu_error, memory_growth),
        *(oom, crash),
    )
}
OF_THE_WHOLE_JOB = (hang.KIND, straggler.KIND, oom.KIND, crash.KIND)
"""These compare all ranks. The others are looked for on each host alone."""
