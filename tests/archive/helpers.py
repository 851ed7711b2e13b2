"""Ways to drive the archive, and to look at what it left."""

import contextlib
import io
import logging
import multiprocessing
import os
import stat
from typing import NamedTuple

from hrrd.archive import open_archive
from hrrd.archive.files.space import Reserve
from hrrd.archive.write.store import Store
from hrrd.archive.write.writer import WriterOptions
from hrrd.cli import main
from hrrd.records import Note
from tests.archive import synthetic
from tests.archive.synthetic import CAPTURE, SECOND, START_NS
from tests.support import require_root, wait_for

END = Note(START_NS + 3 * SECOND, "end", {"reason": "exited", "exit_code": 0})


class Done(NamedTuple):
    code: int
    out: str
    err: str


def command(*args):
    """Run hrrd in this process, which is far quicker than starting it."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([*map(str, args)])
    return Done(code, out.getvalue(), err.getvalue())


class Running(logging.Handler):
    """A store, as `record` and `serve` use it. `lines` are its warnings."""

    def __init__(self, base, budget=None, **options):
        super().__init__(logging.WARNING)
        self.lines, self._queues = [], []
        self.store = Store(str(base), WriterOptions(**{"reserve": Reserve(0, 0), **options}), budget)

    def emit(self, record):
        self.lines.append(record.getMessage())

    def __enter__(self):
        logging.getLogger("hrrd").addHandler(self)
        return self

    def __exit__(self, *_):
        for queue in self._queues:
            if not queue.is_closed:
                self.store.finish(queue, END)
        self.store.close()
        logging.getLogger("hrrd").removeHandler(self)

    def open(self, info=None, start_ns=START_NS, hrr=None):
        queue = self.store.open(info or synthetic.process(), CAPTURE, start_ns)
        queue.describe(queue.process, hrr)
        self._queues.append(queue)
        return queue

    def put(self, queue, batches):
        """Returns once the store has written them, or failed to."""
        before = queue.bytes_written
        for batch in batches:
            self.store.put(queue, batch)
        self.until(lambda: queue.problem or (queue.bytes_written > before and not queue.backlog.size))
        wait_for(lambda: not queue._in_service.locked(), "the end of its turn")

    def until(self, condition):
        wait_for(lambda: self.store.wake() or condition(), "the store")


def capture(base, info=None, *, command_line=None, start_ns=START_NS):
    """Three seconds of one process through a store. Gives the warnings."""
    with Running(base) as running:
        queue = running.open(info, start_ns)
        if command_line:
            queue.put_command_line(command_line)
        for batch in synthetic.busy(3, 10, stacks=4, start_ns=start_ns):
            running.store.put(queue, batch)
    return running.lines


def in_child(function, uid=None):
    """The result of a function that ran in a forked process, as another user if asked."""

    def run(pipe):
        if uid is not None:
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
        pipe.send(function())

    if uid is not None:
        require_root()
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=run, args=(theirs,))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        child.join()


class Read(NamedTuple):
    times: list
    complete: bool
    problems: list
    gaps: list


def read(path, **selection):
    """What the one process in an archive holds."""
    with open_archive(path) as archive:
        (process,) = archive.processes(**selection)
        times = process.samples().time_ns.tolist()
        return Read(times, process.complete, process.problems, [n for n in process.notes() if n.kind == "gap"])


def losses(found):
    """The reason of each gap, with the samples that it says were lost."""
    return [(gap.details["reason"], gap.details["lost"]) for gap in found.gaps]


def cpu_ns(path, **selection):
    with open_archive(path) as archive:
        return int(archive.processes(**selection)[0].counters().counters["task-clock"].sum())


def times_of(batches):
    return [sample.time_ns for batch in batches for sample in batch.samples]


def mode(path):
    return stat.S_IMODE(path.lstat().st_mode)


def snapshot(folder):
    """Every name below a folder, with its mode and content."""
    return {str(p): (p.lstat().st_mode, p.is_file() and p.read_bytes()) for p in [folder, *folder.rglob("*")]}
