"""Debian's stock kernels, fetched and unpacked into a cache, and the test driver built against them."""

import hashlib
import lzma
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.lab.packages import Apt
from tests.lab.tools import locked_cache, missing_programs, run

# Meta-packages, because the packages that they lead to are replaced with every security update.
FLAVOURS = {"6.1": "amd64", "6.12": "6.12-amd64"}
PROGRAMS = ("qemu-system-x86_64", "apt-get", "dpkg-deb", "busybox", "cpio", "depmod", "make", "gcc-12")
_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay", "drm")
_DRIVER = Path(__file__).parent / "driver"


class Kernel(NamedTuple):
    image: Path
    modules: list[Path]  # in the order of loading

    @classmethod
    def kept_in(cls, folder, *more_modules):
        return cls(folder / "vmlinuz", [*sorted((folder / "modules").iterdir()), *more_modules])


def missing_requirement():
    """Why the lab cannot run here, if it cannot."""
    if os.uname().machine != "x86_64":
        return "the lab runs this machine's own programs in an x86-64 guest"
    return missing_programs(PROGRAMS)


def prepare(version, more_modules=()):
    """An x86-64 kernel, with the test driver as its last module."""
    apt = Apt()
    release = current_release(apt, FLAVOURS[version])
    with locked_cache() as cache:
        folder = cache / release
        if not folder.exists():
            _fetch_with_headers(apt, release, folder)
        driver = _build_driver(release, folder)
        if more_modules:
            folder /= "+".join(more_modules)
            if not folder.exists():
                _fetch_with_modules(apt, release, more_modules, folder)
        return Kernel.kept_in(folder, driver)


def current_release(apt, flavour):
    [image] = apt.dependencies(f"linux-image-{flavour}", "linux-image-")
    return image.removeprefix("linux-image-")


def keep_kernel(release, modules, root, kept):
    """Move the image out of the packages unpacked in `root`, with these modules and those that they need."""
    if (root / "usr/lib/modules").exists() and not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    run("depmod", "-b", root, release)
    plan = run("modprobe", "-d", root, "-S", release, "-C", os.devnull, "--show-depends", "-a", *modules)
    (kept / "modules").mkdir(parents=True)
    for number, path in enumerate(map(Path, dict.fromkeys(re.findall(r"^insmod (.+?) *$", plan, re.M)))):
        content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        (kept / "modules" / f"{number:02}-{path.name.removesuffix('.xz')}").write_bytes(content)
    (root / f"boot/vmlinuz-{release}").rename(kept / "vmlinuz")


def _fetch_with_headers(apt, release, folder):
    headers = f"linux-headers-{release}"
    packages = [f"linux-image-{release}", headers, *apt.dependencies(headers, "linux-headers-", "linux-kbuild-")]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        root, kept = Path(scratch, "root"), Path(scratch, "kept")
        apt.unpack(packages, root)
        keep_kernel(release, _MODULES, root, kept)
        shutil.rmtree(root / "lib/modules")
        (root / "usr").rename(kept / "usr")
        makefile = kept / f"usr/src/{headers}/Makefile"
        makefile.write_text(makefile.read_text().replace("/usr/src/", f"{folder}/usr/src/"))
        kept.rename(folder)


def _fetch_with_modules(apt, release, more_modules, folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        root, kept = Path(scratch, "root"), Path(scratch, "kept")
        apt.unpack([f"linux-image-{release}"], root)
        keep_kernel(release, (*_MODULES, *more_modules), root, kept)
        kept.rename(folder)


def _build_driver(release, folder):
    sources = b"".join(path.read_bytes() for path in sorted(_DRIVER.iterdir()))
    module = folder / f"lab_gpu-{hashlib.sha256(sources).hexdigest()[:16]}.ko"
    if not module.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            shutil.copytree(_DRIVER, scratch, dirs_exist_ok=True)
            headers = folder / f"usr/src/linux-headers-{release}"
            # BTF for the module would need pahole and the uncompressed kernel.
            run("make", "-j2", "-C", headers, f"M={scratch}", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules")
            Path(scratch, "lab_gpu.ko").rename(module)
    return module
