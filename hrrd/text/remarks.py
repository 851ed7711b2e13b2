"""What a report says is missing or damaged in a process's data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hrrd.analysis.results import ProcessReport
from hrrd.archive.format.window import to_datetime
from hrrd.quantities import duration, plural
from hrrd.text.terminal import more

_MAX_REMARKS = 5


def when(process: ProcessReport, time_ns: int) -> str:
    return f"{to_datetime(time_ns + process.get('wall_offset_ns', 0)):%F %T}"


def remarks_on(process: ProcessReport) -> Iterator[str]:
    yield from (f"Damage: {problem}" for problem in process["problems"][:_MAX_REMARKS])
    for gap in process["gaps"][:_MAX_REMARKS]:
        lost = f", {plural(gap['lost'], 'record')} lost" if gap["lost"] else ""
        span = duration(gap["end_ns"] - gap["start_ns"])
        yield f"Gap at {when(process, gap['start_ns'])} for {span}: {gap['reason']}{lost}"
    yield from (line.strip() for line in more(len(process["gaps"]) - _MAX_REMARKS, "gap"))
    for heading, reasons in (("Not counted", process["absent_counters"]), ("No names in", process["unnamed_modules"])):
        by_reason = defaultdict(list)
        for name, reason in reasons.items():
            by_reason[reason].append(name)
        for reason, names in list(by_reason.items())[:_MAX_REMARKS]:
            shown = names if len(names) <= _MAX_REMARKS else [*names[:_MAX_REMARKS], "..."]
            yield f"{heading} {', '.join(shown)}: {reason}"
    yield from (f"Source {source['source']} {source['state']}: {source['reason']}" for source in process["sources"])
