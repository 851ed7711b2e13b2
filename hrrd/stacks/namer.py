"""Gets names for frames from the worker process, without ever making the caller wait."""

from __future__ import annotations

import contextlib
import logging
import pickle
import queue
import select
import subprocess
import sys
import threading
from collections import defaultdict

from hrrd.stacks.maps import MappedFile, Unnamed
from hrrd.stacks.worker import Answer, Request, unanswered

log = logging.getLogger(__name__)

_ANSWER_TIMEOUT_S = 30
_MAX_WAITING_FRAMES = 200_000
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from hrrd.stacks.worker import serve; serve()"


class Namer:
    """Sets `function` on every frame that it is given, if only to say that there is no name."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Request, list[Unnamed]] | None] = queue.SimpleQueue()
        self._submitted = self._answered = 0
        self._worker: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._run, name="names", daemon=True)
        self._thread.start()

    @property
    def worker_pid(self) -> int | None:
        return worker.pid if (worker := self._worker) else None

    def submit(self, unnamed: list[Unnamed]) -> None:
        by_file: dict[MappedFile, list[Unnamed]] = defaultdict(list)
        for item in unnamed:
            by_file[item.file].append(item)
        for file, items in by_file.items():
            assert file.identity is not None
            pids = list(dict.fromkeys(item.pid for item in reversed(items)))[:4]
            request = Request(
                file.identity, pids, items[-1].start, items[-1].end, [item.frame.offset for item in items]
            )
            if self._submitted - self._answered > _MAX_WAITING_FRAMES:
                _apply(unanswered(request, "the names worker fell behind"), items)
            else:
                self._submitted += len(items)
                self._jobs.put((request, items))

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(1)
        if worker := self._worker:
            worker.kill()

    def _run(self) -> None:
        while job := self._jobs.get():
            request, items = job
            _apply(self._ask(request), items)
            self._answered += len(items)
        self._stop_worker()

    def _ask(self, request: Request) -> Answer:
        problem = "the names worker failed on it"
        for _ in range(2):  # the worker may have been killed while it was idle
            try:
                worker = self._worker = self._worker or _start_worker()
                assert worker.stdin and worker.stdout
                pickle.dump(request, worker.stdin)
                worker.stdin.flush()
                poller = select.poll()
                poller.register(worker.stdout, select.POLLIN)
                if poller.poll(_ANSWER_TIMEOUT_S * 1000):
                    answer: Answer = pickle.load(worker.stdout)
                    return answer
                problem = f"reading it took more than {_ANSWER_TIMEOUT_S} s"
                self._stop_worker()
                break
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                log.debug("The names worker failed: %r", error)
                self._stop_worker()
        return unanswered(request, problem)

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.kill()
            with contextlib.suppress(subprocess.TimeoutExpired, OSError):  # it may be stuck on a dead mount
                worker.communicate(timeout=1)


def _start_worker() -> subprocess.Popen[bytes]:
    # A session of its own keeps Ctrl-C away from it, so that the last frames still get names.
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )


def _apply(answer: Answer, items: list[Unnamed]) -> None:
    module = items[0].file.module
    module.build_id, module.problem = answer.build_id or module.build_id, answer.problem or module.problem
    for item, function in zip(items, answer.functions, strict=True):
        item.frame.function = function
