"""Keeps an archive within its budgets, oldest data first."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from hrrd.archive.files.folder import Folder, describe
from hrrd.archive.format import layout
from hrrd.archive.retention.catalog import Catalog, FolderUsage, PrunableUnit, inspect
from hrrd.errors import NewerFormatError

FAIR_SHARE = 0.25
Victim = tuple[FolderUsage, PrunableUnit]


@dataclass(frozen=True)
class Budget:
    """How much an archive may keep. None is no limit. Pinned data neither counts nor goes.

    The last two limit what is pinned automatically. Without `max_pinned_bytes`, that is a tenth of `max_bytes`.
    """

    max_bytes: int | None = 10 << 30
    max_age_ns: int | None = 14 * 86400 * 10**9
    max_processes: int | None = 20_000
    max_pinned_bytes: int | None = None
    max_pinned_age_ns: int = 30 * 86400 * 10**9


@dataclass
class Pruned:
    """What one pruning deleted, and what it could not."""

    segments: int = 0
    processes: int = 0
    freed_bytes: int = 0
    kept_bytes: int = 0
    problems: list[str] = field(default_factory=list)


def used_bytes(usages: Iterable[FolderUsage]) -> int:
    return sum(unit.size for usage in usages for unit in usage.units if not unit.pinned)


def with_automatic_pins(usages: Iterable[FolderUsage], budget: Budget, now_wall_ns: int) -> list[FolderUsage]:
    """The same, with those automatic pins in force that have not expired and fit their budget, the latest first.

    A workload that has a fair share of that budget comes after all others, so that a crash loop displaces nobody.
    """
    usages, oldest_ns = list(usages), max(1, now_wall_ns - budget.max_pinned_age_ns)
    room = budget.max_pinned_bytes
    if room is None:
        room = (1 << 30) if budget.max_bytes is None else budget.max_bytes // 10
    incidents: Counter[tuple[int, int]] = Counter()
    for at, usage in enumerate(usages):
        for unit in usage.units:
            if unit.incident_wall_ns >= oldest_ns and not unit.pinned:
                incidents[unit.incident_wall_ns, at] += unit.size
    taken: Counter[str] = Counter()
    kept: dict[int, set[int]] = defaultdict(set)
    for share in (FAIR_SHARE * room, room):
        for (incident_ns, at), size in sorted(incidents.items(), reverse=True):
            is_fair = taken[usages[at].workload] <= share and taken.total() + size <= room
            if is_fair and incident_ns not in kept[at]:
                kept[at].add(incident_ns)
                taken[usages[at].workload] += size
    for at, times in kept.items():
        pinned = (unit.incident_wall_ns in times or (bool(times) and not unit.segment) for unit in usages[at].units)
        units = (unit._replace(pinned=unit.pinned or new) for unit, new in zip(usages[at].units, pinned, strict=True))
        usages[at] = usages[at]._replace(units=tuple(units))
    return usages


def choose_victims(usages: Iterable[FolderUsage], budget: Budget, now_wall_ns: int) -> list[Victim]:
    """The units to remove, a folder's segments always before the folder itself."""
    usages = list(usages)
    cutoff = -1 if budget.max_age_ns is None else now_wall_ns - budget.max_age_ns
    if _is_within(usages, budget, cutoff):
        return []
    units: list[Victim] = []
    for usage in usages:
        newest = 0
        for unit in usage.units:
            newest = max(newest, unit.last_wall_ns)  # keeps a folder's order even if the clock was set back
            if not unit.pinned:
                units.append((usage, unit if unit.last_wall_ns == newest else unit._replace(last_wall_ns=newest)))
    units.sort(key=lambda victim: victim[1].last_wall_ns)
    gone = {at for at, victim in enumerate(units) if victim[1].last_wall_ns < cutoff and _is_removable(victim)}
    if budget.max_processes is not None:
        folders = {at: 1 for at, (_, unit) in enumerate(units) if unit.segment is None and at not in gone}
        names = {units[at][0].name for at in _evict_fairly(units, folders, budget.max_processes)}
        gone |= {at for at, (usage, _) in enumerate(units) if usage.name in names}
    if budget.max_bytes is not None:
        sizes = {at: unit.size for at, (_, unit) in enumerate(units) if at not in gone}
        gone |= _evict_fairly(units, sizes, budget.max_bytes)
    return [units[at] for at in sorted(gone)]


