"""Podman or Docker, behind one interface, and the image built from the shipped Containerfile."""

import contextlib
import os
import shutil
import tempfile

from tests.ship import supplies
from tests.ship.cgroups import own_cgroup
from tests.ship.supplies import run
from tests.support import ROOT

IMAGE, BASE = "localhost/hrrd:latest", "localhost/base:latest"
SECCOMP = ROOT / "containers/seccomp.json"
LOCKED_DOWN = ("--cap-drop", "all", "--read-only", "--security-opt", "no-new-privileges")


class Engine:
    def __init__(self, command, run_options=()):
        self.command = command
        self._run_options = run_options
        self._names = []

    def __call__(self, *arguments, **options):
        return run(*self.command, *arguments, **options)

    def run(self, *arguments, **options):
        self._names.append(name := f"t-{os.urandom(4).hex()}")
        return self("run", "--name", name, *self._run_options, *arguments, **options)

    def start(self, *arguments):
        return self.run("--detach", *arguments).stdout.strip()

    def inspect(self, container, field):
        return self("inspect", "--format", "{{" + field + "}}", container).stdout.strip()

    def logs(self, container):
        done = self("logs", container)
        return done.stdout + done.stderr

    def remove_containers(self):
        while self._names:  # newest first, since one may live in an older one's namespace
            self("kill", self._names[-1], check=False)
            self("rm", "--force", "--volumes", self._names.pop(), check=False)


@contextlib.contextmanager
def podman_with_image(folder):
    """A Podman with storage and a cgroup of its own."""
    run_root = tempfile.mkdtemp(prefix="hrrd-podman-", dir="/run")  # Podman refuses a path of over 50 characters
    command = [
        *("podman", "--root", folder / "storage", "--runroot", run_root, "--tmpdir", folder / "tmp"),
        *("--runtime", "runc", "--cgroup-manager", "cgroupfs", "--events-backend", "none"),
    ]
    with own_cgroup() as cgroup:
        # Podman's usual limits are above what root may set where it lacks CAP_SYS_RESOURCE.
        limits = ("--ulimit", "nofile=4096:4096", "--ulimit", "nproc=4096:4096")
        podman = Engine(command, ("--pull=never", "--network=none", f"--cgroup-parent=/{cgroup}", *limits))
        try:
            podman("import", "--change", "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin", supplies.base_tar(), BASE)
            podman(
                *("build", "--isolation=chroot", "--pull-never", "--layers=false"),
                *("-f", ROOT / "containers/Containerfile", "-t", IMAGE, "--volume", f"{supplies.wheels()}:/wheels:ro"),
                *(f"--build-arg=BASE={BASE}", "--build-arg=PIP_OPTIONS=--no-index --find-links /wheels", ROOT),
            )
            yield podman
        finally:
            podman.remove_containers()
            run("umount", "--recursive", "--lazy", folder / "storage/overlay", check=False)
            for path in (folder / "storage", folder / "tmp", run_root):
                shutil.rmtree(path, ignore_errors=True)
