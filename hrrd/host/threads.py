"""The threads that work beside the main one."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable

from hrrd.host.faults import contain_faults
from hrrd.host.files import read_text

_RESTART_AFTER_S = 1.0


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """A daemon thread, since a read can block for ever. It takes no signals: those are the program's."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


def start_supervised(name: str, loop: Callable[[], object]) -> threading.Thread:
    """A thread that must last: if `loop` raises, that is reported, and it is called again. It ends by returning."""

    def run() -> None:
        while True:
            with contain_faults(f"the thread {name}"):
                loop()
                return
            time.sleep(_RESTART_AFTER_S)

    return start_thread(name, run)


def thread_state(thread: threading.Thread) -> str:
    """The kernel's letter for one of our threads, such as R or D. Empty once it has ended."""
    return (read_text(f"/proc/self/task/{thread.native_id}/stat") or "").rpartition(") ")[2][:1]
