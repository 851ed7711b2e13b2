"""The facts about a job that every kind of finding shares: its ranks, their loops, and their GPUs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from hrrd.analysis.call_paths import CallPaths
from hrrd.analysis.curves import Floats, Steps
from hrrd.analysis.explain.process_facts import OWN_CPU, SHORT_CHILDREN_CPU, ProcessFacts, read_process, whole_number
from hrrd.analysis.explain.progress import LoopProgress, Pause, find_progress
from hrrd.analysis.explain.thread_time import Span, ThreadTime, share_inside
from hrrd.analysis.gpu_idle.evidence import Evidence
from hrrd.analysis.gpu_idle.use import Use, assign_gpus
from hrrd.analysis.jobs import Member, with_descendants
from hrrd.analysis.marks import TRAINING, Mark
from hrrd.analysis.query import SECOND_NS, Query
from hrrd.archive.format.window import to_datetime
from hrrd.archive.read.listing import Host
from hrrd.records import WORLD_SIZE_LABEL, Series, is_python_interpreter

RECURRING = 3
"""What has happened so often is part of how the job runs."""

_MAX_BINS = 1200
_RANKS_OF_A_HOST, _LARGEST_WORLD = 16, 1 << 20
_SHORTEST_STRETCH_NS, _ENOUGH_STRETCH_NS, _ENOUGH_STRETCH_SHARE = 4 * SECOND_NS, 60 * SECOND_NS, 0.4
_MAIN_THREAD_CPU_SHARE = 0.05
_IN_A_JOB = TRAINING | Mark.COLLECTIVE


class Stretch(NamedTuple):
    """A time in which a rank lost `lost_ns` to one cause, which is `share` of the time in which it ran its loop."""

    start_ns: int
    end_ns: int
    lost_ns: int
    share: float

    @property
    def span(self) -> Span:
        return self.start_ns, self.end_ns


class Helper(NamedTuple):
    """A thread of a rank's process, or of one of its descendants, other than the one that runs the loop."""

    process: ProcessFacts
    tid: int
    time: ThreadTime

    def __str__(self) -> str:
        if self.tid == self.process.pid:
            return f"{self.process.name} (pid {self.tid})"
        return f"thread {self.process.thread_names[self.tid]} ({self.tid})"


@dataclass
class _LoopThread:
    """The thread that runs a process's loop, if it has one."""

    tid: int
    time: ThreadTime
    end_ns: int

    @cached_property
    def progress(self) -> LoopProgress | None:
        """That of a rank's worker is never asked for."""
        return find_progress(self.time, self.end_ns) if len(self.time) else None


@dataclass(eq=False)
class Leader:
    """A process that runs the job's loop, whether or not it has a rank's number. `tid` is the loop's thread."""

    process: ProcessFacts
    descendants: list[ProcessFacts]
    tid: int
    progress: LoopProgress | None
    gpu: Use | None

    @property
    def time(self) -> ThreadTime:
        return self.process.threads.get(self.tid) or ThreadTime.joined(self.process.paths, [])


@dataclass(eq=False)
class Rank(Leader):
    """A leader, seen beside the others of its job.

    `steady` is when it ran the loop, without the job's rare pauses. Amounts over time are arrays over `bins`.
    """

    steady: list[Span]
    bins: Steps

    @property
    def helpers(self) -> list[Helper]:
        processes = (self.process, *self.descendants)
        return [Helper(p, tid, time) for p in processes for tid, time in p.threads.items() if tid != self.tid]

    @property
    def steady_time(self) -> ThreadTime:
        return _steady_time(self)

    @cached_property
    def bin_edges_ns(self) -> Floats:
        return self.bins.start_ns + self.bins.step_ns * np.arange(self.bins.count + 1.0)

    @cached_property
    def steady_ns(self) -> Floats:
        ends = self.bin_edges_ns[1:].astype(np.int64)
        return self.bins.step_ns * share_inside(self.steady, ends, np.full_like(ends, self.bins.step_ns))

    def per_bin(self, time: ThreadTime) -> Floats:
        return self.bins.spread(time.end_ns, time.span_ns, time.weight_ns)

    def rise_per_bin(self, series: Series) -> Floats:
        """Of one of its process's counters, while it was steady."""
        if not (found := self.process.readings.get(series)):
            return np.zeros(self.bins.count)
        return self.bins.spread(found.time_ns, found.span_ns, found.value) * self.steady_ns / self.bins.step_ns

    def worst_stretch(self, lost_ns: Floats, least_share: float) -> Stretch | None:
        """The stretch in which the loss exceeds a share of the time by most, if that is long enough to tell."""
        lost_ns = np.minimum(lost_ns, 2 * self.steady_ns)
        excess = np.append(0, np.cumsum(lost_ns - least_share * self.steady_ns))
        last = int(np.argmax(excess - np.minimum.accumulate(excess)))
        first = last - int(np.argmin(excess[last::-1]))
        length_ns, whole_ns = self.steady_ns[first:last].sum(), self.steady_ns.sum()
        if length_ns < max(_SHORTEST_STRETCH_NS, min(_ENOUGH_STRETCH_NS, _ENOUGH_STRETCH_SHARE * whole_ns)):
            first, last, length_ns = 0, self.bins.count, whole_ns  # a rare cause can still be large over all
            if whole_ns < _SHORTEST_STRETCH_NS or excess[-1] <= 0:
                return None
        total_ns = min(length_ns, lost_ns[first:last].sum())
        start_ns, end_ns = np.clip(self.bin_edges_ns[[first, last]], self.steady[0][0], self.steady[-1][1])
        return Stretch(int(start_ns), int(end_ns), int(total_ns), total_ns / length_ns)

    def time_in(self, stretch: Stretch) -> ThreadTime:
        return self.steady_time.within(stretch.span)


