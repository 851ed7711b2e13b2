"""A job that made steady progress and then none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hrrd.analysis.call_paths import CodePlace
from hrrd.analysis.explain.facts import RECURRING, JobFacts, Rank
from hrrd.analysis.explain.finding import OTHER_HOSTS, CannotCheckError, Finding, at, names_of, with_stacks
from hrrd.analysis.explain.process_facts import ProcessFacts
from hrrd.analysis.explain.progress import PAUSE_STEPS, Pause
from hrrd.analysis.explain.standstill import Doing, Standstill, examine, last_stay
from hrrd.analysis.explain.thread_time import Span, overlap
from hrrd.analysis.marks import Mark
from hrrd.analysis.query import SECOND_NS
from hrrd.analysis.wording import describe_end
from hrrd.quantities import duration
from hrrd.records import PYTHON_FRAMES, SLEEPING_THREADS

KIND = "hang"
SHORTEST_NS = 10 * SECOND_NS

_MOST_TRIES = 8  # of one pause; to try every rank's copy on all ranks would take too long in a large job
_AT_FAULT = {Doing.STOPPED: "stopped by a signal", Doing.BLOCKED: "blocked", Doing.SPINNING: "spinning"}
_WAITS = {
    Mark.STORAGE: ("storage", "Check the filesystem or its server, and the kernel's log."),
    Mark.INPUT: ("input", "See what should send it, and give the wait a timeout."),
    Mark.LOCK: ("a lock", "Find the thread that holds the lock; the dump shows every thread."),
    Mark.JOIN: ("a thread or child to end", "See what that one waits for; the dump shows every thread."),
    Mark.TIMER: ("a timer", "If it polls, find out why what it waits for never comes, and give the loop a deadline."),
}


def find(job: JobFacts) -> Iterator[Finding]:
    if not (looping := [(rank, rank.progress) for rank in job.ranks if rank.progress]):
        with_stacks(job)
        raise CannotCheckError("the recording shows no steady loop; hrrd dump shows where each thread is")
    pauses = [_to_the_end(job, rank, pause) for rank, progress in looping for pause in _unusual(rank, progress.pauses)]
    told: list[Span] = []
    tried: list[Span] = []
    for pause in sorted(pauses):
        is_told = any(overlap(span, pause.span) for span in told)
        if is_told or sum(_is_like(span, pause) for span in tried) >= _MOST_TRIES:
            continue
        tried.append(pause.span)
        if finding := _explain(job, pause) or _explain_its_end(job, pause) or _explain_common_part(job, pause, pauses):
            told.append(pause.span)
            yield finding


def _is_like(span: Span, pause: Pause) -> bool:
    """Whether a span covers most of a pause, as another rank's copy of that pause does."""
    return 2 * (min(span[1], pause.end_ns) - max(span[0], pause.start_ns)) > pause.length_ns


def _to_the_end(job: JobFacts, rank: Rank, pause: Pause) -> Pause:
    """Hosts are packed one after the other, and a pause does not end where one host's pack does."""
    is_cut_off = not rank.process.has_exited and pause.end_ns >= rank.process.end_ns - SECOND_NS
    return pause._replace(end_ns=job.end_ns) if is_cut_off and len(job.hosts) > 1 else pause


def _explain_common_part(job: JobFacts, pause: Pause, pauses: list[Pause]) -> Finding | None:
    """Where hosts' clocks differ, the edges of one's pause hold the steps of another."""
    if len(job.hosts) == 1:
        return None
    alike = [other for other in pauses if _is_like(other.span, pause)]
    common = pause._replace(start_ns=max(each.start_ns for each in alike), end_ns=min(each.end_ns for each in alike))
    return _explain(job, common) if common.length_ns >= SHORTEST_NS else None


