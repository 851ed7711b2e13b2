"""Gets names for frames from the worker process, without ever making the caller wait."""

from __future__ import annotations

import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from hrrd.host.threads import start_thread
from hrrd.stacks.client.maps import MappedFile, UnnamedFrame
from hrrd.stacks.client.worker_process import IDLE_S, NAMES, WorkerError, WorkerProcess
from hrrd.stacks.protocol import (
    PERF_MAP_PAGE_BITS,
    MappedFileRef,
    NamesReply,
    NamesRequest,
    PerfMapCursor,
    PerfMapsRequest,
)

_MAX_WAITING_FRAMES = 200_000


@dataclass
class PerfMapCheck:
    """A look at whether the perf maps of some generated code still say what they did.

    The namer fills it in, and then sets `done`. Afterwards `cursors` has None for those without a map, and
    `renamed` the addresses at which there is now other code.
    """

    cursors: dict[MappedFile, PerfMapCursor | None]
    renamed: dict[MappedFile, list[int]] = field(default_factory=dict)
    done: threading.Event = field(default_factory=threading.Event)


class Namer:
    """Has the worker process name frames, from a thread of its own.

    Sets `function` on every frame that it is given, if only to say that there is no name.
    """

    def __init__(self, worker: WorkerProcess) -> None:
        self._worker = worker
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._submitted = self._answered = 0
        self._thread = start_thread("names", self._run)

    def submit(self, unnamed: list[UnnamedFrame]) -> None:
        by_file: dict[MappedFile, list[UnnamedFrame]] = defaultdict(list)
        for item in unnamed:
            by_file[item.file].append(item)
        for file, items in by_file.items():
            pids = tuple(dict.fromkeys(item.pid for item in reversed(items)))[:4]
            where = MappedFileRef(file.identity, pids, items[-1].start, items[-1].end) if file.identity else None
            request = NamesRequest(where, [item.place for item in items], file.perf_map_owners)
            if self._submitted - self._answered > _MAX_WAITING_FRAMES:
                _apply(NamesReply.none(request, "the stacks worker fell behind"), items)
            else:
                self._submitted += len(items)
                self._jobs.put(partial(self._name, request, items))

    def check_perf_maps(self, check: PerfMapCheck) -> None:
        """It also names the frames that had no name, and now have."""
        self._jobs.put(partial(self._check, check))

    def wait(self, timeout_s: float) -> bool:
        """Until all that has been submitted has its names."""
        done = threading.Event()
        self._jobs.put(done.set)
        return done.wait(timeout_s)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(1)
        self._worker.close()

    def _run(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=IDLE_S / 2)
            except queue.Empty:
                self._worker.stop_if_idle()
                continue
            if job is None:
                return
            job()

    def _name(self, request: NamesRequest, items: list[UnnamedFrame]) -> None:
        _apply(self._ask(request), items)
        self._answered += len(items)

    def _check(self, check: PerfMapCheck) -> None:
        request = PerfMapsRequest({file.perf_map_owners[0]: cursor for file, cursor in check.cursors.items()})
        try:
            changes = self._worker.ask(NAMES, lambda _: request)
        except WorkerError:
            changes = {}
        for file in check.cursors:
            check.cursors[file], pages = changes.get(file.perf_map_owners[0], (None, set()))
            if pages != set():
                check.renamed[file] = self._name_again(file, pages)
        check.done.set()

    def _name_again(self, file: MappedFile, pages: set[int] | None) -> list[int]:
        frames = {
            address: frame
            for address, frame in file.frames.copy().items()
            if frame.function and (pages is None or address >> PERF_MAP_PAGE_BITS in pages)
        }
        renamed = []
        functions = self._ask(NamesRequest(None, list(frames), file.perf_map_owners)).functions if frames else []
        for (address, frame), function in zip(frames.items(), functions, strict=True):
            if frame.function and frame.function.name and frame.function != function:
                renamed.append(address)
            elif frame.function != function:
                frame.function = function
                file.module.late_names += 1
        return renamed

    def _ask(self, request: NamesRequest) -> NamesReply:
        try:
            names: NamesReply = self._worker.ask(NAMES, lambda _: request)
        except WorkerError as error:
            return NamesReply.none(request, str(error))
        return names


def _apply(names: NamesReply, items: list[UnnamedFrame]) -> None:
    module = items[0].file.module
    module.build_id, module.problem = names.build_id or module.build_id, names.problem or module.problem
    for item, function in zip(items, names.functions, strict=True):
        item.frame.function = function
