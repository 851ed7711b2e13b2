"""Finds out which of a job's processes used which GPU, and picks the best figure for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from hrrd.analysis.gpu_idle.activity import Activity, joined, without_repeats
from hrrd.analysis.jobs import Member, find_jobs, with_descendants
from hrrd.analysis.query import Query
from hrrd.archive.read.arrays import Readings, join_readings
from hrrd.records import GPU_PROCESS_BUSY, GPU_PROCESS_MEMORY, Series

_MAX_SERIES = 4096
_IN_USE = 0.01
_SOLE_USER = 0.9
_SUSPENDED = "suspended"
_GROUP = "ALL"
_NOTHING = Activity(np.zeros(0, np.int64), np.zeros(0))


@dataclass
class Use:
    """One GPU, and the processes that feed it. `is_own` is False where the figure is the whole device's."""

    pci_bdf: str
    rank: str | None
    members: list[Member]
    activity: Activity
    is_own: bool
    remarks: list[str] = field(default_factory=list)


@dataclass
class Job:
    """Processes that belong together, with the use that they made of each GPU."""

    members: list[Member]
    uses: list[Use]


class _Evidence:
    """The GPU readings in one job's archives."""

    def __init__(self, query: Query, members: list[Member], wanted: Collection[str]) -> None:
        self.own: dict[Member, dict[tuple[str, str], list[Readings]]] = defaultdict(lambda: defaultdict(list))
        self.held: dict[Member, set[str]] = defaultdict(set)
        self.without_compute: set[str] = set()
        self.refusal = ""
        self._device: dict[str, dict[str, list[Readings]]] = defaultdict(lambda: defaultdict(list))
        self._devices: dict[str, Activity] = {}
        sources = query.narrowed([member.entry for member in members]).read()
        for member, (_, segments) in zip(members, sources, strict=True):
            for segment in segments:
                found = join_readings([segment])
                grouped = {dict(series.labels).get("pci_bdf") for series in found if _is_whole_device(series)}
                for series in list(found)[:_MAX_SERIES]:
                    bdf = dict(series.labels).get("pci_bdf")
                    if bdf and (not wanted or bdf in wanted):
                        self._add(member, bdf, series, found[series], bdf in grouped)
                for status in (
                    *(s._asdict() for s in segment.head.process.sources),
                    *(n.details for n in segment.notes),
                ):
                    if status.get("source") == "gpu:fdinfo" and status.get("state") == "failed":
                        self.refusal = str(status.get("reason"))

    def _add(self, member: Member, bdf: str, series: Series, readings: Readings, has_group: bool) -> None:
        labels = dict(series.labels)
        if series.name == GPU_PROCESS_BUSY:
            self.held[member].add(bdf)
            self.own[member][bdf, labels.get("engine_class", "")].append(readings)
        elif series.name == GPU_PROCESS_MEMORY and readings.value.any():
            self.held[member].add(bdf)
            if labels.get("region") == "kfd-vram":
                self.without_compute.add(bdf)
        elif series.name == "gpu_suspended":
            spans = readings.span_ns * (readings.value > 0)
            self._add_device(bdf, _SUSPENDED, Readings(readings.time_ns, spans, np.zeros_like(spans)))
        elif _is_whole_device(series) or (series.name == "gpu_engine_busy" and not has_group):
            self._add_device(bdf, labels.get("engine", _GROUP), readings)

    def _add_device(self, bdf: str, engine: str, readings: Readings) -> None:
        parts = self._device[bdf][engine]
        parts.append(readings)
        if len(parts) > 256 or sum(len(part.value) for part in parts) > 2 * len(parts[0].value) + 10_000:
            parts[:] = [without_repeats(joined(parts))]

    @property
    def gpus(self) -> list[str]:
        return sorted(bdf for bdf, engines in self._device.items() if engines.keys() - {_SUSPENDED})

    def device(self, bdf: str) -> Activity | None:
        if bdf not in self._devices and (engines := self._device.get(bdf)):
            self._devices[bdf] = Activity.busiest(Activity.finest(joined(parts)) for parts in engines.values())
        return self._devices.get(bdf)

    def worked_on(self, member: Member) -> set[str]:
        own = self.own.get(member, {})
        busy = {bdf for (bdf, _), parts in own.items() if any(part.value.any() for part in parts)}
        return busy | (self.held.get(member, set()) & self.without_compute)

    def own_activity(self, members: list[Member], bdf: str) -> Activity | None:
        """The busiest class of engines."""
        classes: dict[str, list[Readings]] = defaultdict(list)
        for member in members:
            for (gpu, engine_class), parts in self.own.get(member, {}).items():
                if gpu == bdf:
                    classes[engine_class] += parts
        if not classes or bdf in self.without_compute:
            return None
        return Activity.busiest(Activity.of(joined(parts), add=True) for parts in classes.values())