def _unusual(rank: Rank, pauses: list[Pause]) -> Iterator[Pause]:
    """A pause that keeps coming back to one line, and ends each time, is a part of a longer step."""
    places = [
        rank.time.within(((3 * pause.end_ns + pause.start_ns) // 4, pause.end_ns)).main_place() for pause in pauses
    ]
    for pause, place in zip(pauses, places, strict=True):
        in_same_place = (other for other, its_place in zip(pauses, places, strict=True) if its_place == place)
        alike = [other for other in in_same_place if 3 * other.length_ns > pause.length_ns]
        if pause.length_ns >= SHORTEST_NS and len(alike) < RECURRING:
            yield pause


def _explain(job: JobFacts, pause: Pause) -> Finding | None:
    ranks = [rank for rank in job.ranks if rank.process.start_ns < pause.start_ns]
    has_peers = len(ranks) > 1 or any(rank.process.rank is not None for rank in ranks)
    seen = [examine(rank, pause, has_peers=has_peers) for rank in ranks]
    waiting = [one for one in seen if one.doing is Doing.WAITING_FOR_PEERS]
    at_fault = [one for one in seen if one.doing in _AT_FAULT]
    if any(one.doing is Doing.WORKING and _has_paused(one.rank, pause) for one in seen):
        # While one rank saves or evaluates, the others may poll for a file of its.
        at_fault = [one for one in at_fault if one.time.share(Mark.TIMER | Mark.INPUT) < 0.5]
    if at_fault:
        return _stuck(job, pause, at_fault, waiting)
    if any(one.doing in (Doing.WORKING, Doing.IDLE, Doing.UNKNOWN) for one in seen):
        return None
    gone = [one.rank.process for one in seen if one.doing is Doing.GONE]
    evidence = [_steps(job, pause), *_where_they_wait(waiting)]
    if gone and waiting:
        text = f"ended at {job.clock(gone[0].end_ns)} ({describe_end(gone[0].end)}){_others(waiting)}."
        advice = "Look at its log. If it only ran out of data first, give every rank the same number of steps."
        return _finding(pause, gone, text, None, evidence, advice)
    if waiting and (unrecorded := [one.rank.process for one in seen if one.doing is Doing.UNRECORDED]):
        return _unrecorded(job, pause, unrecorded, waiting, evidence)
    if waiting:
        return _all_wait(job, pause, waiting, evidence)
    if not (on_gpu := [one for one in seen if one.doing is Doing.WAITING_FOR_GPU]):
        return None
    place = on_gpu[0].time.main_place()
    text = f"stopped making progress at {job.clock(pause.start_ns)}, waiting for its GPU{at(place)}."
    advice = "A kernel that was launched before this line does not end. CUDA_LAUNCH_BLOCKING=1 shows which."
    return _finding(pause, [on_gpu[0].rank.process], text, place, evidence, advice)


def _explain_its_end(job: JobFacts, pause: Pause) -> Finding | None:
    """A job often hangs after an evaluation or a checkpoint, before its next step."""
    stay = last_stay(job.ranks, pause) if pause.end_ns >= job.end_ns - SHORTEST_NS else None
    is_long = stay is not None and stay.length_ns >= max(SHORTEST_NS, PAUSE_STEPS * pause.step_ns)
    return _explain(job, stay) if stay and is_long else None


def _has_paused(rank: Rank, pause: Pause) -> bool:
    own = rank.progress.pauses if rank.progress else ()
    return any(overlap(other.span, pause.span) for other in own)


def _stuck(job: JobFacts, pause: Pause, at_fault: list[Standstill], waiting: list[Standstill]) -> Finding:
    """Of ranks that are stuck in different places, the fewest that agree most likely hold the others up."""
    groups = _by_place(at_fault)
    place, culprits = min(groups.items(), key=lambda group: (group[1][0].time.share(Mark.INPUT) > 0.5, len(group[1])))
    first = culprits[0]
    time = first.stuck.time if first.stuck else first.time
    evidence, advice = [_steps(job, pause)], "See what it waits for; the dump shows its whole stack."
    if first.stuck:
        evidence.append(f"Its loop waited for {first.stuck}{at(first.time.main_place())}.")
    is_spin = first.doing is Doing.SPINNING or (first.stuck is not None and time.share(Mark.ASLEEP) < 0.5)
    if first.doing is Doing.STOPPED:
        advice = "Something sent it SIGSTOP, or a debugger holds it. kill -CONT lets it go on."
    elif is_spin:
        evidence.append("It used the CPU, but stayed within a few lines. A long computation there would look the same.")
        advice = "Find out why that loop's condition never changes, and give the loop a deadline."
    elif mark := next((mark for mark in _WAITS if time.share(mark) > 0.5), None):
        evidence.append(f"It waited for {_WAITS[mark][0]}.")
        advice = _WAITS[mark][1]
    if not time.path.any():
        problems = first.rank.process.problems
        reason = problems.get(PYTHON_FRAMES) or problems.get(SLEEPING_THREADS) or "its stack has none of the job's code"
        evidence.append(f"Its line is not known: {reason}.")
    evidence += [f"Also stuck: {_names(group)}{at(other)}." for other, group in groups.items() if other != place]
    how = _AT_FAULT[Doing.SPINNING if is_spin else first.doing]
    text = f"stopped making progress at {job.clock(pause.start_ns)}, {how}{at(place)}{_others(waiting)}."
    processes = [one.stuck.process if one.stuck else one.rank.process for one in culprits]
    finding = _finding(pause, processes, text, place, [*evidence, *_where_they_wait(waiting)], advice)
    finding.is_guess = is_spin and not waiting
    return finding


def _unrecorded(
    job: JobFacts, pause: Pause, unrecorded: list[ProcessFacts], waiting: list[Standstill], evidence: list[str]
) -> Finding:
    """A host that dies leaves an archive that just stops. So does a pack that was made too early, but that says so."""
    if not (cut_off := [process for process in unrecorded if not process.member.entry.is_running]):
        text = f"From {job.clock(pause.start_ns)}, {_names(waiting)} waited; the other packs were made before that."
        return _finding(pause, [], text, None, evidence, f"Pack {names_of(unrecorded)} again.")
    verb = "were" if len(cut_off) > 1 else "was"
    text = f"{verb} last recorded at {job.clock(cut_off[0].end_ns)}, with no exit{_others(waiting)}."
    advice = "See whether that host went down or lost its network then, or whether only its recorder stopped."
    finding = _finding(pause, cut_off, text, None, evidence, advice)
    finding.is_guess = True
    return finding


def _all_wait(job: JobFacts, pause: Pause, waiting: list[Standstill], evidence: list[str]) -> Finding:
    when = job.clock(pause.start_ns)
    place, fewest = min((groups := _by_place(waiting)).items(), key=lambda group: len(group[1]))
    if len(groups) > 1 and 2 * len(fewest) < len(waiting):
        text = f"stopped at {when} in another collective than the others{at(place)}."
        advice = "Every rank must make the same collective calls in the same order. Look for a branch on the rank."
        finding = _finding(pause, [one.rank.process for one in fewest], text, place, evidence, advice)
        finding.is_guess = True
        return finding
    if job.missing_ranks == set():
        text = f"All {len(job.ranks):,} ranks wait, from {when}" + ", in different collectives" * (len(groups) > 1)
        advice = "No rank is stuck in its own code. Suspect the network, a GPU, or collective calls that do not match."
        return _finding(pause, [], f"{text}.", None, evidence, advice)
    cause = "they are in different collectives, or the cause is on another host"
    text = f"All ranks here wait, from {when}; {cause if len(groups) > 1 else 'the cause is on another host'}."
    advice = f"{OTHER_HOSTS} If all wait there too, or there are none, suspect the network"
    return _finding(pause, [], text, None, evidence, f"{advice}, a GPU, or collective calls that do not match.")


def _finding(
    pause: Pause, culprits: list[ProcessFacts], text: str, place: CodePlace | None, evidence: list[str], advice: str
) -> Finding:
    return Finding(KIND, culprits, text, *pause.span, pause.length_ns, place, evidence, advice, "dump")


def _by_place(ranks: list[Standstill]) -> dict[CodePlace | None, list[Standstill]]:
    groups: dict[CodePlace | None, list[Standstill]] = defaultdict(list)
    for one in ranks:
        groups[(one.stuck.time if one.stuck else one.time).main_place()].append(one)
    return groups


def _names(ranks: list[Standstill]) -> str:
    return names_of([one.rank.process for one in ranks])


def _others(waiting: list[Standstill]) -> str:
    return f"; {_names(waiting)} waited for it" if waiting else ""


def _where_they_wait(waiting: list[Standstill]) -> Iterator[str]:
    for place, group in _by_place(waiting).items():
        what = "in a collective" if group[0].time.share(Mark.COLLECTIVE) >= 0.5 else "for the GPU"
        yield f"Waiting {what}: {_names(group)}{at(place)}."


def _steps(job: JobFacts, pause: Pause) -> str:
    if pause.end_ns < job.end_ns - SECOND_NS:
        then = f"for {duration(pause.length_ns)}, up to {job.clock(pause.end_ns)}"
    else:
        then = f"in the {duration(pause.length_ns)} up to " + ("now" if job.is_live else "the end")
    return f"Before, a step took about {duration(pause.step_ns)} or less. Then none came {then}."
