"""A GPU host as a folder of files. The layouts are reconstructed from the drivers' documented interfaces."""

import json
import os
import shutil

from tests.support import hrrd

NO_SUCH_PMU = 2_000_000_000  # the kernel answers ENOENT, so no event is ever opened on the machine that runs this


def write(path, text):
    """Replace a file in one step, since the monitor's threads may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.parent.parent / ".scratch"
    scratch.write_bytes(text if isinstance(text, bytes) else f"{text}\n".encode())
    scratch.rename(path)


def fdinfo(pci_bdf, client_id, driver="i915", **keys):
    """Underscores in keys stand for hyphens, and the prefix drm- is added."""
    fields = {"driver": driver, "client_id": client_id, "pdev": pci_bdf, **keys}
    lines = [f"drm-{key.replace('_', '-')}:\t{value}" for key, value in fields.items() if value is not None]
    return "\n".join(["pos:\t0", "flags:\t02100002", *lines])


class Host:
    def __init__(self, root):
        self.proc, self.sys = root / "proc", root / "sys"
        self.proc.mkdir()
        (self.sys / "class/drm").mkdir(parents=True)
        (self.sys / "bus/pci/drivers/nvidia").mkdir(parents=True)  # or this machine's own NVML would be asked
        self.roots = {"proc_root": self.proc, "sys_root": self.sys}
        self._minors = iter(range(64))

    def add_card(self, address, driver, files=None, *, render=True, behind=""):
        """Gives the card's folder, to which `files` are relative. `behind` is a path of bridges."""
        device, minor = self.sys / "devices/pci0000:00" / behind / address, next(self._minors)
        on_pci = f"\nPCI_ID=8086:56A0\nPCI_SLOT_NAME={address}" * address.startswith("0000:")
        write(device / "uevent", f"DRIVER={driver}{on_pci}")
        nodes = {f"card{minor}": minor} | ({f"renderD{128 + minor}": 128 + minor} if render else {})
        for name, number in nodes.items():
            write(device / "drm" / name / "dev", f"4095:{number}")  # no real node has such a number
            (device / "drm" / name / "device").symlink_to(device)
        for name, text in (files or {}).items():
            write(device / f"drm/card{minor}" / name, text)
        for name in nodes:
            (self.sys / "class/drm" / name).symlink_to(device / "drm" / name)
        return device / f"drm/card{minor}"

    def remove_card(self, address):
        shutil.rmtree(self.sys / "devices/pci0000:00" / address)

    def add_pmu(self, name, events, formats=None):
        pmu = self.sys / "bus/event_source/devices" / name
        write(pmu / "type", NO_SUCH_PMU)
        for folder, files in (("events", events), ("format", formats or {})):
            for file, text in files.items():
                write(pmu / folder / file, text)

    def add_process(self, pid, comm=b"train", start_ticks=1000, state=b"S", threads=1):
        fields = b"%s 1 0 0 0 0 0 0 0 0 0 0 0 0 0 20 0 %d 0 %d" % (state, threads, start_ticks) + b" 0" * 30
        write(self.proc / f"{pid}/stat", b"%d (%s) %s\n" % (pid, comm, fields))
        (self.proc / f"{pid}/fdinfo").mkdir(exist_ok=True)

    def set_fd(self, pid, fd, text):
        if not (self.proc / str(pid)).exists():
            self.add_process(pid)
        write(self.proc / f"{pid}/fdinfo/{fd}", text)

    def enter_pid_namespace(self):
        (self.proc / "self/ns").mkdir(parents=True)
        (self.proc / "self/ns/pid").symlink_to("pid:[4026532777]")

    def run(self, *args, **options):
        return hrrd("engines", "--proc-root", self.proc, "--sys-root", self.sys, *args, **options)

    def engines(self, interval_s=0.11, **options):
        return json.loads(self.run("--json", "--count", 1, "--interval", interval_s, **options).stdout)


class Hang:
    """Makes reads of a file block, as those of a hung GPU do, until `end`."""

    def __init__(self, path):
        self._path, self._pipe = path, path.parent.parent / ".hang"
        os.mkfifo(self._pipe)
        self._writer = os.open(self._pipe, os.O_RDWR)
        self._pipe.rename(path)

    def end(self, text):
        write(self._path, text)
        os.write(self._writer, f"{text}\n".encode())
        os.close(self._writer)


def values(gpu, name):
    """The totals of one quantity, by their labels' values without the address."""
    return {tuple(v for _, v in s.labels[1:]): total.value for s, total in gpu.totals.items() if s.name == name}


def status(monitor, source):
    return next((status for status in monitor.statuses() if status.source == source), None)