@lru_cache(_RANKS_OF_A_HOST)
def _steady_time(rank: Rank) -> ThreadTime:
    """It is as large as the rank's own rows, so it is not kept for every rank of a large job."""
    return rank.time.within(*rank.steady)


@dataclass(eq=False)
class JobFacts:
    """One job or, where it was restarted, one generation of its ranks."""

    processes: list[ProcessFacts]
    ranks: list[Rank]
    paths: CallPaths
    why_no_gpu: str

    @property
    def wall_offset_ns(self) -> int:
        return self.processes[0].member.summary.wall_offset_ns

    @cached_property
    def hosts(self) -> list[Host]:
        return list(dict.fromkeys(rank.process.member.host for rank in self.ranks))

    @property
    def is_live(self) -> bool:
        """Whether its end is the present, which that of a pack is not."""
        return self.is_running and any(rank.process.member.entry.is_being_written for rank in self.ranks)

    @property
    def missing_ranks(self) -> set[int] | None:
        """Those of the job that were not read. None if its size is not known."""
        labels = [rank.process.member.process.labels for rank in self.ranks]
        sizes = {whole_number(each.get(WORLD_SIZE_LABEL, "")) for each in labels}
        if len(sizes) > 1 or not (size := sizes.pop()) or size > _LARGEST_WORLD:
            return None
        return set(range(size)) - {rank.process.rank for rank in self.ranks}

    @property
    def start_ns(self) -> int:
        return min(rank.process.start_ns for rank in self.ranks)

    @cached_property
    def end_ns(self) -> int:
        return max(rank.process.end_ns for rank in self.ranks)

    @property
    def is_running(self) -> bool:
        return any(rank.process.end is None and rank.process.member.entry.is_running for rank in self.ranks)

    def cpus_used(self, span: Span) -> float:
        used_ns = sum(
            process.rise(series, span) for process in self.processes for series in (OWN_CPU, SHORT_CHILDREN_CPU)
        )
        return used_ns / max(1, span[1] - span[0])

    def clock(self, time_ns: int) -> str:
        """The time of day."""
        return f"{to_datetime(time_ns + self.wall_offset_ns):%T}"


def read_job(query: Query, members: list[Member]) -> Iterator[JobFacts]:
    """Each generation of a job's ranks on one host."""
    paths, gpus = CallPaths(), Evidence()
    readers = query.narrowed([member.entry for member in members]).read()
    processes = {
        member: read_process(member, segments, query, paths, gpus)
        for member, (_, segments) in zip(members, readers, strict=True)
    }
    uses = assign_gpus(members, gpus).uses if gpus.holdings or gpus.refusal else []
    why_no_gpu = "nothing shows which GPU the job used" if gpus.units else "the recording has no GPU readings"
    threads = {process: _loop_thread(process) for process in processes.values()}
    leaders = []
    for leader in _leaders(processes, threads):
        descendants = [processes[member] for member in with_descendants(leader.member.children)]
        own = (use for use in uses if leader.member in use.members and use.assignment != "unknown")
        gpu = max(own, key=lambda use: use.activity.busy_ns, default=None)
        leaders.append(Leader(leader, descendants, threads[leader].tid, threads[leader].progress, gpu))
    return by_generation(list(processes.values()), leaders, why_no_gpu)


