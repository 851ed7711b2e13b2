"""A process that the kernel killed for want of memory."""

from __future__ import annotations

from collections.abc import Iterator

from hrrd.analysis.call_paths import CodePlace
from hrrd.analysis.explain.facts import JobFacts
from hrrd.analysis.explain.finding import Finding, at
from hrrd.analysis.explain.kinds.crash import lost_work
from hrrd.analysis.explain.kinds.memory_growth import find_growth, likely_cause
from hrrd.analysis.explain.process_facts import ProcessFacts
from hrrd.analysis.explain.thread_time import ThreadTime
from hrrd.analysis.marks import Mark
from hrrd.analysis.query import SECOND_NS
from hrrd.quantities import size
from hrrd.records import CGROUP_MEMORY_LIMIT, RESIDENT

KIND = "oom"

_LAST_NS = 3 * SECOND_NS


def find(job: JobFacts) -> Iterator[Finding]:
    for process in job.processes:
        if not (process.end or {}).get("oom_kill"):
            continue
        end_ns = process.end_ns
        limit, resident = (process.level(series, end_ns) for series in (CGROUP_MEMORY_LIMIT, RESIDENT))
        evidence = [
            f"It had {size(resident) if resident else 'an unknown amount'} resident at the last reading, and "
            + (f"its cgroup's limit was {size(limit)}." if limit else "its cgroup had no limit that hrrd could see.")
        ]
        if growth := find_growth(process.readings.get(RESIDENT), ((3 * process.start_ns + end_ns) // 4, end_ns)):
            evidence.append(f"It had grown by {size(60 * growth.bytes_per_second)} a minute, {growth}.")
        place, cause = likely_cause(process, growth) if growth else _last_taker(process)
        start_ns, lost = lost_work(job, end_ns)
        text = f"ran out of memory at {job.clock(end_ns)}, and the kernel killed it."
        advice = "Find what it keeps from step to step" if growth else "Use smaller batches or fewer workers"
        advice += ", or raise the limit."
        details = [*evidence, cause, lost]
        yield Finding(
            KIND, [process], text, start_ns, end_ns, end_ns - start_ns, place, details, advice, "report", bool(place)
        )


def _last_taker(process: ProcessFacts) -> tuple[CodePlace | None, str]:
    """For memory that ran out all at once."""
    last = (process.end_ns - _LAST_NS, process.end_ns)
    time = ThreadTime.joined(process.paths, [thread.within(last) for thread in process.threads.values()])
    if place := time.marked(Mark.PAGE_FAULT).main_place():
        return place, f"In its last seconds it took new memory mostly{at(place)}."
    return None, "The samples do not show which code took the memory."
