"""The arm64 guest's kernel and files, fetched into the lab's cache: Python, BusyBox and hrrd's dependencies."""

import hashlib
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.lab.emulator import pack
from tests.lab.kernels import Kernel, current_release, keep_kernel
from tests.lab.packages import Apt
from tests.lab.tools import locked_cache, missing_programs, run

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FLAVOURS = {"6.1": "cloud-arm64", "6.12": "6.12-cloud-arm64"}
CHECKOUT = Path(__file__).parents[3]
SITE_PACKAGES = "usr/local/lib/python3.11/dist-packages"
_PYTHON = "/usr/bin/python3.11"  # this machine's, which has the same bytecode and requirement markers as the guest's
_PROGRAMS = ("qemu-system-aarch64", "apt-get", "dpkg-deb", "cpio", "depmod", "tar", _PYTHON)
_MODULES = ("virtio_pci", "virtio_blk")
_PACKAGES = ("python3.11", "busybox-static", "libstdc++6", "libudev1")
_PLATFORMS = ("manylinux_2_28_aarch64", "manylinux2014_aarch64")
_UNUSED = ("usr/share/doc", "usr/share/locale", "usr/share/man", "usr/lib/aarch64-linux-gnu/gconv")


class Guest(NamedTuple):
    kernel: Kernel
    files: Path  # an initramfs with all but hrrd and the job


def missing_requirement():
    """Why the arm64 guest cannot run here, if it cannot."""
    return missing_programs(_PROGRAMS)


def prepare(version="6.12"):
    with locked_cache() as cache:
        apt = Apt.foreign("arm64", cache / "apt-arm64")
        return Guest(_kernel(apt, FLAVOURS[version], cache), _files(apt, cache))


def precompile(root):
    """Write the bytecode of all Python under `root`, since compiling is slow under emulation."""
    run(_PYTHON, "-m", "compileall", "-q", "--invalidation-mode", "unchecked-hash", "-s", root, "-p", "/", root)


def _kernel(apt, flavour, cache):
    release = current_release(apt, flavour)
    folder = cache / release
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            root, kept = Path(scratch, "root"), Path(scratch, "kept")
            apt.unpack([f"linux-image-{release}"], root)
            keep_kernel(release, _MODULES, root, kept)
            kept.rename(folder)
    return Kernel.kept_in(folder)


def _files(apt, cache):
    packages = apt.with_dependencies(_PACKAGES)
    requirements = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    recipe = repr((packages, requirements)).encode() + Path(__file__).read_bytes()
    files = cache / f"arm64-{hashlib.sha256(recipe).hexdigest()[:16]}.cpio"
    if not files.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            root = Path(scratch, "root")
            apt.unpack(packages, root)
            for name in ("python", "python3"):
                (root / "usr/bin" / name).symlink_to("python3.11")
            _add_wheels(requirements, root / SITE_PACKAGES)
            for folder in [*(root / name for name in _UNUSED), *(root / SITE_PACKAGES).rglob("tests")]:
                shutil.rmtree(folder, ignore_errors=True)
            (root / "usr/lib/python3.11/sitecustomize.py").unlink()  # a link that leads out of `root`
            precompile(root)
            pack(root, Path(scratch, "files")).rename(files)
    return files


def _add_wheels(requirements, folder):
    options = ["--no-compile", "--only-binary=:all:", *(f"--platform={name}" for name in _PLATFORMS)]
    run(_PYTHON, "-m", "pip", "install", "--quiet", "--target", folder, *options, *requirements)
