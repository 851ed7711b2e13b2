"""Debian's stock kernels, fetched and unpacked into a cache, and the test driver built against them."""

import fcntl
import hashlib
import lzma
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

# Meta-packages, because the packages that they lead to are replaced with every security update.
FLAVOURS = {"6.1": "amd64", "6.12": "6.12-amd64"}
PROGRAMS = ("qemu-system-x86_64", "apt-get", "dpkg-deb", "busybox", "cpio", "depmod", "make", "gcc-12")
SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay", "drm")
_DRIVER = Path(__file__).parent / "driver"


class LabError(Exception):
    pass


class Kernel(NamedTuple):
    image: Path
    modules: list[Path]  # in the order of loading, with the test driver last


def run(*command, **options):
    environment = os.environ | {"PATH": SEARCH_PATH, "LC_ALL": "C"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    if done.returncode:
        raise LabError(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def missing_requirement():
    """Why the lab cannot run here, if it cannot."""
    if os.uname().machine != "x86_64":
        return "the lab runs this machine's own programs in an x86-64 guest"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=SEARCH_PATH)]:
        return f"the lab needs {', '.join(missing)}; on Debian 12, run .ci/install-lab as root"
    return None


def prepare(version):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hrrd-lab"
    cache.mkdir(parents=True, exist_ok=True)
    [image] = _dependencies(f"linux-image-{FLAVOURS[version]}", "linux-image-")
    release = image.removeprefix("linux-image-")
    folder = cache / release
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _fetch(release, folder)
        driver = _build_driver(release, folder)
    return Kernel(folder / "vmlinuz", [*sorted((folder / "modules").iterdir()), driver])


def _dependencies(package, *prefixes):
    try:
        listing = run("apt-cache", "depends", package)
    except LabError:
        listing = ""
    names = [name for name in re.findall(r"Depends: (\S+)", listing) if name.startswith(prefixes)]
    if not names:
        raise LabError(f"apt does not know {package}; the lab needs Debian 12's sources, and apt-get update")
    return names


def _fetch(release, folder):
    headers = f"linux-headers-{release}"
    packages = [f"linux-image-{release}", headers, *_dependencies(headers, "linux-headers-", "linux-kbuild-")]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        root, kept = Path(scratch, "root"), Path(scratch, "kept")
        run("apt-get", "download", *packages, cwd=scratch)
        for package in Path(scratch).glob("*.deb"):
            run("dpkg-deb", "-x", package, root)
        if (root / "usr/lib/modules").exists() and not (root / "lib").exists():
            (root / "lib").symlink_to("usr/lib")
        run("depmod", "-b", root, release)
        plan = run("modprobe", "-d", root, "-S", release, "-C", os.devnull, "--show-depends", "-a", *_MODULES)
        (kept / "modules").mkdir(parents=True)
        for number, path in enumerate(map(Path, dict.fromkeys(re.findall(r"^insmod (.+?) *$", plan, re.M)))):
            content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            (kept / "modules" / f"{number:02}-{path.name.removesuffix('.xz')}").write_bytes(content)
        (root / f"boot/vmlinuz-{release}").rename(kept / "vmlinuz")
        shutil.rmtree(root / "lib/modules")
        (root / "usr").rename(kept / "usr")
        makefile = kept / f"usr/src/{headers}/Makefile"
        makefile.write_text(makefile.read_text().replace("/usr/src/", f"{folder}/usr/src/"))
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
