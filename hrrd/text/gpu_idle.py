"""`hrrd report --gpu-idle` for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hrrd.archive.format.window import to_datetime
from hrrd.text.functions import PYTHON_HINT, fitted, function_table
from hrrd.text.terminal import duration, percent, plural, printable, table

Json = dict[str, Any]

_TABLES = {"functions": "on the CPU", "python_functions": "in Python", "waits": "waiting"}
_NOTABLE = 0.02
_CALLERS = 4
_FIGURES = {
    "process": "the job's own use of the GPU",
    "device": "the whole device's, so the work of other jobs counts as busy",
}


def render_idle(jobs: list[Json], top: int, everything: bool) -> Iterator[str]:
    for position, job in enumerate(jobs):
        labels = [f"{key}={value}" for key, value in job["labels"].items() if key != "run"]
        title = [job["comm"], f"pid {job['pid']}", plural(job["processes"], "process"), *labels]
        yield from [""] * bool(position) + [printable("  ".join(title))]
        gpus = job["gpus"]
        if len(gpus) > 1:
            yield from ["", *_ranks(job)]
        detailed = gpus if everything or len(gpus) == 1 else [_idlest(job)]
        for gpu in detailed:
            yield from ["", *_gpu(job, gpu, top)]
        if len(detailed) < len(gpus):
            yield "  For the other GPUs in this detail, add --all."
    yield "  A GPU that waits inside a kernel, as in a collective such as all-reduce, counts as busy."


def _idlest(job: Json) -> Json:
    named: list[Json] = [gpu for gpu in job["gpus"] if job["straggler"] and _name(gpu) == _name(job["straggler"])]
    return max(named or list(job["gpus"]), key=lambda gpu: gpu["idle_share"])


def _name(gpu: Json) -> str:
    return f"GPU {gpu['pci_bdf']}" + (f" (rank {gpu['rank']})" if gpu["rank"] is not None else "")


def _notable(gpu: Json, key: str) -> list[Json]:
    return [row for row in gpu.get(key, ()) if row["excess_ns"] > _NOTABLE * gpu["idle_ns"] > 0]


def _cause(gpu: Json) -> tuple[str, Json] | None:
    """Work explains more than a wait does: whoever waits is usually waiting for that work."""
    if gpu["too_thin"] or gpu["idle_share"] < _NOTABLE:
        return None
    leaders = [(key, rows[0]) for key in ("python_functions", "functions", "waits") if (rows := _notable(gpu, key))]
    return max(leaders, key=lambda leader: leader[1]["excess_ns"] * (0.25 if leader[0] == "waits" else 1), default=None)


def _ranks(job: Json) -> Iterator[str]:
    rows = [
        [
            gpu["rank"] or "-",
            gpu["pci_bdf"],
            "own" if gpu["figure"] == "process" else "device",
            f"{gpu['idle_share']:.1%}",
            f"{gpu['stalls']:,}",
            duration(gpu["longest_stall_ns"]) if gpu["stalls"] else "-",
            fitted(cause[1]["name"]) if (cause := _cause(gpu)) else "too thin to tell" if gpu["too_thin"] else "-",
        ]
        for gpu in job["gpus"]
    ]
    yield from table(["rank", "GPU", "figure", "idle", "stalls", "longest", "filled by"], rows, "><<>>><", "  ")
    if not (straggler := job["straggler"]):
        yield "  No straggler: no GPU is clearly idler than the others."
        return
    who = f"rank {straggler['rank']}" if straggler["rank"] is not None else _name(straggler)
    yield printable(
        f"  The straggler is {who}: idle for {straggler['idle_share']:.1%} of the time, "
        f"against {straggler['others_idle_share']:.1%} for the others."
    )


def _gpu(job: Json, gpu: Json, top: int) -> Iterator[str]:
    line = f"{_name(gpu)} was idle for {gpu['idle_share']:.1%} of {duration(gpu['observed_ns'])}"
    if gpu["stalls"]:
        start = to_datetime(gpu["longest_stall_start_ns"] + job["wall_offset_ns"])
        line += f", in {plural(gpu['stalls'], 'stall')} (median {duration(gpu['median_stall_ns'])}"
        line += f", longest {duration(gpu['longest_stall_ns'])} at {start:%T})"
    lines = [f"{line}."]
    if (outside_ns := gpu["idle_ns"] - gpu["stalled_ns"]) > 0.1 * gpu["observed_ns"]:
        lines.append(f"About {duration(outside_ns)} of the idle time lay outside any stall, in shorter pauses.")
    if cause := _cause(gpu):
        key, row = cause
        chain = " < ".join(fitted(name, 40) for name in [row["name"], *row["callers"][:_CALLERS]])
        lines.append(f"What filled that time most, {_TABLES[key]} in {row['comm']}: {chain}")
    elif not gpu["too_thin"] and gpu["idle_share"] >= _NOTABLE:
        lines.append("No function takes clearly more of the idle time than of the busy time.")
    lines += [f"Too thin to tell why: {reason}." for reason in gpu["too_thin"]]
    yield from (f"  {printable(line)}" for line in lines)
    tables = [_table(gpu, key, top) for key in _TABLES] if gpu["idle_share"] >= _NOTABLE else []
    for rows in filter(None, tables):
        yield from ["", *rows]
    yield ""
    if any(tables):
        yield "  100% is one thread for all of the GPU's idle, or busy, time."
    yield from (f"  {printable(line)}" for line in _remarks(gpu))


def _table(gpu: Json, key: str, top: int) -> list[str]:
    """What stands out in the idle time and, for contrast, the one that stands out most in the busy time."""
    busy_ns, rows = gpu["observed_ns"] - gpu["idle_ns"], gpu.get(key, [])
    chosen = (
        _notable(gpu, key)[:top]
        or sorted((r for r in rows if r["idle_ns"]), key=lambda r: -r["idle_ns"])[: min(top, 5)]
    )
    chosen += [row for row in rows[-1:] if -row["excess_ns"] > 0.1 * gpu["idle_ns"] and row not in chosen]
    cells = [
        [
            "",
            percent(row["idle_ns"], gpu["idle_ns"]),
            percent(row["busy_ns"], busy_ns),
            row["name"],
            row["module"][:40],
            row["comm"],
            *[fitted(row.get("call", ""), 30)] * (key == "waits"),
        ]
        for row in chosen
    ]
    header = [
        f"{_TABLES[key]}:".ljust(11),
        "GPU idle",
        "GPU busy",
        "function",
        "module",
        "process",
        *["in"] * (key == "waits"),
    ]
    return function_table(header, cells) if cells else []


def _remarks(gpu: Json) -> Iterator[str]:
    yield f"The figure is {_FIGURES[gpu['figure']]}, read every {gpu['interval_ns'] / 1e6:,.0f} ms."
    if (unknown_ns := gpu["end_ns"] - gpu["start_ns"] - gpu["observed_ns"]) > _NOTABLE * gpu["observed_ns"]:
        yield f"For {duration(unknown_ns)} more there are no readings; that time is left out."
    yield from gpu["remarks"]
    if "waits" not in gpu:
        yield "Waits were not captured. To see them, record with --off-cpu."
    if gpu["python_frames_missing"]:
        yield PYTHON_HINT
