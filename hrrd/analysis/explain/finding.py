"""A finding, and the checks that a kind of finding makes before it looks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hrrd.analysis.call_paths import CodePlace
from hrrd.analysis.explain.facts import JobFacts, Rank, Stretch
from hrrd.analysis.explain.process_facts import ProcessFacts
from hrrd.analysis.gpu_idle.use import Use
from hrrd.quantities import listed, number_ranges
from hrrd.records import PYTHON_FRAMES

OTHER_HOSTS = "Pack the job's other hosts, and give hrrd explain all the packs."

_MOST_NAMED, _MOST_HOSTS_NAMED, _MOST_RANGES = 4, 2, 16
_NEARLY_ALL = 0.9


class CannotCheckError(Exception):
    """The recording lacks what a kind of finding needs. The text says what, and how to get it."""


@dataclass
class Finding:
    """One thing that went wrong. Its summary is the culprits' names followed by `predicate`, in the past tense.

    Without culprits, `predicate` is the whole summary. `detail` is the command that shows more.
    """

    kind: str
    culprits: list[ProcessFacts]
    predicate: str
    start_ns: int
    end_ns: int
    lost_ns: int
    place: CodePlace | None
    evidence: list[str]
    advice: str
    detail: Literal["report", "dump", "gpu-idle"] = "report"
    is_guess: bool = False

    @classmethod
    def over(
        cls,
        stretch: Stretch,
        kind: str,
        rank: Rank,
        predicate: str,
        place: CodePlace | None,
        evidence: list[str],
        advice: str,
        detail: Literal["report", "gpu-idle"] = "report",
    ) -> Finding:
        """Of time that a rank lost, step after step."""
        is_guess = detail == "gpu-idle" and rank.gpu is not None and rank.gpu.assignment == "guessed"
        evidence = [*evidence, *(rank.gpu.remarks if is_guess and rank.gpu else ())]
        return cls(kind, [rank.process], predicate, *stretch[:3], place, evidence, advice, detail, is_guess)

    @property
    def summary(self) -> str:
        if not self.culprits:
            return self.predicate
        who = names_of(self.culprits)
        return f"{who.replace('rank', 'Rank', 1) if who.startswith('rank') else who} {self.predicate}"


def names_of(processes: Sequence[ProcessFacts]) -> str:
    """Such as `ranks 0-2, 5`, `rank 3 on node2`, or `python train.py (pid 42)`."""
    hosts = sorted({process.shown_host for process in processes if process.shown_host})
    where = f" on {len(hosts)} hosts" if len(hosts) > _MOST_HOSTS_NAMED else f" on {' and '.join(hosts)}" * bool(hosts)
    if any(process.rank is None for process in processes):
        pids = listed((str(process.pid) for process in processes), _MOST_NAMED)
        return f"{processes[0].name} (pid{'s' * (len(processes) > 1)} {pids}){where}"
    ranks = {process.rank or 0 for process in processes}
    return f"rank{'s' * (len(ranks) > 1)} {listed(number_ranges(ranks), _MOST_RANGES)}{where}"


def at(place: CodePlace | None) -> str:
    """For the end of a clause."""
    return f" in {place}" if place else ""


def with_waits(job: JobFacts) -> list[Rank]:
    """The ranks whose short waits have stacks, and those that hardly waited."""

    def hardly_waited(rank: Rank) -> bool:
        return bool(rank.steady_time.on_cpu().total_ns > _NEARLY_ALL * rank.steady_ns.sum())

    if ranks := [rank for rank in with_stacks(job) if rank.process.has_waits or hardly_waited(rank)]:
        return ranks
    process = job.ranks[0].process
    if reason := process.problems.get("waits"):
        raise CannotCheckError(f"waits have no stacks: {reason}")
    raise CannotCheckError("no waits with stacks were recorded; that takes --off-cpu and CAP_PERFMON")


def with_stacks(job: JobFacts) -> list[Rank]:
    """The ranks that have frames of Python, or of the user's program."""
    if ranks := [rank for rank in job.ranks if rank.time.path.any()]:
        return ranks
    problems = job.ranks[0].process.problems
    reason = problems.get(PYTHON_FRAMES) or problems.get("sampling")
    raise CannotCheckError("no stack has a frame of Python or of the job's own program" + f": {reason}" * bool(reason))


def with_gpus(job: JobFacts) -> list[tuple[Rank, Use]]:
    """The ranks that used a GPU, each with the one that it used most."""
    if found := [(rank, rank.gpu) for rank in job.ranks if rank.gpu]:
        return found
    raise CannotCheckError(job.why_no_gpu)
