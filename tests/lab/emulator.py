"""Runs one job in QEMU and gets its exit code, whatever the guest's architecture."""

import os
import re
import shlex
import shutil
import subprocess

from tests.lab.tools import LabError, run

# With these an emulated Python starts sooner.
_FOR_SPEED = "mitigations=off norandmaps init_on_alloc=0"
KERNEL_OPTIONS = f"loglevel=5 panic=-1 oops=panic {_FOR_SPEED}"
_KERNEL_TROUBLE = re.compile(r"Oops|BUG:|Kernel panic|WARNING: CPU")


def add_job(root, kernel, init, command, working_folder, environment):
    """Put /init, the kernel's /modules and the script /job in what will be an initramfs."""
    (root / "modules").mkdir(parents=True)
    for number, module in enumerate(kernel.modules):
        shutil.copy(module, root / "modules" / f"{number:02}.ko")
    shutil.copy(init, root / "init")
    (root / "init").chmod(0o755)
    variables = {name: os.environ[name] for name in ("CI", "TERM") if name in os.environ}
    variables |= {"HOME": "/run", "LANG": "C.UTF-8", "HRRD_LAB_GUEST": "1", **environment}
    job = ["/usr/bin/env", "-i", *(f"{name}={value}" for name, value in variables.items()), *map(str, command)]
    (root / "job").write_text(f"cd {shlex.quote(working_folder)} && exec {shlex.join(job)}\n")


def pack(root, initramfs):
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    run("cpio", "-o", "-H", "newc", "-R", "0:0", "-O", initramfs, input=names, cwd=root)
    return initramfs


def emulate(machine, scratch, *, timeout_s=None, memory_mib=2048, cpus=2, **streams):
    """Run the QEMU command `machine`, and give the job's exit code.

    QEMU's own exit code says nothing, so `machine` has serial ports for three character devices: `log` for the kernel,
    `job` for the job's input and output, and `result` for its exit code.
    """
    log, result = scratch / "log", scratch / "result"
    qemu = [
        *(*machine, "-smp", str(cpus), "-m", str(memory_mib)),
        *("-accel", f"tcg,thread={'multi' if cpus <= 4 else 'single'}"),
        *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
        *("-chardev", f"file,id=log,path={log}", "-chardev", "stdio,id=job"),
        *("-chardev", f"file,id=result,path={result}"),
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
