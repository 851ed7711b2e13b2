"""What the lab's parts share on this machine: its programs, its error and its cache."""

import contextlib
import fcntl
import os
import shutil
import subprocess
from pathlib import Path

SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


class LabError(Exception):
    pass


def run(*command, **options):
    environment = os.environ | {"PATH": SEARCH_PATH, "LC_ALL": "C"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    if done.returncode:
        raise LabError(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def missing_programs(names):
    """What to tell the user if some of these programs are not installed."""
    if missing := [name for name in names if not shutil.which(name, path=SEARCH_PATH)]:
        return f"the lab needs {', '.join(missing)}; on Debian 12, run .ci/install-lab as root"
    return None


@contextlib.contextmanager
def locked_cache():
    """Gives the cache's folder, which no other process fills meanwhile."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hrrd-lab"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield cache
