"""`hrrd diff` for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from hrrd.analysis.diff import Comparison, SideResult
from hrrd.printable import printable
from hrrd.quantities import duration
from hrrd.text.functions import MODULE_WIDTH, estimate_note, function_table
from hrrd.text.terminal import more, table

_UNEQUAL_LENGTHS = 0.02


def render_diff(result: Comparison, top: int) -> Iterator[str]:
    yield from _sides(result)
    yield ""
    changed = [function for function in result["functions"] if function["change"]]
    chosen = sorted(changed, key=lambda function: not function["significant"])[:top]
    if not chosen:
        yield "  No function changed."
        return
    per, mark = "/s" if result["per"] == "second" else "", "~" if result["estimated"] else ""
    rows = [
        [
            f"{mark}{function['change']:+.1%}{' ' if function['significant'] else '?'}",
            *(mark + _figure(result, side["self"]) + per for side in (function["a"], function["b"])),
            *(f"{side['self_samples']:,}" for side in (function["a"], function["b"])),
            function["name"],
            function["module"][:MODULE_WIDTH],
        ]
        for function in chosen
    ]
    yield from function_table(["change ", "A", "B", "A samples", "B samples", "function", "module"], rows)
    yield from more(len(changed) - len(chosen), "function")
    yield printable(
        f"  A change is in a function's own {result['weight']} per {result['per']}, as a share of all of A's."
    )
    if not all(function["significant"] for function in chosen):
        yield "  ? is within the noise of sampling. Record for longer, or raise -F."
    if mark:
        yield estimate_note(result["weight"])
    if per and abs(result["b"]["elapsed_ns"] / result["a"]["elapsed_ns"] - 1) > _UNEQUAL_LENGTHS:
        yield "  If both sides did the same work, compare their totals: --per run."


def _sides(result: Comparison) -> list[str]:
    rows = []
    for name, side in (("A", result["a"]), ("B", result["b"])):
        elapsed_ns, total, rate = _figures(side)
        figures = [duration(elapsed_ns), _figure(result, total), _figure(result, rate), f"{side['samples']:,}"]
        rows.append([name, *figures, side["selection"]])
    pairs = zip(_figures(result["a"]), _figures(result["b"]), strict=True)
    rows.append(["", *(f"{after / before - 1:+.1%}" if before else "-" for before, after in pairs), "", ""])
    return table(["", "elapsed", result["weight"], "a second", "samples", ""], rows, "<>>>><", "  ")


def _figures(side: SideResult) -> tuple[float, float, float]:
    return side["elapsed_ns"], side["total"], side["total"] * 1e9 / side["elapsed_ns"]


def _figure(result: Comparison, value: float) -> str:
    if result["unit"] == "ns":
        return duration(value)
    return f"{value:,.1f}" if 0 < value < 100 and value % 1 else f"{value:,.0f}"
