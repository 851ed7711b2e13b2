"""What `hrrd explain` has found, as the terminal and `--json` get it. docs/explain.md has the meanings."""

from __future__ import annotations

from typing import TypedDict


class FindingResult(TypedDict):
    """One thing that went wrong in the job whose first process is `job`. `pids`, `ranks` and `hosts` are the
    culprits.
    """

    kind: str
    job: int
    summary: str
    start_ns: int
    end_ns: int
    wall_offset_ns: int
    lost_ns: int
    pids: list[int]
    ranks: list[int]
    hosts: list[str]
    function: str | None
    file: str | None
    line: int | None
    is_guess: bool
    evidence: list[str]
    advice: str
    command: str


class NotChecked(TypedDict):
    """A kind of finding that could not be looked for in a job."""

    kind: str
    job: int
    reason: str


class ExaminedJob(TypedDict):
    """A job, and the time of it that was examined. `step_ns` is None where no steady loop was found."""

    pid: int
    name: str
    labels: dict[str, str]
    pids: list[int]
    ranks: list[int]
    rank_pids: list[int]
    start_ns: int
    end_ns: int
    wall_offset_ns: int
    running: bool
    end: str | None
    step_ns: int | None
    hosts: list[str]
    clock_uncertainty_ns: int | None
    remarks: list[str]


class Explanation(TypedDict):
    """One job's findings, the worst first."""

    job: ExaminedJob
    findings: list[FindingResult]
    not_checked: list[NotChecked]
