"""A loop, or its loader, that waits for a disk or a file server."""

from __future__ import annotations

from collections.abc import Iterator

from hrrd.analysis.explain.facts import JobFacts, Rank, Stretch
from hrrd.analysis.explain.finding import CannotCheckError, Finding, at, with_waits
from hrrd.analysis.explain.kinds.data_loader import producers, starved
from hrrd.analysis.explain.thread_time import ThreadTime
from hrrd.analysis.marks import Mark
from hrrd.quantities import duration

KIND = "slow-storage"

_LEAST_SHARE = 0.2
_ADVICE = "Copy the data to a local disk, read fewer and larger files, or read further ahead with more workers."


def find(job: JobFacts) -> Iterator[Finding]:
    ranks = with_waits(job)
    if not any(rank.process.has_kernel_names for rank in ranks):
        raise CannotCheckError("the kernel's functions have no names; that takes CAP_SYSLOG")
    for rank in ranks:
        own = _in_storage(rank.steady_time)
        if stretch := rank.worst_stretch(rank.per_bin(own), _LEAST_SHARE):
            yield _finding(rank, stretch, own.within(stretch.span), "The loop's own thread")
        elif stretch := starved(rank):
            making = ThreadTime.joined(job.paths, [helper.time for helper in producers(rank, stretch)])
            if (theirs := _in_storage(making)).total_ns > making.total_ns / 2:
                yield _finding(rank, stretch, theirs, "The loop waited for its loader, which")


def _in_storage(time: ThreadTime) -> ThreadTime:
    return time.marked(Mark.ASLEEP).marked(Mark.STORAGE).without(Mark.CHECKPOINT | Mark.COMPILE | Mark.IMPORT)


def _finding(rank: Rank, stretch: Stretch, time: ThreadTime, who: str) -> Finding:
    place, verb = time.main_place(), "writing" if time.share(Mark.FILE_WRITE) > 0.5 else "reading"
    text = f"waited for storage {stretch.share:.0%} of the time, {verb}{at(place)}."
    evidence = [f"{who} slept for {duration(time.total_ns)} in the kernel's code for files and disks."]
    advice = _ADVICE if verb == "reading" else "Write less often, without fsync, or from another thread."
    return Finding.over(stretch, KIND, rank, text, place, evidence, advice)
