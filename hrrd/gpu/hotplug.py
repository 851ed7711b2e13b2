"""Waits until the set of GPUs may have changed."""

from __future__ import annotations

import os
import select
import time
from typing import Any

RESCAN_S = 5.0
_UDEV_AFTER_S = 1.0  # loading libudev runs ldconfig, which a short recording should not pay for
_SETTLE_S = 0.1


class Hotplug:
    """Listens to udev for GPUs that come and go.

    Device events only hurry the rescan, so nothing is lost where there are none or libudev is missing.
    """

    def __init__(self) -> None:
        self._wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poll = select.poll()
        self._poll.register(self._wake_fd, select.POLLIN)
        self._monitor: Any = None
        self._has_waited = False

    def wait(self) -> None:
        if not self._has_waited:
            self._has_waited = True
            if not self._poll.poll(min(_UDEV_AFTER_S, RESCAN_S) * 1000):
                self._listen()
            return
        deadline = time.monotonic() + RESCAN_S
        while ready := self._poll.poll(max(deadline - time.monotonic(), 0) * 1000):
            if any(fd == self._wake_fd for fd, _ in ready):
                return
            if self._drain():  # a driver announces its nodes one by one
                deadline = min(deadline, time.monotonic() + _SETTLE_S)
            if time.monotonic() >= deadline:
                return

    def _listen(self) -> None:
        try:
            import pyudev

            # The kernel's own events arrive without a udev daemon, which a container does not have.
            monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
            for subsystem in ("drm", "accel", "pci"):
                monitor.filter_by(subsystem)
            monitor.start()
        except (ImportError, OSError):
            return
        self._monitor = monitor
        self._poll.register(monitor.fileno(), select.POLLIN)

    def _drain(self) -> bool:
        try:
            return self._monitor.poll(timeout=0) is not None
        except OSError:  # events overflowed the socket, which the rescan makes up for, or it broke
            self._poll.unregister(self._monitor.fileno())
            self._listen()
            return True

    def interrupt(self) -> None:
        """End this wait and every later one."""
        os.eventfd_write(self._wake_fd, 1)

    def close(self) -> None:
        os.close(self._wake_fd)
        self._monitor = None
