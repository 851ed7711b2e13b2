"""Gets names for frames from the worker process, without ever making the caller wait."""

from __future__ import annotations

import queue
from collections import defaultdict

from hrrd.host.threads import start_thread
from hrrd.stacks.client.maps import MappedFile, UnnamedFrame
from hrrd.stacks.client.worker_process import IDLE_S, NAMES, WorkerError, WorkerProcess
from hrrd.stacks.protocol import MappedFileRef, NamesReply, NamesRequest

_MAX_WAITING_FRAMES = 200_000


class Namer:
    """Has the worker process name frames, from a thread of its own.

    Sets `function` on every frame that it is given, if only to say that there is no name.
    """

    def __init__(self, worker: WorkerProcess) -> None:
        self._worker = worker
        self._jobs: queue.SimpleQueue[tuple[NamesRequest, list[UnnamedFrame]] | None] = queue.SimpleQueue()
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
                self._jobs.put((request, items))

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
            request, items = job
            _apply(self._ask(request), items)
            self._answered += len(items)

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