def _is_within(usages: list[FolderUsage], budget: Budget, cutoff_wall_ns: int) -> bool:
    """The usual case, found without sorting."""
    return (
        (budget.max_processes is None or len(usages) <= budget.max_processes)
        and (budget.max_bytes is None or used_bytes(usages) <= budget.max_bytes)
        and all(unit.last_wall_ns >= cutoff_wall_ns or unit.pinned for usage in usages for unit in usage.units)
    )


def _is_removable(victim: Victim) -> bool:
    return victim[1].segment is not None or not victim[0].in_use


def _evict_fairly(units: list[Victim], costs: dict[int, int], limit: int) -> set[int]:
    """Oldest first among the workloads that hold more than a fair share; only then among all."""
    total = sum(costs.values())
    usage: Counter[str] = Counter()
    for at, cost in costs.items():
        usage[units[at][0].workload] += cost
    if total <= limit:
        return set()
    candidates = [at for at in costs if _is_removable(units[at])]
    gone: set[int] = set()
    for share in (limit * FAIR_SHARE, -1):
        for at in candidates:
            if total <= limit:
                break
            workload = units[at][0].workload
            if at not in gone and usage[workload] > share:
                gone.add(at)
                usage[workload] -= costs[at]
                total -= costs[at]
    return gone


def prune(catalog: Catalog, budget: Budget, *, dry_run: bool = False) -> Pruned:
    """Apply a budget to a catalog that has just been refreshed."""
    usages = with_automatic_pins(catalog.usages.values(), budget, time.time_ns())
    result = Pruned(kept_bytes=used_bytes(usages))
    by_folder: dict[str, list[PrunableUnit]] = defaultdict(list)
    for usage, unit in choose_victims(usages, budget, time.time_ns()):
        by_folder[usage.name].append(unit)
    for name, units in by_folder.items():
        try:
            removed = units if dry_run else _remove(catalog, name, units)
        except FileNotFoundError:  # someone else has pruned it
            continue
        except NewerFormatError as error:
            result.problems.append(str(error))
            continue
        except OSError as error:
            result.problems.append(describe(error, name))
            continue
        result.segments += sum(unit.segment is not None for unit in removed)
        result.processes += sum(unit.segment is None for unit in removed)
        result.freed_bytes += sum(unit.size for unit in removed)
    result.kept_bytes -= result.freed_bytes
    return result


def _remove(catalog: Catalog, name: str, units: list[PrunableUnit]) -> list[PrunableUnit]:
    planned = catalog.usages[name]
    with catalog.base.child(name) as folder:
        # Since the plan was made, the folder may have been pinned, resumed or replaced.
        current = inspect(folder, name)
        if current.stamp[0] != planned.stamp[0]:
            return []
        unpinned = {unit.segment for unit in current.units if not unit.pinned}
        units = [unit for unit in units if unit.segment in unpinned]
        _remove_segments(folder, units)
        if any(unit.segment is None for unit in units) and current.stamp == planned.stamp and folder.try_lock():
            folder.empty()
            catalog.base.remove_if_empty(name)
            del catalog.usages[name]
            return units
        catalog.usages[name] = inspect(folder, name)
    return [unit for unit in units if unit.segment]


def _remove_segments(folder: Folder, units: list[PrunableUnit]) -> None:
    if names := [str(unit.segment) for unit in units if unit.segment]:
        with folder.child(layout.SEGMENTS) as segments:
            for name in names:
                segments.unlink(name)
