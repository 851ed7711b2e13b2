"""The archive's thread, which decides whose data is written next."""

from __future__ import annotations

import heapq
import threading
import time
from dataclasses import replace

from hrrd.archive.files.base import BaseFolder
from hrrd.archive.files.disk_thread import DiskThread
from hrrd.archive.files.folder import Folder
from hrrd.archive.files.space import disk_size
from hrrd.archive.retention.housekeeper import Housekeeper
from hrrd.archive.write.process_queue import ProcessQueue
from hrrd.archive.write.trouble import ProblemLog, WriteProblem
from hrrd.archive.write.writer import WriterOptions

_URGENT_INTERVAL_S = 0.05
_IDLE_INTERVAL_S = 2.0
_ROUNDS_TO_CHECK_ALL = 30
_MIN_SEGMENT_BYTES = 16 << 10
_LONG_ROUND_S = 0.1
_STARVED_AFTER_S = 3.0
_WORTH_SEALING_BYTES = 64 << 10


class WriteScheduler:
    """Gives each queue its turn, the small ones first, and keeps the sum of the encoders within a limit.

    `problem` says why some process is not being written.
    """

    def __init__(self, base: BaseFolder, options: WriterOptions, housekeeper: Housekeeper, log: ProblemLog) -> None:
        self.problem: str | None = None
        self.bytes_written = self.encoder_bytes = 0
        self._base, self._options, self._housekeeper, self._log = base, options, housekeeper, log
        self._queues: dict[ProcessQueue, None] = {}
        self._last_turn_s: dict[ProcessQueue, float] = {}
        self._folder_owners: dict[int, ProcessQueue] = {}
        self._disk_bytes = (base.folder and disk_size(base.folder)) or 2**63
        self._max_encoder_bytes = 2**63
        self._lacks_room = self._is_closing = self._have_queues_changed = False
        self._wake = threading.Event()
        self._thread = DiskThread("archive", self._run)
        self._thread.start()

    @property
    def queue_count(self) -> int:
        return len(self._queues)

    def queues(self) -> list[ProcessQueue]:
        return list(self._queues)

    def add(self, queue: ProcessQueue) -> None:
        self._queues[queue] = None
        self._have_queues_changed = True

    def remove_if_done(self, queue: ProcessQueue) -> None:
        if queue.is_done:
            self._queues.pop(queue, None)
            self._have_queues_changed = True

    def limit_encoders(self, limit_bytes: int) -> None:
        self._max_encoder_bytes = limit_bytes

    def wake(self) -> None:
        self._wake.set()

    def is_hung(self) -> bool:
        return self._thread.is_hung()

    def close(self) -> bool:
        """False if the disk hangs."""
        self._is_closing = True
        self._wake.set()
        return self._thread.join()

    def _run(self) -> None:
        urgent: list[ProcessQueue] = []
        next_round_s, wait_s = time.monotonic() + _IDLE_INTERVAL_S, _IDLE_INTERVAL_S
        while not self._is_closing or self._queues:
            woken = self._wake.wait(min(wait_s, _URGENT_INTERVAL_S) if self._is_closing else wait_s)
            if woken or self._is_closing or time.monotonic() >= next_round_s:
                self._wake.clear()
                next_round_s, urgent = time.monotonic() + _IDLE_INTERVAL_S, self._due()
            unfinished = self._round(urgent)
            urgent = list({*unfinished, *(queue for queue in urgent if queue.is_urgent)})
            wait_s = 0 if unfinished else _URGENT_INTERVAL_S if urgent else _IDLE_INTERVAL_S
        self._base.close()

    def _due(self) -> list[ProcessQueue]:
        """Of the queues with nothing to write, a few get a turn, so that each has its files checked within a minute."""
        now_ns, queues = time.monotonic_ns(), self.queues()
        checked = heapq.nsmallest(
            len(queues) // _ROUNDS_TO_CHECK_ALL + 1, self._last_turn_s, self._last_turn_s.__getitem__
        )
        return [queue for queue in queues if queue.is_due(now_ns) or queue in checked]

    def _round(self, queues: list[ProcessQueue]) -> list[ProcessQueue]:
        """Serve some queues, and give those that have more to write. A long round makes way when new data comes."""
        long_at_s = time.monotonic() + _LONG_ROUND_S
        base, options = self._follow_base(), self._fitted_options()
        if self._have_queues_changed:
            self._index_queues()
        unfinished, can_seal = [], True
        for queue in self._in_order(queues):
            before = queue.bytes_written
            self._serve(queue, base, options)
            if can_seal and self.encoder_bytes > self._max_encoder_bytes:
                can_seal = self._seal_largest(base, options)
            if queue.backlog.size and queue.bytes_written > before and not queue.problem:
                unfinished.append(queue)
            if self._wake.is_set() and time.monotonic() >= long_at_s:
                break
        self._sum_up(base)
        return unfinished

    def _index_queues(self) -> None:
        self._have_queues_changed = False
        everyone = self.queues()
        self._folder_owners = {queue.process.id.pid: queue for queue in reversed(everyone)}
        self._last_turn_s = {queue: self._last_turn_s.get(queue, time.monotonic()) for queue in everyone}
        self.encoder_bytes = sum(queue.encoder_bytes for queue in everyone)

    def _in_order(self, queues: list[ProcessQueue]) -> list[ProcessQueue]:
        """The smallest first, after one that has long had no turn: even the largest must get its gaps written."""
        starved = min(queues, key=lambda queue: self._last_turn_s.get(queue, float("inf")), default=None)
        if starved and time.monotonic() - self._last_turn_s.get(starved, 0.0) < _STARVED_AFTER_S:
            starved = None
        return sorted(queues, key=lambda queue: -1 if queue is starved else queue.backlog.size)

    def _follow_base(self) -> Folder | OSError:
        before = self._base.folder
        with self._thread.step():
            try:
                folder = self._base.follow(create=True)
            except OSError as error:
                return error
            if folder is not before:
                self._disk_bytes = disk_size(folder) or 2**63
                self._housekeeper.notice(pressing=True)
        return folder

    def _fitted_options(self) -> WriterOptions:
        """Only sealed segments can be pruned, so those being written must stay a small part of each budget."""
        budget, options = self._housekeeper.budget, self._options
        if budget is None:
            return options
        max_bytes = min(budget.max_bytes or self._disk_bytes, self._disk_bytes)
        size = min(options.segment_bytes, max(_MIN_SEGMENT_BYTES, max_bytes // max(32, 4 * len(self._queues))))
        age_ns = min(options.segment_ns, max(10**9, (budget.max_age_ns or 2**63) // 8))
        if (size, age_ns) == (options.segment_bytes, options.segment_ns):
            return options
        return replace(options, segment_bytes=size, segment_ns=age_ns)

    def _serve(
        self, queue: ProcessQueue, base: Folder | OSError, options: WriterOptions, *, may_take_more: bool = True
    ) -> None:
        folder_owner = self._folder_owners.get(queue.process.id.pid, queue)
        if folder_owner is not queue and folder_owner.is_closed and not folder_owner.is_done:
            folder_owner.stop_waiting()  # the pid's last owner still has the folder
            return
        written, held = queue.bytes_written, queue.encoder_bytes
        with self._thread.step():
            queue.service(base, options, is_closing=self._is_closing, may_take_more=may_take_more)
        self._last_turn_s[queue] = time.monotonic()
        self.bytes_written += queue.bytes_written - written
        self.encoder_bytes += queue.encoder_bytes - held
        self._housekeeper.notice(queue.bytes_written - written, index_changed=queue.is_done)
        if queue.problem and not queue.is_done:
            self.problem = self.problem or queue.problem.text
        self.remove_if_done(queue)

    def _seal_largest(self, base: Folder | OSError, options: WriterOptions) -> bool:
        """False if that could not free enough."""
        before = 2**63
        while self._max_encoder_bytes < self.encoder_bytes < before:  # a second pass gives up on awaited names
            before = self.encoder_bytes
            for queue in sorted(self.queues(), key=lambda queue: -queue.encoder_bytes):
                if self.encoder_bytes <= self._max_encoder_bytes * 7 // 8 or queue.encoder_bytes < _WORTH_SEALING_BYTES:
                    break
                if not queue.problem:
                    queue.free_memory()
                    self._serve(queue, base, options, may_take_more=False)
        return self.encoder_bytes <= self._max_encoder_bytes

    def _sum_up(self, base: Folder | OSError) -> None:
        problems = [queue.problem for queue in self.queues() if queue.problem]
        if isinstance(base, OSError):
            problems.insert(0, WriteProblem.of(base, self._base.path, was_writing=True))
            self._log.note(problems[0])
        lacked_room, self._lacks_room = self._lacks_room, any(problem.is_lack_of_room for problem in problems)
        self._housekeeper.notice(pressing=self._lacks_room and not lacked_room)
        if not problems and not self._is_closing:
            self._log.note_all_clear()
        self.problem = problems[0].text if problems else None
