"""The sink that writes the archive."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hrrd.archive.write.hrr_folder import HrrSearch
from hrrd.archive.write.process_queue import ProcessQueue
from hrrd.archive.write.store import Store
from hrrd.capture.interfaces import CapturedProcess, Sink
from hrrd.host.procfs import Procfs
from hrrd.records import Batch, Note, ProcessInfo

HRR_VARIABLE = "HIP_HRR_CAPTURE_OUTPUT"


class ArchiveSink(Sink):
    """Queues each process's batches for the archive's thread, and says where HRR may be capturing the process too.

    `trust_environment` lets a process name an HRR base. A daemon must not let others say where it writes.
    """

    def __init__(self, store: Store, procfs: Procfs, *, trust_environment: bool = False) -> None:
        self._store, self._procfs, self._trust_environment = store, procfs, trust_environment
        self._hrr_bases: Sequence[str] = ()
        self._open: dict[CapturedProcess, ProcessQueue] = {}
        self._charged_ns: dict[CapturedProcess, int] = {}
        self._closing: dict[int, ProcessQueue] = {}
        self._has_news = False

    def set_hrr_bases(self, bases: Sequence[str]) -> None:
        self._hrr_bases = bases

    def can_open(self, pid: int) -> bool:
        return pid not in self._closing or self._closing[pid].is_done

    def describe(self, process: CapturedProcess, info: ProcessInfo, *, is_alive: bool) -> None:
        if process not in self._open:
            self._open[process] = self._store.open(info, process.plan.info, process.start_ns)
        queue, self._has_news = self._open[process], True
        queue.describe(info, self._hrr_search(process.pid) if is_alive else None)
        if is_alive and process.plan.options.command_line:
            queue.put_command_line(self._procfs.command_line(process.pid) or b"")

    def write(self, process: CapturedProcess, batch: Batch) -> None:
        self._store.put(self._open[process], batch)
        self._has_news = True

    def take_cpu_ns(self, process: CapturedProcess) -> int:
        before_ns, self._charged_ns[process] = self._charged_ns.get(process, 0), self._open[process].cpu_ns
        return self._charged_ns[process] - before_ns

    def end(self, process: CapturedProcess, end: Note) -> None:
        self._charged_ns.pop(process, None)
        if queue := self._open.pop(process, None):
            self._store.finish(queue, end)
            self._closing[process.pid], self._has_news = queue, True

    def flush(self) -> None:
        self._closing = {pid: queue for pid, queue in self._closing.items() if not queue.is_done}
        if self._has_news:
            self._has_news = False
            self._store.wake()

    def close(self) -> None:
        self._store.close()

    def _hrr_search(self, pid: int) -> HrrSearch | None:
        bases = list(self._hrr_bases)
        if self._trust_environment:
            named = os.fsdecode(self._procfs.environment(pid).get(HRR_VARIABLE.encode(), b""))
            bases += [named] if named.strip() else []
        if not bases or (ids := self._procfs.effective_ids(pid)) is None:
            return None
        own_view = f"{self._procfs.root}/{pid}"
        paths = [f"{own_view}/root{base}" if os.path.isabs(base) else f"{own_view}/cwd/{base}" for base in bases]
        return HrrSearch((*self._hrr_bases, *paths), self._procfs.inner_pid(pid), *ids)
