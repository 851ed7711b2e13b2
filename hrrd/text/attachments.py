"""What other tools have added to a process's archive: HRR's HIP calls, and IKET's verdicts."""

from __future__ import annotations

from collections.abc import Iterator

from hrrd.analysis.results import Copies, HipResult
from hrrd.archive.files.iket_results import IketResult
from hrrd.quantities import plural, size
from hrrd.text.terminal import more, table


def hip_calls(hip: HipResult, top: int) -> Iterator[str]:
    rows = [[f"{row['count']:,}", "launch", row["kernel"][:200]] for row in hip["launches"][:top]]
    rows += [[f"{row['count']:,}", "copy", f"{row['api']}, {_copied(row)}"] for row in hip["copies"]]
    rows += [[f"{row['count']:,}", "synchronise", row["api"]] for row in hip["synchronisations"]]
    rows += [[f"{row['count']:,}", "other", row["api"]] for row in hip["other"][:top]]
    yield from table(["HIP calls", "", "from HRR's capture"], rows, "><<", "  ")


def _copied(row: Copies) -> str:
    if row["unsized"] == row["count"]:
        return "size unknown"
    return f"{'at least ' if row['unsized'] else ''}{size(row['bytes'])}"


def iket_verdicts(verdicts: list[IketResult], top: int) -> Iterator[str]:
    rows = []
    for verdict in verdicts[:top]:
        problems = [
            (f"{p['address']:#x}: " if p["address"] is not None else "") + p["reason"] for p in verdict["problems"][:1]
        ]
        result = f"REJECTED, {plural(verdict['problem_count'], 'problem')}" if not verdict["passed"] else "passed"
        rows.append([result, str(verdict["site_count"] or "-"), verdict["kernel"][:80], *(problems or [""])])
    yield from table(["IKET patch", "sites", "kernel", "first problem"], rows, "<><<", "  ")
    yield from more(len(verdicts) - top, "kernel")
