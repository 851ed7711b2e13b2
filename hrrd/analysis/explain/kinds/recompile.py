"""Code that is compiled again and again, long after the job has started."""

from __future__ import annotations

from collections.abc import Iterator

from hrrd.analysis.explain.facts import RECURRING, JobFacts
from hrrd.analysis.explain.finding import Finding, at, with_stacks
from hrrd.analysis.explain.thread_time import ThreadTime
from hrrd.analysis.marks import TRAINING, Mark
from hrrd.analysis.query import SECOND_NS

KIND = "recompile"

_LEAST_SHARE = 0.1
_STEP_WORK = TRAINING | Mark.LOADER


def find(job: JobFacts) -> Iterator[Finding]:
    for rank in with_stacks(job):
        compiling = rank.steady_time.marked(Mark.COMPILE)
        if not (stretch := rank.worst_stretch(rank.per_bin(compiling), _LEAST_SHARE)):
            continue
        time = rank.time_in(stretch)
        if (count := _compilations(time)) >= RECURRING:
            place = compiling.within(stretch.span).main_place()
            text = f"spent {stretch.share:.0%} of the time on compiling again and again{at(place)}."
            evidence = [f"It compiled at least {count} times after the loop had begun, with steps in between."]
            advice = (
                "TORCH_LOGS=recompiles names the guard that fails. "
                "Pad inputs to a few shapes, pass numbers as tensors, or compile with dynamic=True."
            )
            yield Finding.over(stretch, KIND, rank, text, place, evidence, advice)


def _compilations(time: ThreadTime) -> int:
    """A first call compiles once for each break in its graph. So only a step's other work tells two apart."""
    is_compiling = time.marked(Mark.COMPILE | _STEP_WORK).has(Mark.COMPILE)
    after_steps = int((is_compiling[1:] & ~is_compiling[:-1]).sum())
    return max(after_steps, len(time.marked(Mark.RECOMPILE).episodes(SECOND_NS // 20)))
