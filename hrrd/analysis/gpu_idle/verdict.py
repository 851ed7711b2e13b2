"""Decides what to blame for a GPU's idle time, and which rank holds the others up."""

from __future__ import annotations

import statistics
from operator import itemgetter

from hrrd.analysis.gpu_idle.results import GpuIdleResult, IdleCause, IdleFunction, Straggler, TableName
from hrrd.analysis.names import shorten

NOTABLE_SHARE = 0.02
ACTIVITIES: dict[TableName, str] = {"functions": "on the CPU", "python_functions": "in Python", "waits": "waiting"}

# Whoever waits is usually waiting for some other thread's work, which is then the better explanation. So a wait is
# blamed only if it fills more than four times as much of the idle time as any work does. On a tie, the first wins.
_WEIGHTS: dict[TableName, float] = {"python_functions": 1, "functions": 1, "waits": 0.25}
_STRAGGLER_MARGIN = 0.05
_CALLERS_NAMED = 4
_NAME_WIDTH = 40


def notable_functions(gpu: GpuIdleResult, table: TableName) -> list[IdleFunction]:
    """Those that take clearly more of the idle time than of the busy time, the clearest first."""
    return [row for row in gpu.get(table, []) if row["excess_ns"] > NOTABLE_SHARE * gpu["idle_ns"] > 0]


def find_cause(gpu: GpuIdleResult) -> IdleCause | None:
    """None if the GPU was hardly idle, the data is too thin, or no function stands out."""
    if gpu["too_thin"] or gpu["idle_share"] < NOTABLE_SHARE:
        return None
    leaders = [(table, rows[0]) for table in _WEIGHTS if (rows := notable_functions(gpu, table))]
    if not leaders:
        return None
    table, row = max(leaders, key=lambda leader: _WEIGHTS[leader[0]] * leader[1]["excess_ns"])
    return {
        "table": table,
        "name": row["name"],
        "module": row["module"],
        "comm": row["comm"],
        "callers": row["callers"],
        "excess_ns": row["excess_ns"],
    }


def verdict_of(gpu: GpuIdleResult) -> list[str]:
    """The cause in sentences, or why there is none. Empty for a GPU that was hardly idle."""
    if gpu["too_thin"]:
        return [f"Too thin to tell why: {reason}." for reason in gpu["too_thin"]]
    if cause := gpu["cause"]:
        chain = " < ".join(shorten(name, _NAME_WIDTH) for name in [cause["name"], *cause["callers"][:_CALLERS_NAMED]])
        return [f"What filled that time most, {ACTIVITIES[cause['table']]} in {cause['comm']}: {chain}"]
    if gpu["idle_share"] >= NOTABLE_SHARE:
        return ["No function takes clearly more of the idle time than of the busy time."]
    return []


def find_straggler(gpus: list[GpuIdleResult]) -> Straggler | None:
    """The others wait for it inside a collective, which is a kernel that runs, so its GPU is the idlest."""
    # A rank that touches its peers' GPUs is judged by the one that it uses most, which comes last here.
    by_busy_time = sorted(gpus, key=lambda gpu: gpu["observed_ns"] - gpu["idle_ns"])
    by_rank = {gpu["rank"] or gpu["pci_bdf"]: gpu for gpu in by_busy_time}
    if len(by_rank) < 2:
        return None
    *others, idlest = sorted(by_rank.values(), key=itemgetter("idle_share"))
    usual = statistics.median(gpu["idle_share"] for gpu in others)
    if idlest["idle_share"] - usual < _STRAGGLER_MARGIN:
        return None
    return Straggler(
        rank=idlest["rank"], pci_bdf=idlest["pci_bdf"], idle_share=idlest["idle_share"], others_idle_share=usual
    )


def describe_straggler(straggler: Straggler) -> str:
    who = f"GPU {straggler['pci_bdf']}" if straggler["rank"] is None else f"rank {straggler['rank']}"
    shares = f"idle for {straggler['idle_share']:.1%} of the time, against {straggler['others_idle_share']:.1%}"
    return f"The straggler is {who}: {shares} for the others."
