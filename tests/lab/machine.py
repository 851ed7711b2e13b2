"""Boots an x86-64 kernel in QEMU over this machine's own files, read-only, and runs one command in it."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.lab.emulator import KERNEL_OPTIONS, add_job, emulate, pack
from tests.lab.tools import SEARCH_PATH, LabError


def _cards():
    """Any emulated device with Intel's vendor id will do: 0000:00:02.0, and 0000:0N:00.0 for N in 1, 2, 3."""
    yield from ("-device", "i6300esb,addr=02.0")
    for bus in (1, 2, 3):
        yield from ("-device", f"pcie-root-port,id=port{bus},chassis={bus},addr={0x10 + bus:x}.0")
        yield from ("-device", f"i6300esb,bus=port{bus}")


def _build_initramfs(kernel, command, environment, folder):
    root = folder / "root"
    add_job(root, kernel, Path(__file__).parent / "init", command, os.getcwd(), {"PATH": SEARCH_PATH, **environment})
    shutil.copy(shutil.which("busybox", path=SEARCH_PATH), root / "busybox")
    return pack(root, folder / "initramfs")


def boot(kernel, command, **options):
    """Run `command` as the guest's root, in the present folder, and give its exit code.

    The option `hardware` holds more arguments for QEMU, such as a disk, and `kernel_options` more for the kernel.
    """
    for _ in range(2):
        try:
            return _boot(kernel, command, **options)
        except LabError as error:
            # Rarely, while the kernel patches its own code, an emulated CPU on another thread runs a stale breakpoint.
            if not (crash := re.search(r"int3: 0000.*?(\[[ 0-9.]+\] RIP: \S+)", str(error), re.DOTALL)):
                raise
        print(f"The emulator crashed the kernel, so the command starts again: {crash[1]}", file=sys.stderr, flush=True)
    return _boot(kernel, command, **options)


def _boot(kernel, command, *, environment=None, hardware=(), kernel_options="", **options):
    with tempfile.TemporaryDirectory(prefix="hrrd-lab-") as scratch:
        machine = [
            *("qemu-system-x86_64", "-M", "q35", "-cpu", "Nehalem"),
            *("-serial", "chardev:log", "-serial", "chardev:job", "-serial", "chardev:result"),
            *("-kernel", kernel.image, "-initrd", _build_initramfs(kernel, command, environment or {}, Path(scratch))),
            *("-append", f"console=ttyS0 pcie_port_pm=off {KERNEL_OPTIONS} {kernel_options}"),
            *("-fsdev", "local,id=host,path=/,security_model=none,readonly=on,multidevs=remap"),
            *("-device", "virtio-9p-pci,fsdev=host,mount_tag=host,addr=08.0"),
            *_cards(),
            *hardware,
        ]
        return emulate(machine, Path(scratch), **options)
