"""What the test hosts and images are made from: a Debian root, and wheels for installing without a network."""

import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hrrd-lab/ship"
PYTHON = "3.11"  # Debian 12's
_KEPT_S = 7 * 86400
_WITHOUT = ("doc", "man", "locale", "info")


def run(*command, check=True, timeout=240, **options):
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options = {"capture_output": True, "text": True, **options}
    done = subprocess.run(list(map(str, command)), timeout=timeout, **options)
    assert not check or done.returncode == 0, f"{command}: {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cached(name, recipe, make):
    """The path that `make` filled, now or in the last week, for this recipe."""
    CACHE.mkdir(parents=True, exist_ok=True)
    path = CACHE / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}-{name}"
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists() or time.time() - path.stat().st_ctime > _KEPT_S:
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                make(Path(scratch, name))
                for stale in CACHE.glob(f"*-{name}"):
                    stale.rename(Path(scratch, stale.name))
                Path(scratch, name).rename(path)
    return path


def debian(name, suite, *packages):
    """A root filesystem; a tar file if the name says so."""
    options = [
        *("--quiet", "--variant=essential", f"--include={','.join(packages)}"),
        *(f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in _WITHOUT),
        "--dpkgopt=force-unsafe-io",
    ]
    return cached(name, (suite, options), lambda path: run("mmdebstrap", *options, suite, path, timeout=600))


def base_tar():
    """Serves as the host that boots systemd, and as the image's base."""
    return debian("base.tar", "bookworm", "python3-venv", "libstdc++6", "systemd", "dbus")


def wheels():
    def download(path):
        target = ("--python-version", PYTHON, "--only-binary", ":all:")
        run(sys.executable, "-m", "pip", "download", "-q", *target, "-d", path, f"{ROOT}[nvidia,python]", "hatchling")

    return cached("wheels", (ROOT / "pyproject.toml").read_text(), download)


def engines_root():
    """Debian 13, for its Docker and containerd."""
    packages = ("docker.io", "docker-cli", "docker-compose", "containerd", "containernetworking-plugins", "mount")
    return debian("engines", "trixie", *packages)
