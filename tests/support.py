"""What many tests need: requirements, waiting, and running hrrd."""

import contextlib
import functools
import io
import json
import os
import shutil
import subprocess
import sys
import time
import unittest
from pathlib import Path

from hrrd.cli import main

ROOT = Path(__file__).parent.parent
HRRD = [sys.executable, "-m", "hrrd"]
NOBODY = 65534
OTHER_USER = 65533
IN_GUEST = bool(os.environ.get("HRRD_LAB_GUEST"))


def require(condition, reason):
    """Skip on a laptop; fail in CI, where everything must run. It needs no pytest, for the benchmarks' sake."""
    if not condition:
        assert not os.environ.get("CI"), f"cannot run in CI: {reason}"
        raise unittest.SkipTest(reason)


def require_program(name):
    path = shutil.which(name)
    require(path, f"{name} is not installed")
    return path


def require_root():
    require(os.geteuid() == 0, "needs root")


def wait_for(condition, what, timeout=60):
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.3 if IN_GUEST else 0.02)  # emulated, a scrape is costly for both sides
    return result


def descriptors(pid="self"):
    """What a process's descriptors lead to. One that another thread closes meanwhile is left out."""
    links = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(path))
    return links


@functools.cache
def _is_open_to_all():
    return all(
        folder.stat().st_mode & 0o001
        for path in (ROOT, Path(sys.executable).resolve())
        for folder in (path, *path.parents)
    )


def as_user(uid, *capabilities):
    """The prefix that runs a command as `uid` with exactly these capabilities, such as "perfmon"."""
    require_root()
    require(_is_open_to_all(), "other users cannot read this checkout or its interpreter")
    granted = ",".join(["-all", *(f"+{name}" for name in capabilities)])
    return [
        *(require_program("setpriv"), "--pdeathsig=keep"),  # else `unshare --kill-child` would leave it running
        *(f"--reuid={uid}", f"--regid={uid}", "--clear-groups"),
        *(f"--inh-caps={granted}", f"--ambient-caps={granted}", f"--bounding-set={granted}"),
    ]


def without_locked_memory():
    """The prefix that runs a command with CAP_PERFMON and `ulimit -l 0`, as a user of this pytest process's own.

    The kernel grants each user perf_event_mlock_kb beyond the limit, for all of the user's processes together.
    """
    uid = NOBODY - 10 - os.getpid() % 1000  # below the tests' fixed users, and within the 65,536 that containers map
    return ["prlimit", "--memlock=0", *as_user(uid, "perfmon")]


def popen_options(command, options):
    """The options with which to start a command. In a guest, hrrd is forked instead, which is far quicker."""
    if not IN_GUEST or "hrrd" not in command or "env" in options:
        return options
    from tests.lab.preloaded import options_for

    start = command.index("hrrd") + 1 - len(HRRD)
    return options | options_for(command[:start], command[start + len(HRRD) :], options.get("pass_fds", ()))


def hrrd(*args, check=True, prefix=(), **options):
    command = [*prefix, *HRRD, *map(str, args)]
    done = subprocess.run(
        command, capture_output=True, timeout=240, **popen_options(command, {"text": True, **options})
    )
    assert "Traceback" not in str(done.stderr), done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def _json_of(command, *args, **options):
    """In this process unless there are options, since that saves importing numpy each time."""
    if options:
        return json.loads(hrrd(command, *args, "--json", **options).stdout)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([command, *map(str, args), "--json"]) == 0
    return json.loads(printed.getvalue())


report, dump, explain = (functools.partial(_json_of, command) for command in ("report", "dump", "explain"))
