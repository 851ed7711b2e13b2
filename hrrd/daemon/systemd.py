"""systemd's notification protocol: one datagram for each change of state."""

from __future__ import annotations

import contextlib
import os
import socket
import time


class Notifier:
    """Does nothing outside a unit of Type=notify. Its variables are taken away, so that no worker speaks for us."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        watchdog_us = os.environ.pop("WATCHDOG_USEC", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._every_s = int(watchdog_us) / 4e6 if watchdog_us.isdecimal() else None
        self._alive_s = 0.0
        self._status = ""

    def ready(self) -> None:
        self._send("READY=1")

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def alive(self, status: str) -> None:
        if status != self._status:
            self._status = status
            self._send(f"STATUS={status}")
        if self._every_s and time.monotonic() - self._alive_s >= self._every_s:
            self._alive_s = time.monotonic()
            self._send("WATCHDOG=1")

    def _send(self, message: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
