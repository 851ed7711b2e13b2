"""Starting the threads that work beside the main one."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """A daemon thread, since a read can block for ever. It takes no signals: those are the program's."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread
