"""Boots a kernel in QEMU over this machine's own files, read-only, and runs one command in it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab.kernels import SEARCH_PATH, LabError, run

# With these an emulated Python starts sooner.
_FOR_SPEED = "mitigations=off norandmaps init_on_alloc=0"
_KERNEL_TROUBLE = re.compile(r"Oops|BUG:|Kernel panic|WARNING: CPU")


def _cards():
    """Any emulated device with Intel's vendor id will do: 0000:00:02.0, and 0000:0N:00.0 for N in 1, 2, 3."""
    yield from ("-device", "i6300esb,addr=02.0")
    for bus in (1, 2, 3):
        yield from ("-device", f"pcie-root-port,id=port{bus},chassis={bus},addr={0x10 + bus:x}.0")
        yield from ("-device", f"i6300esb,bus=port{bus}")


def _build_initramfs(kernel, command, environment, folder):
    root = folder / "root"
    (root / "modules").mkdir(parents=True)
    for number, module in enumerate(kernel.modules):
        shutil.copy(module, root / "modules" / f"{number:02}.ko")
    shutil.copy(shutil.which("busybox", path=SEARCH_PATH), root / "busybox")
    shutil.copy(Path(__file__).parent / "init", root / "init")
    (root / "init").chmod(0o755)
    variables = {name: os.environ[name] for name in ("CI", "TERM") if name in os.environ}
    variables |= {"PATH": SEARCH_PATH, "HOME": "/run", "LANG": "C.UTF-8", "HRRD_LAB_GUEST": "1", **environment}
    job = ["/usr/bin/env", "-i", *(f"{name}={value}" for name, value in variables.items()), *map(str, command)]
    (root / "job").write_text(f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(job)}\n")
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    run("cpio", "-o", "-H", "newc", "-O", folder / "initramfs", input=names, cwd=root)
    return folder / "initramfs"


def boot(kernel, command, **options):
    """Run `command` as the guest's root, in the present folder, and give its exit code."""
    for _ in range(2):
        try:
            return _boot(kernel, command, **options)
        except LabError as error:
            # Rarely, while the kernel patches its own code, an emulated CPU on another thread runs a stale breakpoint.
            if not (crash := re.search(r"int3: 0000.*?(\[[ 0-9.]+\] RIP: \S+)", str(error), re.DOTALL)):
                raise
        print(f"The emulator crashed the kernel, so the command starts again: {crash[1]}", file=sys.stderr, flush=True)
    return _boot(kernel, command, **options)


def _boot(kernel, command, *, environment=None, timeout_s=None, memory_mib=2048, cpus=2, **streams):
    """QEMU's own exit code says nothing, so the serial ports carry the kernel's log, the command and its result."""
    with tempfile.TemporaryDirectory(prefix="hrrd-lab-") as scratch:
        folder = Path(scratch)
        log, result = folder / "log", folder / "result"
        qemu = [
            *("qemu-system-x86_64", "-M", "q35", "-cpu", "Nehalem", "-smp", str(cpus), "-m", str(memory_mib)),
            *("-accel", f"tcg,thread={'multi' if cpus <= 4 else 'single'}"),
            *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
            *("-serial", f"file:{log}", "-serial", "stdio", "-serial", f"file:{result}"),
            *("-kernel", kernel.image, "-initrd", _build_initramfs(kernel, command, environment or {}, folder)),
            *("-append", f"console=ttyS0 loglevel=5 panic=-1 oops=panic pcie_port_pm=off {_FOR_SPEED}"),
            *("-fsdev", "local,id=host,path=/,security_model=none,readonly=on,multidevs=remap"),
            *("-device", "virtio-9p-pci,fsdev=host,mount_tag=host,addr=08.0"),
            *_cards(),
        ]
        try:
            subprocess.run(qemu, timeout=timeout_s, **streams)
            problem = "the guest ended without a result"
        except subprocess.TimeoutExpired:
            problem = f"the guest did not finish in {timeout_s} s"
        kernel_log, code = (path.read_text(errors="replace") if path.exists() else "" for path in (log, result))
    if trouble := _KERNEL_TROUBLE.search(kernel_log):
        raise LabError(f"the guest's kernel reported a fault:\n{kernel_log[max(trouble.start() - 200, 0) :][:5000]}")
    if not code.strip().isdecimal():
        raise LabError(f"{problem}; its kernel's log ends:\n{kernel_log[-3000:]}")
    return int(code)
