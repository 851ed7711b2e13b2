"""Builds archives from made-up batches, with the real writer. For tests and benchmarks."""

import contextlib
import random
from unittest import mock

from hrrd.archive.files.folder import Folder
from hrrd.archive.files.space import Reserve
from hrrd.archive.format import layout
from hrrd.archive.write.writer import ProcessWriter, WriterOptions
from hrrd.records import (
    Batch,
    CaptureInfo,
    CounterInfo,
    Counts,
    Frame,
    Function,
    Module,
    Note,
    ProcessId,
    ProcessInfo,
    Reading,
    Series,
    Stack,
    StackEnd,
    StackSample,
    Thread,
    Wait,
)

SECOND = 10**9
START_NS = 1000 * SECOND
COUNTERS = (CounterInfo("task-clock", is_time=True), CounterInfo("page-faults"), CounterInfo("context-switches"))
CAPTURE = CaptureInfo("inherit", COUNTERS, "fp", frequency_hz=99)
MODULE = Module("/opt/app/bin/app", "ab" * 20)
ENGINE = Series("gpu_engine_busy", "counter", "ns", (("engine", "rcs0"), ("pci_bdf", "0000:03:00.0")))
RESIDENT = Series("process_resident", "gauge", "bytes")


class NoSync:
    """Stands in for the syncer's thread where power loss is of no concern."""

    def sync_and_close(self, fd, on_failure):
        Folder(fd, "", 0).close()
        return True


def process(pid=4242, comm="app", *, parent_pid=1, boot_id="boot-1", start_ticks=100, workload=None, labels=None):
    return ProcessInfo(ProcessId(boot_id, pid, start_ticks), parent_pid, comm, 1000, workload or comm, labels or {})


class Stacks:
    """`stacks("leaf", "caller", "main")` gives the same object for the same names, as a capture does."""

    def __init__(self, module=MODULE):
        self._module, self._frames, self._stacks = module, {}, {}

    def __call__(self, *names, end=StackEnd.NOT_UNWOUND):
        if (names, end) not in self._stacks:
            self._stacks[names, end] = Stack(tuple(map(self._frame, names)), end)
        return self._stacks[names, end]

    def _frame(self, name):
        offset = 0x1000 + 0x40 * len(self._frames)
        return self._frames.setdefault(name, Frame(self._module, offset + 8, Function(offset, name)))


def wall_clock(start_wall_ns):
    """A context in which writers take START_NS to be this time since the epoch."""
    return mock.patch("hrrd.archive.write.writer.wall_offset_ns", lambda: start_wall_ns - START_NS)


@contextlib.contextmanager
def writing(base, info=None, capture=CAPTURE, start_ns=START_NS, **options):
    """An open writer. Unless it is finished, it is left as a killed recorder leaves it. `options` are WriterOptions."""
    info, options = info or process(), WriterOptions(**{"reserve": Reserve(0, 0), **options})
    with Folder.open(str(base), create=True) as folder:
        writer = ProcessWriter(folder, layout.process_folder(info.id.pid), info, capture, start_ns, options, NoSync())
    try:
        yield writer
    finally:
        writer.let_go()


def write(base, batches, info=None, capture=CAPTURE, start_ns=START_NS, *, finish=True, **options):
    """Write one process's folder, with a flush for each batch, and give its path."""
    last_ns = start_ns
    with writing(base, info, capture, start_ns, **options) as writer:
        for batch in batches:
            writer.add(batch)
            writer.flush()
            last_ns = max(last_ns, batch.time_range()[1] if batch else 0)
        if finish:
            writer.finish(Note(last_ns, "end", {"reason": "exited", "exit_code": 0}))
    return type(base)(writer.folder.path)


def busy(seconds, hz=99, *, threads=2, stacks=200, depth=12, start_ns=START_NS, seed=1, everything=False):
    """A batch for each second of a busy process. `everything` adds readings, waits and Python samples."""
    rng, make = random.Random(seed), Stacks()
    names = [f"function_{n}" for n in range(max(2, stacks // 2))]
    trunks = [tuple(rng.choices(names, k=max(0, depth - 3))) for _ in range(max(1, stacks // 20))]
    pool = [make(*rng.choices(names, k=2), *rng.choice(trunks), "main") for _ in range(stacks)]
    weights = [1 / (rank + 1) for rank in range(stacks)]
    team, period = [Thread(4242 + n, f"worker-{n}") for n in range(threads)], SECOND // hz
    for second in range(seconds):
        first_ns, end_ns = start_ns + second * SECOND, start_ns + (second + 1) * SECOND
        batch = Batch()
        for n, stack in enumerate(rng.choices(pool, weights, k=hz)):
            jitter = rng.randrange(min(period, 4000))
            deltas = (period + jitter - 2000 * (period > 2000), int(jitter < 400), int(jitter < 40))
            batch.samples.append(StackSample(first_ns + n * period + jitter, team[n % threads], stack, period, deltas))
        batch.counts = [Counts(end_ns, SECOND, t, 0, 0, (SECOND // threads, rng.randrange(50), 3)) for t in team]
        if everything:
            batch.readings = [
                Reading(end_ns, SECOND, ENGINE, rng.randrange(SECOND)),
                Reading(end_ns, SECOND, RESIDENT, 1 << 30),
            ]
            blocked = make("futex_wait", "main", end=StackEnd.COMPLETE)
            batch.waits = [Wait(end_ns, SECOND // 4, team[0], blocked, SECOND // 2, second % 2 == 1)]
            batch.python_samples = [StackSample(first_ns + 1, team[0], make("py::step:train.py"), SECOND, ())]
        yield batch
