"""The interface of a source."""

from __future__ import annotations

from hrrd.capture.tasks.process import CapturedProcess
from hrrd.records import SourceStatus


class Source:
    """Gathers one kind of data about processes, and adds it to their batches. Override the methods that it needs.

    A source keeps what it knows of a process to itself. All methods run on the main thread, and must not block.
    """

    def start(self, process: CapturedProcess) -> None:
        """A process has entered the table."""

    def on_folder_opened(self, process: CapturedProcess, now_ns: int) -> None:
        """It has got a folder of its own. A short-lived child never does."""

    def step(self, now_ns: int) -> None:
        """Called a few times a second, after the rings have been drained."""

    def collect(self, process: CapturedProcess, now_ns: int) -> None:
        """Add rows to the batch. Called about once a second, for each process that is not ignored."""

    def is_pending(self, process: CapturedProcess) -> bool:
        """Whether rows are still to come, for which a process that has exited should wait."""
        return False

    def finish(self, process: CapturedProcess, now_ns: int) -> None:
        """Add all that there is, without waiting: the process ends, or its events are being replaced."""

    def stop(self, process: CapturedProcess) -> None:
        """Drop what is kept about a process. Called when it becomes ignored, and always when it has ended."""

    def on_records_lost(self, process: CapturedProcess) -> None:
        """Some of the kernel's records, which may have been this process's, were lost."""

    def host_statuses(self) -> list[SourceStatus]:
        """The states that hold for the whole host. One process's go through `ProcessTable.set_status`."""
        return []

    def flush(self, now_ns: int) -> None:
        """The recorder is about to close: bring in what is under way. This one may wait."""

    def close(self) -> None:
        """All has been written."""
