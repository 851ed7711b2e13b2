"""Groups a job's threads by their stacks, and puts first those that most likely hold the others up."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hrrd.analysis.dump.results import DumpedProcess, DumpedThread
from hrrd.analysis.marks import Mark, native_marks, python_marks
from hrrd.analysis.names import GIL_WAIT
from hrrd.analysis.results import FrameResult
from hrrd.records import is_own_code

_WAITS_FOR_A_LOCK = re.compile(rf"_*(GI_+)?(lll_lock_wait|pthread_(mutex|rwlock)_\w*lock)|{re.escape(GIL_WAIT)}")
_IDLE_PYTHON = re.compile(r"/(threading|queue|selectors|socket|connection|thread)\.py$")


class DumpedMember(NamedTuple):
    """A thread, with its process."""

    process: DumpedProcess
    thread: DumpedThread

    @property
    def is_main(self) -> bool:
        return self.thread["tid"] == self.process["pid"]


@dataclass
class ThreadGroup:
    """Threads with the same state and stack. The odd ones differ from their peers; idle ones are helpers."""

    members: list[DumpedMember]
    kind: Literal["odd", "ordinary", "idle"] = "ordinary"

    @property
    def waits_for_others(self) -> bool:
        """In a collective or a join, or for a child to end."""
        frames = self.members[0].thread["frames"]
        return any(_marks_of(frame) & (Mark.COLLECTIVE | Mark.JOIN) for frame in frames)


def _marks_of(frame: FrameResult) -> Mark:
    is_python = frame["kind"] == "python"
    return python_marks(frame["function"], frame["path"]) if is_python else native_marks(frame["function"])


def group_threads(job: list[DumpedProcess]) -> list[ThreadGroup]:
    alike: dict[tuple[bool, Hashable], list[DumpedMember]] = defaultdict(list)
    for process in job:
        program = _program(process)
        for thread in process["threads"]:
            member = DumpedMember(process, thread)
            frames = [frame for frame in thread["frames"] if frame["kind"] != "kernel"] or thread["frames"]
            places = tuple((frame["function"], frame["path"], frame["line"]) for frame in frames)
            key = thread["state"], thread["signal"], member.is_main, places
            alike[_is_idle_helper(member, program), key].append(member)
    groups = [ThreadGroup(members, "idle" if is_idle else "ordinary") for (is_idle, _), members in alike.items()]
    leading = _leading(job)

    def order(group: ThreadGroup) -> tuple[int, ...]:
        first = group.members[0]
        leads = any(address_of(member.process) in leading for member in group.members)
        is_minority = first.is_main and 2 * len(group.members) <= len(leading) + 1
        facts = (first.thread["state"] != "crashed", group.kind == "idle", not leads, not first.thread["frames"])
        return (*facts, group.waits_for_others, not is_minority, len(group.members), not first.is_main)

    groups.sort(key=order)
    _mark_odd([group for group in groups if any(m.is_main and address_of(m.process) in leading for m in group.members)])
    return groups


def address_of(process: DumpedProcess) -> tuple[str, int]:
    return process["host"], process["pid"]


def _parent_of(process: DumpedProcess) -> tuple[str, int]:
    return process["host"], process["parent_pid"]


def _leading(job: list[DumpedProcess]) -> set[tuple[str, int]]:
    """The ranks, without their launcher and their workers. In a job without ranks, all."""
    ranks = {address_of(process): process["labels"].get("rank") for process in job}
    leading = {address_of(each) for each in job if ranks[address_of(each)] not in (None, ranks.get(_parent_of(each)))}
    return leading or set(ranks)


def _mark_odd(main_threads: list[ThreadGroup]) -> None:
    """Only ranks, or siblings, are peers. Ranks that run are all in different places, so the others must agree."""
    if not main_threads or not main_threads[0].members[0].thread["frames"]:
        return
    first, *rest = main_threads
    process = first.members[0].process
    has_ranks = "rank" in process["labels"]
    others = [group for group in rest if has_ranks or _parent_of(group.members[0].process) == _parent_of(process)]
    is_outvoted = len(others) == 1 and len(others[0].members) > len(first.members)
    is_waited_for = bool(others) and not first.waits_for_others and all(group.waits_for_others for group in others)
    if is_outvoted or is_waited_for:
        first.kind = "odd"


def _program(process: DumpedProcess) -> str | None:
    """The file of a program that is not Python."""
    frames = next((thread["frames"] for thread in process["threads"] if thread["tid"] == process["pid"]), [])
    return frames[-1]["path"] if frames and all(frame["kind"] != "python" for frame in frames) else None


def _is_idle_helper(member: DumpedMember, program: str | None) -> bool:
    def is_own(frame: FrameResult) -> bool:
        return is_own_code(frame["path"]) if frame["kind"] == "python" else frame["path"] == program

    frames = member.thread["frames"]
    if member.is_main or member.thread["state"] not in ("sleeping", "unknown"):
        return False
    innermost_python = next((frame for frame in frames if frame["kind"] == "python"), None)
    if innermost_python and not _IDLE_PYTHON.search(innermost_python["path"]):
        return False
    return not any(is_own(frame) or _WAITS_FOR_A_LOCK.match(frame["function"]) for frame in frames)
