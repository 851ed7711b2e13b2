"""Compares two selections by function."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hrrd.analysis.functions import FunctionRow, FunctionTable
from hrrd.analysis.names import Callee
from hrrd.analysis.query import OFF_CPU, SAMPLES, SECOND_NS, Query, is_time, stacks_of, unknown_weight
from hrrd.errors import ArchiveError

SIGNIFICANT = 3  # standard deviations


@dataclass
class Side:
    """`counted` is the exact total of the weight, where a counter has it."""

    weight: str
    processes: int
    elapsed_ns: int
    rows: list[FunctionRow] = field(default_factory=list)
    counted: int | None = None
    is_estimate: bool = False
    is_exact: bool = True

    @property
    def samples(self) -> int:
        return sum(row.own["samples"] for row in self.rows)

    @property
    def sampled(self) -> int:
        return sum(row.own["value"] for row in self.rows)

    @property
    def total(self) -> int:
        return self.sampled if self.counted is None else self.counted

    def as_json(self) -> dict[str, Any]:
        return {
            "processes": self.processes,
            "elapsed_ns": self.elapsed_ns,
            "samples": self.samples,
            "total": self.total,
        }


def _elapsed_ns(spans: list[tuple[int, int]]) -> int:
    """The time for which any of the processes lived."""
    elapsed_ns = reached_ns = 0
    for start_ns, end_ns in sorted(spans):
        elapsed_ns += max(0, end_ns - max(start_ns, reached_ns))
        reached_ns = max(reached_ns, end_ns)
    return elapsed_ns


def measure(query: Query, weight: str | None) -> Side:
    """With no `weight`, the event that triggered the first samples."""
    side, table = Side(weight or "", len(query.entries), _elapsed_ns(query.spans())), FunctionTable(query.names())
    known: dict[str, None] = {}
    counted: Counter[str] = Counter()
    for segment in query.segments():
        capture = segment.head.capture
        if len(segment.counts.time_ns):
            counted.update({c.name: int(d.sum()) for c, d in zip(capture.counters, segment.counts.deltas, strict=True)})
        for rows in stacks_of(segment):
            known |= dict.fromkeys(rows.weights)
            side.weight = side.weight or (capture.counters[0].name if rows.kind == SAMPLES else "")
            if side.weight in rows.weights:
                side.is_estimate |= rows.kind == SAMPLES and side.weight not in (SAMPLES, capture.counters[0].name)
                side.is_exact &= rows.kind == SAMPLES and capture.period == 1 and not side.is_estimate
                columns = {"value": rows.weights[side.weight], "samples": np.ones_like(rows.stack)}
                if rows.kind == OFF_CPU:
                    table.add_waits(segment.definitions, rows.stack, columns, columns["value"])
                else:
                    table.add(segment.definitions, rows.stack, columns)
    if not known or not side.elapsed_ns:
        raise ArchiveError(f"there are no samples to compare in the chosen part of {query.root.path}")
    if side.weight not in known:
        raise unknown_weight(side.weight or SAMPLES, known)
    side.rows, side.counted = list(table.rows()), counted.get(side.weight)
    return side


def compare(a: Side, b: Side, *, per_run: bool) -> dict[str, Any]:
    """Values are per second of elapsed time or, with `per_run`, totals. Each `change` is a share of all of A."""
    scales = [1.0 if per_run else SECOND_NS / side.elapsed_ns for side in (a, b)]
    builds = [{row.callee.build_id for row in side.rows} for side in (a, b)]
    same_builds = (builds[0] & builds[1]) - {None}
    functions: dict[str, dict[str, Any]] = defaultdict(lambda: {"a": Counter(), "b": Counter()})
    for key, side, scale in zip("ab", (a, b), scales, strict=True):
        for row in side.rows:
            function = functions[name := _common_name(row.callee, same_builds)]
            function |= {"name": name, "module": row.callee.module}
            function[key].update(self=row.own["value"] * scale, self_samples=row.own["samples"])
            # Functions that share a name may call one another, so their totals cannot be added.
            function[key]["total"] = max(function[key]["total"], function[key]["self"], row.total["value"] * scale)
    whole = a.total * scales[0] or 1
    # Counts of samples are taken as Poisson. If nothing changed, a value's variance is that value times `worth`.
    worth = sum(side.sampled * scale / side.samples for side, scale in zip((a, b), scales, strict=True))
    for function in functions.values():
        before, after = (function[key]["self"] for key in "ab")
        noise = 0 if a.is_exact and b.is_exact else math.sqrt(abs(before + after) / 2 * abs(worth))
        function |= {key: {n: function[key][n] for n in ("self", "total", "self_samples")} for key in "ab"}
        function |= {"change": (after - before) / whole, "significant": abs(after - before) > SIGNIFICANT * noise}
    before, after = a.total * scales[0], b.total * scales[1]
    is_counted = a.counted is not None and b.counted is not None
    return {
        "weight": a.weight,
        "unit": "ns" if is_time(a.weight) else "count",
        "per": "run" if per_run else "second",
        "estimated": a.is_estimate or b.is_estimate,
        "a": a.as_json(),
        "b": b.as_json(),
        "change": (after - before) / whole,
        "significant": is_counted or abs(after - before) > SIGNIFICANT * math.sqrt(abs((before + after) / 2 * worth)),
        "functions": sorted(functions.values(), key=lambda function: (-abs(function["change"]), function["name"])),
    }


def _common_name(callee: Callee, same_builds: set[str | None]) -> str:
    """A name that means the same in another build. Offsets do not, nor do a compiler's suffixes."""
    if callee.is_named:
        return callee.name.partition(" [clone .")[0].partition(".isra.")[0].partition(".constprop.")[0]
    return callee.name if callee.build_id in same_builds else f"[unnamed code in {callee.module}]"
