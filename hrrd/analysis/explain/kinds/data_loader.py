"""A loop that waits for its input, or spends its own time on making it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hrrd.analysis.explain.facts import Helper, JobFacts, Rank, Stretch
from hrrd.analysis.explain.finding import Finding, at, with_stacks, with_waits
from hrrd.analysis.explain.thread_time import ThreadTime
from hrrd.analysis.marks import TRAINING, Mark
from hrrd.quantities import duration, plural

KIND = "data-loader"

_LEAST_SHARE = 0.3
_OTHER_WAITS = Mark.COLLECTIVE | Mark.JOIN | Mark.SERVER | Mark.GIL
_NAMED_LIKE_A_LOADER = re.compile(r"(?i)(?<![a-z])(load|decode|(pre)?fetch|augment|preprocess|tokeni[sz]e)")
_BUSY_GPU = 0.9
_BUSY_PRODUCER = 0.5


def find(job: JobFacts) -> Iterator[Finding]:
    ranks = with_stacks(job)
    for rank in ranks:
        if (stretch := starved(rank)) and (finding := _explain(rank, stretch)):
            yield finding
    with_waits(job)


def waiting_for_input(rank: Rank) -> ThreadTime:
    return rank.steady_time.marked(Mark.LOADER | Mark.INPUT).without(_OTHER_WAITS)


def starved(rank: Rank) -> Stretch | None:
    """The stretch in which the loop spent much of its time on input, unless the GPU was busy all the same."""
    if not (stretch := rank.worst_stretch(rank.per_bin(waiting_for_input(rank)), _LEAST_SHARE)):
        return None
    busy = rank.gpu and rank.gpu.activity.within(*stretch.span)
    return None if busy and busy.busy_ns > _BUSY_GPU * busy.observed_ns > 0 else stretch


def producers(rank: Rank, stretch: Stretch) -> list[Helper]:
    """The loader's workers or, where it has none, the helpers that were at work for most of the time."""
    helpers = [
        helper._replace(time=helper.time.within(stretch.span)) for helper in rank.helpers if helper.time.path.any()
    ]
    workers = [helper for helper in helpers if helper.time.has(Mark.LOADER_WORKER).any()]
    at_work = [h._replace(time=h.time.without(Mark.INPUT | Mark.JOIN | Mark.GIL)) for h in workers or helpers]
    if workers:
        return at_work
    least_ns = _BUSY_PRODUCER * stretch.lost_ns
    busy = [helper for helper in at_work if helper.time.in_own_code().total_ns > least_ns]
    return [helper for helper in busy if helper.time.share(Mark.TIMER) < 0.99] or busy


def _explain(rank: Rank, stretch: Stretch) -> Finding | None:
    waiting, steady = waiting_for_input(rank).within(stretch.span), rank.time_in(stretch)
    is_inline = waiting.share(Mark.INPUT) < 0.5
    helpers = [] if is_inline else producers(rank, stretch)
    making = waiting if is_inline else ThreadTime.joined(waiting.paths, [helper.time for helper in helpers])
    is_loader = waiting.share(Mark.LOADER) >= 0.5 or making.share(Mark.LOADER) >= 0.5
    is_loader |= bool(helpers) and any(
        _NAMED_LIKE_A_LOADER.search(name) for name, _ in making.by_function().most_common(1)
    )
    if not (
        is_loader or steady.keeps_showing(TRAINING) or (helpers and rank.progress and making.share(Mark.ASLEEP) < 0.5)
    ):
        return None  # a server waits for input too
    place = making.main_place() or waiting.main_place()
    if is_inline:
        text = f"spent {stretch.share:.0%} of the time on loading data, mostly{at(place) or ' in library code'}."
        evidence = ["The loop's own thread loads it, so nothing else runs meanwhile."]
        advice = "Load in worker processes (num_workers), or do that work ahead of time."
    else:
        text = f"waited for data {stretch.share:.0%} of the time" + f", which was made{at(place)}" * bool(making) + "."
        evidence = [f"The loop waited{at(waiting.main_place())}."]
        advice = "Make that line cheaper, do its work ahead of time, or add workers if there are CPUs to spare."
    if place and making and not is_inline:
        share = making.by_function()[place.function] / making.total_ns
        who = str(helpers[0]) if len(helpers) == 1 else plural(len(helpers), "worker")
        evidence.append(
            f"{who} worked for {duration(making.total_ns)}, {share:.0%} of it in {place.function} "
            f"and {making.on_cpu().total_ns / making.total_ns:.0%} on the CPU."
        )
    return Finding.over(stretch, KIND, rank, text, place, evidence, advice)
