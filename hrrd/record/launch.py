"""Starts a command that waits, before its exec, until its events are in place."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from hrrd.errors import HrrdError
from hrrd.host.procfs import Procfs


class Launch:
    """Starts the command to record, and holds it until its events are open.

    Make it before any thread is started. The command gets the descriptors, signals and environment that we got.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        # Not os.environ, to which Python adds LC_CTYPE in the C locale.
        environment = Procfs().environment(os.getpid()) or dict(os.environb)
        go_read, self._go = os.pipe()
        self._failure, failure_write = os.pipe()
        self._children_ignored = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
        self.pid = os.fork()
        if self.pid == 0:
            os.close(self._go)
            self._become_command(go_read, failure_write, environment)
        os.close(go_read)
        os.close(failure_write)

    def _become_command(self, go: int, failure: int, environment: dict[bytes, bytes]) -> NoReturn:
        try:
            if os.read(go, 1):  # nothing comes if the recorder could not start
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
                    signal.signal(number, signal.SIG_DFL)
                if self._children_ignored:
                    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
                os.execvpe(self._command[0], list(self._command), environment)
        except (OSError, ValueError) as error:
            os.write(failure, (getattr(error, "strerror", None) or str(error)).encode())
        finally:
            os._exit(127)

    def release(self) -> None:
        """Let the command run. Raises HrrdError if it cannot."""
        self._let_go()
        self._check_exec()

    def _let_go(self) -> None:
        os.write(self._go, b"\0")
        os.close(self._go)

    def _check_exec(self) -> None:
        if self._failure < 0:
            return
        with open(self._failure, "rb") as failure:
            problem = failure.read().decode()
        self._failure = -1
        if problem:
            os.waitpid(self.pid, 0)
            raise HrrdError(f"cannot run {self._command[0]!r}: {problem}")

    def poll(self) -> dict[str, int] | None:
        """How the command ended, once it has: the details of its `end` note."""
        pid, status, usage = os.wait4(self.pid, os.WNOHANG)
        if not pid:
            return None
        code = os.waitstatus_to_exitcode(status)
        ending = {"signal": -code} if code < 0 else {"exit_code": code}
        return ending | {"rusage_cpu_ns": round((usage.ru_utime + usage.ru_stime) * 1e9)}
