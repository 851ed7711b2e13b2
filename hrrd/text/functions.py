"""The report's tables of functions: on the CPU, in Python, and waiting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from hrrd.analysis.names import abbreviate
from hrrd.analysis.query import CPU_TIME, OFF_CPU, PYTHON, SAMPLES, is_time
from hrrd.text.terminal import duration, percent, plural, printable, screen_size, table

Json = dict[str, Any]

_ENDS = {
    "complete": "complete",
    "guessed": "complete by a guess",
    "cut_short": "cut short",
    "unreadable": "stopped at an unreadable binary",
    "not_unwound": "by frame pointers",
}
PYTHON_HINT = "This is a Python interpreter, but no Python function was captured. To see them, record with --python."


def amount(counter: str, value: float | None) -> str:
    return "-" if value is None else duration(value) if is_time(counter) else f"{value:,.0f}"


def more(count: int, noun: str) -> list[str]:
    return [f"  ... and {plural(count, f'more {noun}')}"] if count > 0 else []


def fitted(name: str, width: int = 60) -> str:
    name = name if len(name) <= width else abbreviate(name)
    return name if len(name) <= width else name[: width - 3] + "..."


def function_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Figures come before the column `function`, which gets the width that the others leave."""
    at = header.index("function")
    others = sum(max(len(row[n]) for row in (header, *rows)) + 2 for n in range(len(header)) if n != at)
    width = max(40, screen_size(160)[0] - others - 2)
    cells = [[*row[:at], fitted(row[at], width), *row[at + 1 :]] for row in rows]
    return table(header, cells, ">" * at + "<" * (len(header) - at), "  ")


def on_cpu(process: Json, top: int, weight: str | None) -> Iterator[str]:
    functions, trigger = process["functions"], process["capture"]["trigger"]
    names = list(functions[0]["counters"])
    if weight in (None, OFF_CPU, PYTHON) or weight not in (*names, SAMPLES):
        if weight not in (None, OFF_CPU, PYTHON):
            yield printable(f"  The samples of this process have no {weight}.")
        weight = trigger if trigger in names else SAMPLES
    marks = {name: "~" * (name in process["estimated_function_counters"]) for name in names}
    yield from _ranked(functions, top, weight, marks)
    if estimated := [name for name in names if marks[name]]:
        example = weight if weight in estimated else next((n for n in estimated if not is_time(n)), estimated[0])
        yield printable(
            f"  ~ is an estimate: it goes to whatever the next sample hits. For exact figures: -e {example}"
        )
    ends = process["stack_ends"]
    if ends["not_unwound"] < process["samples"]:
        shares = (f"{percent(ends[key], process['samples'])} {text}" for key, text in _ENDS.items() if ends[key])
        yield f"  Stacks: {', '.join(shares)}."
    elif process["capture"]["stacks"] == "fp":
        yield "  Stacks follow frame pointers, so they end early in code that is built without them."
    if process["python_frames_missing"]:
        yield f"  {PYTHON_HINT}"


def in_python(process: Json, top: int) -> Iterator[str]:
    yield "  Python functions, sampled apart from the native stacks:"
    yield from _ranked(process["python_functions"], top, CPU_TIME, {CPU_TIME: ""})


def _ranked(functions: list[Json], top: int, weight: str, marks: dict[str, str]) -> Iterator[str]:
    def value(function: Json, part: str) -> int:
        counters = function["counters" if part == "self" else "total_counters"]
        return int(function[f"{part}_samples"] if weight == SAMPLES else counters[weight])

    whole, mark = sum(value(function, "self") for function in functions), marks.get(weight, "")
    # A caller with nothing of its own is shown only if it holds a fair part.
    notable = [f for f in functions if value(f, "self") or value(f, "total") * 10 >= whole > 0]
    chosen = sorted(notable, key=lambda function: (-value(function, "self"), -value(function, "total")))[:top]
    has_lines = any("lines" in function for function in chosen)
    rows = [
        [
            *(mark + percent(value(function, part), whole) for part in ("self", "total")),
            *(marks[name] + amount(name, function["counters"][name]) for name in marks),
            function["name"],
            function["module"][:40],
            *[_hottest_line(function)] * has_lines,
        ]
        for function in chosen
    ]
    yield from function_table(["self", "total", *marks, "function", "module", *["hottest line"] * has_lines], rows)
    yield from more(len(functions) - len(chosen), "function")


def _hottest_line(function: Json) -> str:
    return next((f"{line['file'].rpartition('/')[2]}:{line['line']}" for line in function.get("lines", ())), "")


def off_cpu(process: Json, top: int) -> Iterator[str]:
    waits, cpu_ns = process["off_cpu"], process["counters"].get(CPU_TIME, 0)
    whole = waits["slept_ns"] + waits["preempted_ns"] + cpu_ns
    parts = [("on the CPU", cpu_ns), ("asleep", waits["slept_ns"]), ("preempted", waits["preempted_ns"])]
    shown = parts[CPU_TIME not in process["counters"] :]
    yield "  The threads' time: " + ", ".join(f"{duration(ns)} ({percent(ns, whole)}) {what}" for what, ns in shown)

    def waited(function: Json, prefix: str = "") -> int:
        return int(function[f"{prefix}slept_ns"] + function[f"{prefix}preempted_ns"])

    chosen = [f for f in waits["functions"] if waited(f) * 2000 >= whole or waited(f, "total_") * 10 >= whole][:top]
    rows = [
        [
            percent(waited(function), whole),
            percent(waited(function, "total_"), whole),
            *(amount(CPU_TIME, function.get(key)) for key in ("slept_ns", "preempted_ns", "total_on_cpu_ns")),
            function["name"],
            function["module"][:40],
            fitted(function["call"] or "", 30),
        ]
        for function in chosen
    ]
    if rows:
        yield from function_table(
            ["off CPU", "total", "slept", "preempted", "on CPU", "function", "module", "in"], rows
        )
        yield from more(len(waits["functions"]) - len(chosen), "function")