def _is_whole_device(series: Series) -> bool:
    labels = dict(series.labels)
    return series.name == "gpu_group_active" and labels.get("group") == _GROUP and "tile" not in labels


def find_uses(query: Query, gpus: Collection[str] = ()) -> Iterator[Job]:
    """The jobs whose archives have GPU readings. Those that may not have used a GPU come only if none did."""
    doubtful: list[list[Member]] = []
    has_certain = False
    for members in find_jobs(query.entries):
        evidence = _Evidence(query, members, gpus)
        if evidence.held or evidence.refusal:
            has_certain |= bool(evidence.held)
            yield _job(members, evidence)
        elif evidence.gpus:
            doubtful.append(members)
    if not has_certain:
        for members in doubtful:
            yield _job(members, _Evidence(query, members, gpus))


def _job(members: list[Member], evidence: _Evidence) -> Job:
    teams: dict[str | None, list[Member]] = defaultdict(list)
    for member in members:
        teams[member.process.labels.get("rank")].append(member)
    if len(teams) > 1 and None in teams:
        # A child whose environment could not be read belongs to its parent's rank.
        for rank in teams.keys() - {None}:
            teams[rank] = with_descendants(teams[rank], (m for m in members if "rank" in m.process.labels))
        ranked = {member for rank, team in teams.items() if rank is not None for member in team}
        teams[None] = [member for member in teams[None] if member not in ranked]
        if not any(map(evidence.worked_on, teams[None])):
            del teams[None]  # the launcher
    ranks = sorted(teams, key=lambda rank: (len(rank or ""), rank or ""))
    uses = [use for rank in ranks for use in _uses_of_team(rank, teams[rank], evidence)]
    return Job(members, [use for use in uses if use.activity.observed_ns])


def _uses_of_team(rank: str | None, team: list[Member], evidence: _Evidence) -> Iterator[Use]:
    users: dict[str, list[Member]] = defaultdict(list)
    for member in team:
        for bdf in evidence.worked_on(member):
            users[bdf].append(member)
    held = {bdf for member in team for bdf in evidence.held.get(member, ())}
    gpus, remarks = (sorted(users or held), []) if held else _guess_gpus(team, evidence)
    for bdf in gpus:
        others = (member for gpu, members in users.items() if gpu != bdf for member in members)
        members = with_descendants(users[bdf], others) if len(users) > 1 else team
        if use := _measure(Use(bdf, rank, members, _NOTHING, False, [*remarks]), evidence):
            yield use


def _guess_gpus(team: list[Member], evidence: _Evidence) -> tuple[list[str], list[str]]:
    activities = {bdf: evidence.device(bdf) or _NOTHING for bdf in evidence.gpus}
    gpus = [bdf for bdf, found in activities.items() if found.busy_ns > _IN_USE * found.observed_ns] or evidence.gpus
    why = f"The job's own figures could not be read: {evidence.refusal}." if evidence.refusal else ""
    remarks = [why or "Nothing in the archive shows that the job used this GPU."]
    local_rank = team[0].process.labels.get("local_rank", "")
    if len(gpus) > 1 and local_rank in map(str, range(len(gpus))):
        return [gpus[int(local_rank)]], [*remarks, "Local ranks are taken to follow the busy GPUs' PCI order."]
    return gpus, remarks


def _measure(use: Use, evidence: _Evidence) -> Use | None:
    summaries = [member.entry.summary for member in use.members if member.entry.summary]
    life = min(summary.first_ns for summary in summaries), max(summary.last_ns for summary in summaries)
    own, device = evidence.own_activity(use.members, use.pci_bdf), evidence.device(use.pci_bdf)
    if use.pci_bdf in evidence.without_compute:
        use.remarks.append("The kernel does not publish a ROCm process's compute time.")
    if not own or not own.observed_ns:
        return replace(use, activity=device.within(*life)) if device else None
    if device:
        device = device.within(int(own.edges[0]), int(own.edges[-1]))
        is_alone = _SOLE_USER * device.busy_ns <= own.busy_ns and device.observed_ns >= _SOLE_USER * own.observed_ns
        if is_alone and 3 * device.interval_ns < own.interval_ns:
            use.remarks.append("The job's own figure is coarser, and explains nearly all of the device's.")
            return replace(use, activity=device)
        if device.busy_ns - own.busy_ns > 0.1 * own.observed_ns:
            use.remarks.append(
                f"With the work of others, the whole device was {device.busy_ns / device.observed_ns:.0%} busy; "
                "the job may have been waiting for its turn."
            )
        own = own.filled_from(device)  # between one short-lived user and the next
    return replace(use, activity=own, is_own=True)
