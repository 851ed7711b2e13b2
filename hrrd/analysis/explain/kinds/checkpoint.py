"""Checkpoints that come so often, or take so long, that they hold the loop up."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hrrd.analysis.explain.facts import RECURRING, JobFacts, Rank
from hrrd.analysis.explain.finding import Finding, at, with_stacks
from hrrd.analysis.explain.thread_time import ThreadTime
from hrrd.analysis.marks import TRAINING, Mark
from hrrd.analysis.query import SECOND_NS
from hrrd.quantities import duration

KIND = "checkpoint"

_LEAST_SHARE = 0.1
_MOSTLY_WRITING = 0.2
_APART_NS = SECOND_NS // 4
_SHORTEST_UNNAMED_NS = SECOND_NS // 3


def find(job: JobFacts) -> Iterator[Finding]:
    for rank in with_stacks(job):
        saving = _saving(rank)
        stretch = rank.worst_stretch(rank.per_bin(saving), _LEAST_SHARE)
        if not stretch:
            continue
        saving = saving.within(stretch.span)
        episodes = saving.episodes(_APART_NS)
        is_in_every_step = len(rank.time_in(stretch).marked(TRAINING).within(*episodes).episodes(1)) >= 2 * RECURRING
        if len(episodes) >= RECURRING or is_in_every_step:
            place = saving.main_place()
            text = f"spent {stretch.share:.0%} of the time on saving checkpoints{at(place)}."
            each = f"{len(episodes)} of them took {duration(saving.total_ns / len(episodes))} each"
            evidence = [
                f"{'One came in nearly every step' if is_in_every_step else each}, and the loop stood still meanwhile.",
                f"{saving.share(Mark.FILE_WRITE):.0%} of that time went into writing files.",
            ]
            advice = "Save less often, or in the background, as torch.distributed.checkpoint.async_save does."
            yield Finding.over(stretch, KIND, rank, text, place, evidence, advice)


def _saving(rank: Rank) -> ThreadTime:
    """What is known to save, and the functions that write to files for many steps' time at once."""
    time = rank.steady_time.without(Mark.MODEL | Mark.BACKWARD)  # activation checkpointing saves nothing
    parts, rest = [time.marked(Mark.CHECKPOINT)], time.without(Mark.CHECKPOINT | Mark.COMPILE)
    for function, writing_ns in rest.marked(Mark.FILE_WRITE).by_function().most_common(RECURRING):
        inside = rest.in_own_code(function)
        episodes = inside.episodes(_APART_NS)
        is_apart = rest.within(*episodes).total_ns < 1.2 * inside.total_ns
        is_long = np.median([end_ns - start_ns for start_ns, end_ns in episodes]) >= _SHORTEST_UNNAMED_NS
        if writing_ns >= _MOSTLY_WRITING * inside.total_ns and is_apart and is_long:
            parts.append(inside)
    return ThreadTime.joined(time.paths, parts)
