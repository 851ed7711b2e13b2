"""A cgroup of the tests' own in every hierarchy, so that what containers make below it can be found and removed."""

import contextlib
import os
from pathlib import Path

from tests.support import wait_for


def hierarchies():
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    return [Path(place) for _, place, kind, *_ in mounts if kind in ("cgroup", "cgroup2")]


def _remove(name):
    for hierarchy in hierarchies():
        for folder, _, _ in os.walk(hierarchy / name, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
    return not any((hierarchy / name).exists() for hierarchy in hierarchies())


@contextlib.contextmanager
def own_cgroup():
    """Gives a name. Whoever uses it makes the folders."""
    name = f"hrrd-test-{os.urandom(4).hex()}"
    try:
        yield name
    finally:
        wait_for(lambda: _remove(name), f"the cgroup {name} to empty")


def entering(name):
    """The prefix that runs a command in that cgroup, in the hierarchies that systemd uses."""
    chosen = [place / name for place in hierarchies() if place.name in ("cgroup", "unified", "systemd")]
    for folder in chosen:
        folder.mkdir(exist_ok=True)
    moves = "".join(f"echo $$ > {folder}/cgroup.procs; " for folder in chosen)
    return ["sh", "-ec", f'{moves}exec "$@"', "sh"]
