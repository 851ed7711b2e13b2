"""Finds the processes in an archive, and chooses among them, without reading their data."""

from __future__ import annotations

import bisect
import contextlib
import gc
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import NamedTuple

from hrrd.archive.files.folder import Folder, Tree, describe
from hrrd.archive.files.probe import derive_summary, holds_upstream_capture, stated_summary
from hrrd.archive.format import layout
from hrrd.archive.format.summary import Summary
from hrrd.archive.format.window import ALL_TIME, Window
from hrrd.errors import ArchiveError, NewerFormatError
from hrrd.records import JOB_LABEL, SLURM_JOB_LABEL, ProcessInfo

HOST_LABEL = "host"

_WRITTEN_WITHIN_NS = 2 * 10**9
_PARENT_SLACK_NS = 10 * 10**9  # a child's capture may begin a while after its birth


class Host(NamedTuple):
    """One boot of a machine or, since its pids are its own, a container with a name of its own."""

    name: str | None
    boot_id: str

    def __str__(self) -> str:
        return self.name or f"boot {self.boot_id[:8]}"


@dataclass(frozen=True)
class Entry:
    """One process. The routes are the folder names that lead from the archive's `root` to hrrd's data, and HRR's.

    `summary` is None where HRR alone captured the process, or where the writer died before its first record.
    `running_at_ns` is there if its capture went on when it was listed or packed: all it did up to then is written.
    `shift_ns` is what reading adds to every stored time.
    """

    root: Tree
    pid: int
    summary: Summary | None
    route: tuple[str, ...] | None
    hrr_route: tuple[str, ...] | None = None
    is_being_written: bool = False
    is_pinned: bool = False
    running_at_ns: int | None = None
    shift_ns: int = 0

    @property
    def is_running(self) -> bool:
        """Now or, in a pack, when that was made."""
        return self.is_being_written or self.running_at_ns is not None

    @property
    def known_until_ns(self) -> int:
        """An idle process writes seldom, so this can lie well after its last row."""
        return max(self.summary.last_ns if self.summary else 0, self.running_at_ns or 0)

    def on_clock(self, wall_offset_ns: int, own_offset_ns: int) -> Entry:
        """The same process, to be read on another host's monotonic clock. Each clock is given by its wall offset."""
        assert self.summary
        shift_ns = own_offset_ns - wall_offset_ns
        first_ns, last_ns = self.summary.first_ns + shift_ns, self.summary.last_ns + shift_ns
        summary = replace(self.summary, first_ns=first_ns, last_ns=last_ns, wall_offset_ns=wall_offset_ns)
        running_at_ns = self.running_at_ns and self.running_at_ns + shift_ns
        return replace(self, summary=summary, running_at_ns=running_at_ns, shift_ns=self.shift_ns + shift_ns)


@dataclass(frozen=True)
class ProcessFilter:
    """Chooses processes. All that is given must match; `descendants` adds those of each match, if `uids` has them."""

    pids: Sequence[int] = ()
    comm: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    window: Window = ALL_TIME
    descendants: bool = False
    uids: Sequence[int] = ()

    def apply(self, entries: list[Entry]) -> list[Entry]:
        chosen = [entry for entry in entries if self._matches(entry) and self._is_of_a_chosen_user(entry)]
        if self.descendants:
            chosen = list(filter(self._is_of_a_chosen_user, _with_descendants(chosen, entries)))
        return [entry for entry in chosen if self._is_in_window(entry.summary)]

    def _is_of_a_chosen_user(self, entry: Entry) -> bool:
        return not self.uids or (entry.summary is not None and entry.summary.process.uid in self.uids)

    def _matches(self, entry: Entry) -> bool:
        if self.pids and entry.pid not in self.pids:
            return False
        if entry.summary is None:
            return self.comm is None and not self.labels
        process = entry.summary.process
        named = self.comm is None or re.search(self.comm, process.comm) is not None
        return named and all(_has_label(process, key, value) for key, value in self.labels.items())

    def _is_in_window(self, summary: Summary | None) -> bool:
        return summary is None or self.window.overlaps(summary.first_ns, summary.last_ns, summary.wall_offset_ns)


def _has_label(process: ProcessInfo, key: str, value: str) -> bool:
    """A host may be given without its domain, and a job by Slurm's number."""
    if key == HOST_LABEL and process.host and value in (process.host, process.host.partition(".")[0]):
        return True
    return process.labels.get(key) == value or (key == JOB_LABEL and process.labels.get(SLURM_JOB_LABEL) == value)


def hosts_of(entries: Sequence[Entry]) -> dict[int, Host]:
    """By position in `entries`. The first archives have no host's name, and get the one that their boot has since."""
    processes = {at: entry.summary.process for at, entry in enumerate(entries) if entry.summary}
    names = {process.id.boot_id: process.host for process in processes.values() if process.host}
    return {at: Host(each.host or names.get(each.id.boot_id), each.id.boot_id) for at, each in processes.items()}


