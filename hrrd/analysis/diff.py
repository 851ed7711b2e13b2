"""Compares two selections by function."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal, TypedDict

import numpy as np

from hrrd.analysis.functions import FunctionRow, FunctionTable
from hrrd.analysis.names import Callee
from hrrd.analysis.query import OFF_CPU, SAMPLES, SECOND_NS, Query, is_time, stacks_of, unknown_weight
from hrrd.errors import ArchiveError

SIGNIFICANT = 3  # standard deviations


class SideResult(TypedDict):
    """What one side of a comparison is, and its whole value."""

    processes: int
    elapsed_ns: int
    samples: int
    total: int
    selection: str


class FunctionValues(TypedDict):
    """One function on one side."""

    self: float
    total: float
    self_samples: int


class FunctionChange(TypedDict):
    """One function on both sides. `change` is in its own value, as a share of all of A."""

    name: str
    module: str
    a: FunctionValues
    b: FunctionValues
    change: float
    significant: bool


class Regression(TypedDict):
    """A function, or `[total]`, that has grown by too much."""

    name: str
    change: float


class _ComparisonRequiredKeys(TypedDict):
    """The keys that every Comparison has."""

    weight: str
    unit: Literal["ns", "count"]
    per: Literal["run", "second"]
    estimated: bool
    a: SideResult
    b: SideResult
    change: float
    significant: bool
    functions: list[FunctionChange]


class Comparison(_ComparisonRequiredKeys, total=False):
    """The result of `hrrd diff`. It has `regressions` if a limit was given."""

    regressions: list[Regression]


@dataclass
class Side:
    """One side of a comparison, added up by function. `counted` is the weight's exact total, where a counter has it."""

    description: str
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

    def result(self) -> SideResult:
        return {
            "processes": self.processes,
            "elapsed_ns": self.elapsed_ns,
            "samples": self.samples,
            "total": self.total,
            "selection": self.description,
        }


def _elapsed_ns(spans: list[tuple[int, int]]) -> int:
    """The time for which any of the processes lived."""
    elapsed_ns = reached_ns = 0
    for start_ns, end_ns in sorted(spans):
        elapsed_ns += max(0, end_ns - max(start_ns, reached_ns))
        reached_ns = max(reached_ns, end_ns)
    return elapsed_ns


def measure(query: Query, description: str, weight: str | None) -> Side:
    """With no `weight`, the event that triggered the first samples."""
    side = Side(description, weight or "", len(query.entries), _elapsed_ns(query.spans()))
    table = FunctionTable(query.names())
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
        raise ArchiveError(f"there are no samples to compare in the chosen part of {query.selected.where}")
    if side.weight not in known:
        raise unknown_weight(side.weight or SAMPLES, known)
    side.rows, side.counted = list(table.rows()), counted.get(side.weight)
    return side


def compare(a: Side, b: Side, *, per_run: bool) -> Comparison:
    """Values are per second of elapsed time or, with `per_run`, totals. Each `change` is a share of all of A."""
    scale_a, scale_b = (1.0 if per_run else SECOND_NS / side.elapsed_ns for side in (a, b))
    same_builds = ({row.callee.build_id for row in a.rows} & {row.callee.build_id for row in b.rows}) - {None}
    values_a, values_b = _by_name(a, scale_a, same_builds), _by_name(b, scale_b, same_builds)
    modules = {_common_name(row.callee, same_builds): row.callee.module for row in (*a.rows, *b.rows)}
    whole = a.total * scale_a or 1
    # Counts of samples are taken as Poisson. If nothing changed, a value's variance is that value times `worth`.
    worth = a.sampled * scale_a / a.samples + b.sampled * scale_b / b.samples

    def is_significant(before: float, after: float, *, is_exact: bool) -> bool:
        noise = 0 if is_exact else math.sqrt(abs((before + after) / 2 * worth))
        return abs(after - before) > SIGNIFICANT * noise

    functions: list[FunctionChange] = [
        {
            "name": name,
            "module": module,
            "a": values_a[name],
            "b": values_b[name],
            "change": (values_b[name]["self"] - values_a[name]["self"]) / whole,
            "significant": is_significant(
                values_a[name]["self"], values_b[name]["self"], is_exact=a.is_exact and b.is_exact
            ),
        }
        for name, module in modules.items()
    ]
    before, after = a.total * scale_a, b.total * scale_b
    is_counted = a.counted is not None and b.counted is not None
    return {
        "weight": a.weight,
        "unit": "ns" if is_time(a.weight) else "count",
        "per": "run" if per_run else "second",
        "estimated": a.is_estimate or b.is_estimate,
        "a": a.result(),
        "b": b.result(),
        "change": (after - before) / whole,
        "significant": is_counted or is_significant(before, after, is_exact=False),
        "functions": sorted(functions, key=lambda function: (-abs(function["change"]), function["name"])),
    }


def find_regressions(comparison: Comparison, above_percent: float) -> list[Regression]:
    """The whole, and each function, if it has grown by more than this share of A and beyond noise."""
    changes = [("[total]", comparison["change"], comparison["significant"])]
    changes += [(row["name"], row["change"], row["significant"]) for row in comparison["functions"]]
    return [
        Regression(name=name, change=change)
        for name, change, is_significant in changes
        if is_significant and 100 * change > above_percent
    ]


def _by_name(side: Side, scale: float, same_builds: set[str | None]) -> dict[str, FunctionValues]:
    """A name that the side lacks has zeros."""
    functions: dict[str, FunctionValues] = defaultdict(lambda: {"self": 0, "total": 0, "self_samples": 0})
    for row in side.rows:
        values = functions[_common_name(row.callee, same_builds)]
        values["self"] += row.own["value"] * scale
        values["self_samples"] += row.own["samples"]
        # Functions that share a name may call one another, so their totals cannot be added.
        values["total"] = max(values["total"], values["self"], row.total["value"] * scale)
    return functions


def _common_name(callee: Callee, same_builds: set[str | None]) -> str:
    """A name that means the same in another build. Offsets do not, nor do a compiler's suffixes."""
    if callee.is_named:
        return callee.name.partition(" [clone .")[0].partition(".isra.")[0].partition(".constprop.")[0]
    return callee.name if callee.build_id in same_builds else f"[unnamed code in {callee.module}]"
