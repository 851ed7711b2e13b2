"""A process that died of a fault, or the rank whose failure ended the job."""

from __future__ import annotations

import signal
from collections.abc import Iterator

from hrrd.analysis.explain.facts import JobFacts, Rank
from hrrd.analysis.explain.finding import CannotCheckError, Finding, at, names_of
from hrrd.analysis.explain.process_facts import ProcessFacts
from hrrd.analysis.explain.thread_time import ThreadTime
from hrrd.analysis.marks import Mark
from hrrd.analysis.wording import describe_end, signal_name
from hrrd.records import CRASH_SIGNALS, CRASH_STACKS, is_python_interpreter

KIND = "crash"

_ADVICE: dict[int, str] = {
    signal.SIGABRT: "Its log has the reason, since code that aborts prints one first.",
    signal.SIGBUS: "Check that /dev/shm has room, and that no mapped file was cut short.",
    signal.SIGILL: "A library was probably built for a newer CPU than this one.",
}
_TOLD_TO_END = {128 + number for number in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)}


def find(job: JobFacts) -> Iterator[Finding]:
    crashed = [p for p in job.processes if p.crash or (p.end or {}).get("signal") in CRASH_SIGNALS]
    for process in crashed:
        yield _by_signal(job, process)
    # When one rank ends, the others fail for that reason alone.
    ended = [rank for rank in job.ranks if rank.process.has_exited and not rank.process.ended_well]
    first = min(ended, key=lambda rank: rank.process.end_ns, default=None)
    if first and not crashed and _has_failed(first.process):
        failed = [rank for rank in ended if _has_failed(rank.process)]
        yield _by_exit_code(job, next((rank for rank in failed if not _was_waiting(rank)), first))
    if unknown := [rank for rank in ended if not (rank.process.end or {}).keys() & {"signal", "exit_code"}]:
        raise CannotCheckError(f"the exit status of {names_of([rank.process for rank in unknown])} is not known")


def lost_work(job: JobFacts, end_ns: int) -> tuple[int, str]:
    """From when the job's work is lost, and a sentence on that."""
    saves = (rank.time.marked(Mark.CHECKPOINT).end_ns for rank in job.ranks)
    if saved_ns := max(int(times[times < end_ns].max(initial=0)) for times in saves):
        return saved_ns, f"The cost is the time since its last checkpoint, at {job.clock(saved_ns)}."
    return min(job.start_ns, end_ns), "No checkpoint was seen, so the cost is all the time that was examined."


def _has_failed(process: ProcessFacts) -> bool:
    """Other programs tell ordinary things by their exit code."""
    is_job = process.rank is not None or is_python_interpreter(process.member.process.comm)
    return is_job and (process.end or {}).get("exit_code", 0) not in (0, *_TOLD_TO_END)


def _last_in_own_code(rank: Rank) -> ThreadTime:
    time = rank.time.in_own_code()
    return time.rows(time.end_ns == time.end_ns.max(initial=0))


def _was_waiting(rank: Rank) -> bool:
    return bool(_last_in_own_code(rank).marked(Mark.COLLECTIVE))


def _by_signal(job: JobFacts, process: ProcessFacts) -> Finding:
    crash, place = process.crash, process.crash_place
    end_ns, number = (crash.time_ns, crash.signal) if crash else (process.end_ns, (process.end or {})["signal"])
    if crash:
        evidence = f"The signal came to thread {crash.thread.name} ({crash.thread.tid}); the dump has its stack."
    else:
        evidence = f"Its stack at that moment is not known: {process.problems.get(CRASH_STACKS, 'none was recorded')}."
    start_ns, lost = lost_work(job, end_ns)
    text = f"crashed with {signal_name(number)} at {job.clock(end_ns)}{at(place)}."
    advice = _ADVICE.get(number, "Look at the innermost native frames, and at what that line passes to them.")
    return Finding(KIND, [process], text, start_ns, end_ns, end_ns - start_ns, place, [evidence, lost], advice, "dump")


def _by_exit_code(job: JobFacts, rank: Rank) -> Finding:
    process, end_ns = rank.process, rank.process.end_ns
    start_ns, lost = lost_work(job, end_ns)
    text = f"{describe_end(process.end)} at {job.clock(end_ns)}" + ", as the first to fail" * (len(job.ranks) > 1) + "."
    evidence = ["An exception leaves no stack behind, so its line is not known.", lost]
    if place := _last_in_own_code(rank).main_place():
        evidence.insert(1, f"It was last seen{at(place)}.")
    advice = "Its log has the traceback." + " The other ranks' errors follow from this one." * (len(job.ranks) > 1)
    return Finding(KIND, [process], text, start_ns, end_ns, end_ns - start_ns, None, evidence, advice, "dump")