def children_of(entries: Sequence[Entry]) -> dict[int, list[int]]:
    """For each position in `entries`, the positions of that process's children.

    Pids are reused, so the parent is the last owner of the parent's pid to start before the child did. If that one
    had ended long before, the real parent was never captured.
    """
    summaries, hosts = {at: entry.summary for at, entry in enumerate(entries) if entry.summary}, hosts_of(entries)
    owners: dict[tuple[Host, int], list[tuple[int, int]]] = defaultdict(list)
    for at, summary in summaries.items():
        owners[hosts[at], summary.process.id.pid].append((summary.process.id.start_ticks, at))
    for starts in owners.values():
        starts.sort()
    children: dict[int, list[int]] = defaultdict(list)
    for at, child in summaries.items():
        starts = owners.get((hosts[at], child.process.parent_pid), [])
        if earlier := bisect.bisect_right(starts, child.process.id.start_ticks, key=itemgetter(0)):
            parent_at = starts[earlier - 1][1]
            parent = summaries[parent_at]
            if not parent.complete or parent.last_ns + _PARENT_SLACK_NS >= child.first_ns:
                children[parent_at].append(at)
    return children


def _with_descendants(chosen: list[Entry], entries: list[Entry]) -> list[Entry]:
    children = children_of(entries)
    wanted = {id(entry) for entry in chosen}
    found = {at for at, entry in enumerate(entries) if id(entry) in wanted}
    pending = list(found)
    while pending:
        new = set(children[pending.pop()]) - found
        found |= new
        pending += new
    return [entries[at] for at in sorted(found)]


def open_root(path: str) -> Tree:
    try:
        if os.path.isdir(path):
            return Folder.open(path)
        from hrrd.archive.files.packed import PackedFolder  # zipfile is slow to import

        return PackedFolder.open(path)
    except OSError as error:
        raise ArchiveError(f"cannot open the archive {describe(error, path)}") from None


@contextlib.contextmanager
def walk(root: Tree, route: Sequence[str]) -> Iterator[Tree]:
    with contextlib.ExitStack() as stack:
        for name in route:
            root = stack.enter_context(contextlib.closing(root.child(name)))
        yield root


def is_process_folder(names: Sequence[str]) -> bool:
    return bool({layout.EVENTS, layout.SEGMENTS, layout.BLOBS} & set(names))


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """Looking for cycles among a growing heap of entries, which have none, would take a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def find_entries(root: Tree, problems: list[str]) -> list[Entry]:
    """Oldest first. A folder that cannot be read is named in `problems`, and does not hide the others."""
    try:
        names = root.names()
        if is_process_folder(names):
            pid = layout.pid_of_folder(os.path.basename(os.path.abspath(root.path))) or 0
            return [_entry(root, root, (), pid)]
    except OSError as error:
        raise ArchiveError(f"cannot read the archive {describe(error, root.path)}") from None
    entries, newer = [], None
    with without_collector():
        for name in names:
            if (folder_pid := layout.pid_of_folder(name)) is None:
                continue
            try:
                with contextlib.closing(root.child(name)) as folder:
                    entry = _entry(root, folder, (name,), folder_pid)
                if entry.summary or root.has(name):  # or it was pruned as we looked
                    entries.append(entry)
            except FileNotFoundError:  # pruned since it was listed
                continue
            except OSError as error:
                problems.append(describe(error, f"{root.path}/{name}"))
            except NewerFormatError as error:
                problems.append(str(newer := error))
    if newer and not entries:
        raise newer
    return oldest_first(entries)


def oldest_first(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=_start)


def _start(entry: Entry) -> tuple[int, int]:
    summary = entry.summary
    return (summary.first_ns + summary.wall_offset_ns if summary else 2**64, entry.pid)


def _entry(root: Tree, folder: Tree, route: tuple[str, ...], pid: int) -> Entry:
    summary = stated_summary(folder)
    if summary is None and holds_upstream_capture(folder):
        try:
            with contextlib.closing(folder.child(layout.INSIDE_HRR)) as hrr_folder:
                return _own_entry(root, hrr_folder, stated_summary(hrr_folder), (*route, layout.INSIDE_HRR), route, pid)
        except FileNotFoundError:
            return Entry(root, pid, None, None, route)
    return _own_entry(root, folder, summary, route, None, pid)


def _own_entry(
    root: Tree,
    folder: Tree,
    summary: Summary | None,
    route: tuple[str, ...],
    hrr_route: tuple[str, ...] | None,
    pid: int,
) -> Entry:
    summary = summary or derive_summary(folder)
    is_being_written = not (summary and summary.complete) and folder.is_locked()
    running_at_ns = summary.running_at_ns if summary else None
    if summary and is_being_written:
        running_at_ns = time.time_ns() - summary.wall_offset_ns - _WRITTEN_WITHIN_NS
    return Entry(
        root,
        summary.process.id.pid if summary else pid,
        summary,
        route,
        hrr_route,
        is_being_written,
        folder.has(layout.PINS) or folder.has(layout.AUTOMATIC_PINS),
        running_at_ns,
    )
