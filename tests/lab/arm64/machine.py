"""Boots an arm64 kernel in QEMU, with an emulated PMU and this checkout's hrrd, and runs one command in it."""

import shutil
import tempfile
from pathlib import Path

from tests.lab.arm64.supplies import CHECKOUT, SITE_PACKAGES, precompile
from tests.lab.emulator import KERNEL_OPTIONS, add_job, emulate, pack
from tests.lab.tools import run

# The architected algorithm for pointer authentication, and SVE, are slow to emulate.
_CPU = "max,pauth-impdef=on,sve=off"
_DISK_BYTES = 2 << 30


def boot(guest, command, *, folder=None, **options):
    """Run `command` as the guest's root, and give its exit code.

    It runs in a copy of `folder`, which is copied back afterwards. The cloud kernels have no 9p, so the folder goes
    there in the initramfs, and comes back as a tar file written to a disk.
    """
    with tempfile.TemporaryDirectory(prefix="hrrd-lab-") as name:
        scratch = Path(name)
        disk = scratch / "disk"
        with disk.open("wb") as file:
            file.truncate(_DISK_BYTES)
        machine = [
            *("qemu-system-aarch64", "-M", "virt", "-cpu", _CPU),
            *("-serial", "chardev:log", "-device", "pci-serial-2x,chardev1=job,chardev2=result"),
            *("-kernel", guest.kernel.image, "-initrd", _build_initramfs(guest, command, folder, scratch)),
            *("-append", f"console=ttyAMA0 {KERNEL_OPTIONS}"),
            *("-drive", f"file={disk},format=raw,if=virtio"),
        ]
        code = emulate(machine, scratch, **options)
        if folder:
            run("tar", "-x", "--no-same-owner", "-f", disk, "-C", folder)
    return code


def _build_initramfs(guest, command, folder, scratch):
    root = scratch / "root"
    add_job(root, guest.kernel, Path(__file__).parent / "init", command, "/share", {"PATH": "/usr/bin:/bin:/sbin"})
    shutil.copytree(CHECKOUT / "hrrd", root / SITE_PACKAGES / "hrrd", ignore=shutil.ignore_patterns("__pycache__"))
    precompile(root)
    if folder:
        shutil.copytree(folder, root / "share", symlinks=True)
    initramfs = shutil.copy(guest.files, scratch / "initramfs")
    with initramfs.open("ab") as file:  # the kernel unpacks one archive after the other
        file.write(pack(root, scratch / "job").read_bytes())
    return initramfs
