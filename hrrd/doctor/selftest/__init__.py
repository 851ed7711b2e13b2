"""Proves on the running kernel that events behave as hrrd relies on. docs/perf-library.md lists the checks."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import resource
import select
import signal
from collections.abc import Collection
from typing import NoReturn

from hrrd.doctor.selftest import inheritance, traps
from hrrd.doctor.selftest.trial import Check, FailedError, Trial, missing_feature
from hrrd.errors import PerfError

CHECKS = {**inheritance.CHECKS, **traps.CHECKS}
_TIMEOUT_S = 120


def run_selftest() -> list[dict[str, str]]:
    """For each check: `check`, `result` (passed, failed or unsupported) and `detail`."""
    return [run_check(name) for name in CHECKS]


def run_check(name: str, leave_out: Collection[str] = (), timeout_s: float = _TIMEOUT_S) -> dict[str, str]:
    """Run one check in a child process. `leave_out` drops attributes from its events, to show that it can fail."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        _become_check(CHECKS[name], Trial(leave_out), writer)
    os.close(writer)
    try:
        poller = select.poll()
        poller.register(reader, select.POLLIN)
        answer = os.read(reader, select.PIPE_BUF) if poller.poll(timeout_s * 1000) else None
    finally:
        os.close(reader)
        status = _end(pid)
    if answer:
        result, detail = json.loads(answer)
    elif answer is None:
        result, detail = "failed", f"it hung for {timeout_s:g} s"
    elif status == -signal.SIGTRAP:
        result, detail = "unsupported", "this kernel kills a thread that has SIGTRAP blocked, as before Linux 5.18"
    else:
        result, detail = "failed", f"its process ended with status {status}"
    return {"check": name, "result": result, "detail": detail}


def _end(pid: int) -> int | None:
    """Kill a check and whatever it started, and give its exit status."""
    for target in (pid, -pid):  # it may not have made its process group yet
        with contextlib.suppress(ProcessLookupError):
            os.kill(target, signal.SIGKILL)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # we were started with SIGCHLD ignored
        return None


def _become_check(check: Check, trial: Trial, writer: int) -> NoReturn:
    try:
        gc.freeze()  # a collection would copy the parent's heap, and those faults would overflow a check's ring
        os.setpgid(0, 0)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.write(writer, json.dumps(_judge(check, trial)).encode())
    finally:
        os._exit(0)


def _judge(check: Check, trial: Trial) -> tuple[str, str]:
    if lack := missing_feature(check.needs):
        return "unsupported", lack
    try:
        return "passed", check.run(trial)
    except (FailedError, PerfError) as error:
        return "failed", str(error)
    except Exception as error:
        return "failed", f"it could not run: {error!r}"