def by_generation(processes: list[ProcessFacts], all_leaders: list[Leader], why_no_gpu: str) -> Iterator[JobFacts]:
    generations = _generations(all_leaders)
    for number, leaders in enumerate(generations):
        first = leaders[0].process
        start_ns = first.start_ns if number else 0
        next_ns = generations[number + 1][0].process.start_ns if number + 1 < len(generations) else None
        born = [p for p in processes if start_ns <= p.start_ns and (next_ns is None or p.start_ns < next_ns)]
        pauses = _rare([pause for leader in leaders if leader.progress for pause in leader.progress.pauses], leaders)
        bins = Steps(first.start_ns, max(leader.process.end_ns for leader in leaders), SECOND_NS, _MAX_BINS)
        ranks = [
            Rank(one.process, one.descendants, one.tid, one.progress, one.gpu, _steady_spans(one, pauses), bins)
            for one in sorted(leaders, key=lambda leader: (leader.process.rank or 0, leader.process.pid))
        ]
        yield JobFacts(born, ranks, first.paths, why_no_gpu)


def _loop_thread(process: ProcessFacts) -> _LoopThread:
    """The one that trains, or else the main thread, unless that only starts others."""
    threads = {
        tid: time
        for tid, time in process.threads.items()
        if (tid == process.pid or time.path.any()) and not time.has(Mark.LOADER_WORKER).any()
    }
    if not threads:
        return _LoopThread(process.pid, ThreadTime.joined(process.paths, []), process.end_ns)
    cpu_ns = {tid: time.without(Mark.IMPORT).on_cpu().total_ns for tid, time in threads.items()}

    def merit(tid: int) -> tuple[int, bool, int]:
        is_main_and_works = tid == process.pid and (
            cpu_ns[tid] >= _MAIN_THREAD_CPU_SHARE * max(cpu_ns.values()) or threads[tid].share(Mark.JOIN) < 0.5
        )
        return threads[tid].marked(_IN_A_JOB).in_own_code().total_ns, is_main_and_works, cpu_ns[tid]

    tid = max(threads, key=merit)
    return _LoopThread(tid, threads[tid], process.end_ns)


def _leaders(processes: dict[Member, ProcessFacts], threads: dict[ProcessFacts, _LoopThread]) -> list[ProcessFacts]:
    """The topmost processes that are ranks, or else that train or run a loop of the user's, or else the busiest."""

    def trains(process: ProcessFacts) -> bool:
        time = threads[process].time
        return time.keeps_showing(TRAINING) or time.in_own_code().keeps_showing(Mark.COLLECTIVE)

    def is_rank(process: ProcessFacts) -> bool:
        """A script that only starts the rank has its number too, and so do its workers."""
        member, is_brief = process.member, process.end_ns - process.start_ns < SECOND_NS
        is_program = threads[process].time.path.any() or is_python_interpreter(member.process.comm)
        is_worker = any(thread.has(Mark.LOADER_WORKER).any() for thread in process.threads.values())
        is_script = bool(member.children) and not (is_program or trains(process))
        return process.rank is not None and not (is_script or is_worker or is_brief)

    def loops(process: ProcessFacts) -> bool:
        return bool(threads[process].progress and threads[process].time.in_own_code())

    tests: tuple[Callable[[ProcessFacts], bool], ...] = (is_rank, trains, loops)
    for test in tests:
        if found := [process for process in processes.values() if test(process)]:
            below = set(with_descendants(child for process in found for child in process.member.children))
            return [process for process in found if process.member not in below] or found[:1]
    return [max(processes.values(), key=lambda process: process.rise(OWN_CPU, (process.start_ns, process.end_ns)))]


def _generations(leaders: list[Leader]) -> list[list[Leader]]:
    generations: list[list[Leader]] = []
    end_ns = -1
    for leader in sorted(leaders, key=lambda leader: leader.process.start_ns):
        if leader.process.start_ns > end_ns:
            generations.append([])
        generations[-1].append(leader)
        end_ns = max(end_ns, leader.process.end_ns)
    return generations


def _rare(pauses: list[Pause], leaders: list[Leader]) -> list[Span]:
    """Those that are far longer than any which recur."""
    lengths = sorted((pause.length_ns for pause in pauses), reverse=True)
    usual_ns = next(iter(lengths[RECURRING * len(leaders) - 1 :]), 0)
    return [pause.span for pause in pauses if pause.length_ns > RECURRING * usual_ns]


def _steady_spans(leader: Leader, pauses: list[Span]) -> list[Span]:
    process = leader.process
    if leader.progress:
        start_ns, end_ns = leader.progress[:2]
    else:
        imports = leader.time.marked(Mark.IMPORT).episodes(SECOND_NS)
        start_ns, end_ns = imports[0][1] if imports else process.start_ns, process.end_ns
    spans = []
    for first_ns, last_ns in (*sorted([*pauses, *process.gaps]), (end_ns, end_ns)):
        if min(first_ns, end_ns) > start_ns:
            spans.append((start_ns, min(first_ns, end_ns)))
        start_ns = max(start_ns, last_ns)
    return spans
