"""Keeps an archive within its budgets, oldest data first."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from hrrd.archive.files.folder import Folder, describe
from hrrd.archive.format import layout
from hrrd.archive.retention.catalog import Catalog, Holding, Piece, inspect
from hrrd.errors import NewerFormatError

FAIR_SHARE = 0.25
Victim = tuple[Holding, Piece]


@dataclass(frozen=True)
class Budget:
    """None is no limit. Pinned data neither counts nor goes."""

    max_bytes: int | None = 10 << 30
    max_age_ns: int | None = 14 * 86400 * 10**9
    max_processes: int | None = 20_000


@dataclass
class Pruned:
    segments: int = 0
    processes: int = 0
    freed_bytes: int = 0
    kept_bytes: int = 0
    problems: list[str] = field(default_factory=list)


def used_bytes(holdings: Iterable[Holding]) -> int:
    return sum(piece.size for holding in holdings for piece in holding.pieces if not piece.pinned)


def choose_victims(holdings: Iterable[Holding], budget: Budget, now_wall_ns: int) -> list[Victim]:
    """The pieces to remove, a folder's segments always before the folder itself."""
    holdings = list(holdings)
    cutoff = -1 if budget.max_age_ns is None else now_wall_ns - budget.max_age_ns
    if _is_within(holdings, budget, cutoff):
        return []
    pieces: list[Victim] = []
    for holding in holdings:
        newest = 0
        for piece in holding.pieces:
            newest = max(newest, piece.last_wall_ns)  # keeps a folder's order even if the clock was set back
            if not piece.pinned:
                pieces.append((holding, piece if piece.last_wall_ns == newest else piece._replace(last_wall_ns=newest)))
    pieces.sort(key=lambda victim: victim[1].last_wall_ns)
    gone = {at for at, victim in enumerate(pieces) if victim[1].last_wall_ns < cutoff and _is_removable(victim)}
    if budget.max_processes is not None:
        folders = {at: 1 for at, (_, piece) in enumerate(pieces) if piece.segment is None and at not in gone}
        names = {pieces[at][0].name for at in _evict_fairly(pieces, folders, budget.max_processes)}
        gone |= {at for at, (holding, _) in enumerate(pieces) if holding.name in names}
    if budget.max_bytes is not None:
        sizes = {at: piece.size for at, (_, piece) in enumerate(pieces) if at not in gone}
        gone |= _evict_fairly(pieces, sizes, budget.max_bytes)
    return [pieces[at] for at in sorted(gone)]


def _is_within(holdings: list[Holding], budget: Budget, cutoff_wall_ns: int) -> bool:
    """The usual case, found without sorting."""
    return (
        (budget.max_processes is None or len(holdings) <= budget.max_processes)
        and (budget.max_bytes is None or used_bytes(holdings) <= budget.max_bytes)
        and all(
            piece.last_wall_ns >= cutoff_wall_ns or piece.pinned for holding in holdings for piece in holding.pieces
        )
    )


def _is_removable(victim: Victim) -> bool:
    return victim[1].segment is not None or not victim[0].in_use


def _evict_fairly(pieces: list[Victim], costs: dict[int, int], limit: int) -> set[int]:
    """Oldest first among the workloads that hold more than a fair share; only then among all."""
    total = sum(costs.values())
    usage: Counter[str] = Counter()
    for at, cost in costs.items():
        usage[pieces[at][0].workload] += cost
    if total <= limit:
        return set()
    candidates = [at for at in costs if _is_removable(pieces[at])]
    gone: set[int] = set()
    for share in (limit * FAIR_SHARE, -1):
        for at in candidates:
            if total <= limit:
                break
            workload = pieces[at][0].workload
            if at not in gone and usage[workload] > share:
                gone.add(at)
                usage[workload] -= costs[at]
                total -= costs[at]
    return gone


def prune(catalog: Catalog, budget: Budget, *, dry_run: bool = False) -> Pruned:
    """Apply a budget to a catalog that has just been refreshed."""
    result = Pruned(kept_bytes=used_bytes(catalog.holdings.values()))
    by_folder: dict[str, list[Piece]] = defaultdict(list)
    for holding, piece in choose_victims(catalog.holdings.values(), budget, time.time_ns()):
        by_folder[holding.name].append(piece)
    for name, pieces in by_folder.items():
        try:
            removed = pieces if dry_run else _remove(catalog, name, pieces)
        except FileNotFoundError:  # someone else has pruned it
            continue
        except NewerFormatError as error:
            result.problems.append(str(error))
            continue
        except OSError as error:
            result.problems.append(describe(error, name))
            continue
        result.segments += sum(piece.segment is not None for piece in removed)
        result.processes += sum(piece.segment is None for piece in removed)
        result.freed_bytes += sum(piece.size for piece in removed)
    result.kept_bytes -= result.freed_bytes
    return result


def _remove(catalog: Catalog, name: str, pieces: list[Piece]) -> list[Piece]:
    planned = catalog.holdings[name]
    with catalog.base.child(name) as folder:
        # Since the plan was made, the folder may have been pinned, resumed or replaced.
        current = inspect(folder, name)
        if current.stamp[0] != planned.stamp[0]:
            return []
        unpinned = {piece.segment for piece in current.pieces if not piece.pinned}
        pieces = [piece for piece in pieces if piece.segment in unpinned]
        _remove_segments(folder, pieces)
        if any(piece.segment is None for piece in pieces) and current.stamp == planned.stamp and folder.try_lock():
            folder.empty()
            catalog.base.remove_if_empty(name)
            del catalog.holdings[name]
            return pieces
        catalog.holdings[name] = inspect(folder, name)
    return [piece for piece in pieces if piece.segment]


def _remove_segments(folder: Folder, pieces: list[Piece]) -> None:
    if names := [str(piece.segment) for piece in pieces if piece.segment]:
        with folder.child(layout.SEGMENTS) as segments:
            for name in names:
                segments.unlink(name)
