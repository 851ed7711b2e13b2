"""How long a process's threads waited for a CPU, and how many CPUs they may use."""

from __future__ import annotations

from dataclasses import dataclass, field

from hrrd.capture.sources.base import Source
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.thread import ThreadState
from hrrd.host.procfs import Procfs
from hrrd.records import ALLOWED_CPUS, MAIN_RUN_QUEUE_DELAY, OTHER_RUN_QUEUE_DELAY, Reading

_EVERY_NS = 3 * 10**9
_FEWEST_CPU_NS = 10_000_000
_MAX_THREADS_READ = 128


@dataclass
class _Delays:
    """When a process was last read, and each thread's CPU time and delay at its own last reading."""

    read_ns: int
    threads: dict[ThreadState, tuple[int, int]] = field(default_factory=dict)


class RunQueueSource(Source):
    """Reads the scheduler's statistics of the threads that have run. What a thread adds just before it ends is lost."""

    def __init__(self, procfs: Procfs) -> None:
        self._procfs = procfs
        self._processes: dict[CapturedProcess, _Delays] = {}

    def on_folder_opened(self, process: CapturedProcess, now_ns: int) -> None:
        self._processes[process] = _Delays(now_ns)

    def collect(self, process: CapturedProcess, now_ns: int) -> None:
        known = self._processes.get(process)
        if known and process.clock.has_run and (now_ns - known.read_ns >= _EVERY_NS or not known.threads):
            self._read(process, known, now_ns)

    def stop(self, process: CapturedProcess) -> None:
        self._processes.pop(process, None)

    def _read(self, process: CapturedProcess, known: _Delays, now_ns: int) -> None:
        known.threads = {thread: figures for thread, figures in known.threads.items() if not thread.exit_ns}
        used_ns = {t: t.cpu_ns - known.threads.get(t, (0, 0))[0] for t in process.threads.values() if not t.exit_ns}
        due = sorted((t for t in used_ns if used_ns[t] >= _FEWEST_CPU_NS), key=used_ns.__getitem__, reverse=True)
        rises = dict.fromkeys((MAIN_RUN_QUEUE_DELAY, OTHER_RUN_QUEUE_DELAY), 0)
        has_risen = False
        for thread in due[:_MAX_THREADS_READ]:
            if (delay_ns := self._procfs.run_queue_delay_ns(process.pid, thread.thread.tid)) is None:
                continue
            if thread in known.threads:  # the first reading may go back to before the capture
                series = MAIN_RUN_QUEUE_DELAY if thread.thread.tid == process.pid else OTHER_RUN_QUEUE_DELAY
                rises[series] += max(0, delay_ns - known.threads[thread][1])
                has_risen = True
            known.threads[thread] = thread.cpu_ns, delay_ns
        if has_risen:
            values = rises | ({ALLOWED_CPUS: cpus} if (cpus := self._procfs.allowed_cpus(process.pid)) else {})
            process.batch.readings += [Reading(now_ns, now_ns - known.read_ns, *each) for each in values.items()]
        if due:
            known.read_ns = now_ns
