"""The guest's stand-in GPUs, and programs that give them work."""

import json
import subprocess
from pathlib import Path

from tests.support import as_user, hrrd

INTEGRATED, FIRST, SECOND, THIRD = "0000:00:02.0", "0000:01:00.0", "0000:02:00.0", "0000:03:00.0"
I915_ENGINES = ["rcs0", "bcs0", "vcs0", "vcs1", "vecs0", "ccs0"]
XE_ENGINES = ["rcs0", "bcs0", "ccs0", "ccs2", "vcs0", "vcs2", "vecs0"]
_DEFAULTS = {"gts": 1, "functions": 0, "prelim": 0, "pmu": 1, "missing": -1, "lump_ms": 0}
_FOR_EVER_MS = 3_600_000


class Card:
    def __init__(self, address):
        self.address = address
        self.path = Path("/sys/bus/pci/devices", address)

    def bind(self, driver, **parameters):
        for name, value in (_DEFAULTS | parameters).items():
            Path("/sys/module/lab_gpu/parameters", name).write_text(str(value))
        (self.path / "driver_override").write_text(driver)
        Path("/sys/bus/pci/drivers", driver, "bind").write_text(self.address)
        return self

    def unbind(self):
        if (self.path / "driver").exists():
            self.control("block 0")
            (self.path / "driver/unbind").write_text(self.address)
        (self.path / "power/control").write_text("on")

    def node(self, prefix="renderD"):
        return f"/dev/dri/{next((self.path / 'drm').glob(f'{prefix}*')).name}"

    def control(self, command):
        (self.path / "lab/control").write_text(command)

    def counts(self):
        """How many events are open, how many opens were refused, and how often the device was resumed."""
        return json.loads((self.path / "lab/control").read_text())

    def allow_suspend(self):
        (self.path / "power/control").write_text("auto")

    @property
    def is_suspended(self):
        return (self.path / "power/runtime_status").read_text().strip() == "suspended"


class Worker:
    """A process that holds one client, as its stderr. The node is opened for it: only root may open /dev/dri."""

    def __init__(self, card, uid):
        with open(card.node(), "wb", buffering=0) as node:
            command = [*as_user(uid), "sh", "-c", 'while read -r job; do echo "$job" >&2; echo $?; done']
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=node)
        self.pid = self.process.pid

    def submit(self, engine, percent, ms=_FOR_EVER_MS, function=0):
        self.process.stdin.write(f"{engine} {percent} {ms} {function}\n".encode())
        self.process.stdin.flush()
        assert self.process.stdout.readline() == b"0\n"
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()


def engines(prefix, interval_s=1):
    """One update of `hrrd engines`: its devices by address, and its sources by name."""
    return _parse(hrrd("engines", "--json", "--count", 1, "--interval", interval_s, prefix=prefix).stdout)


def _parse(line):
    update = json.loads(line)
    return {d["pci_bdf"]: d for d in update["devices"]}, {s["source"]: s for s in update["sources"]}


def shares(entries, key="name"):
    return {entry[key]: entry["busy_share"] for entry in entries}


def series(device, name, **labels):
    """The one entry of a device's series that has this name and these labels."""
    wanted = {key: str(value) for key, value in labels.items()}.items()
    [entry] = [entry for entry in device["series"] if entry["name"] == name and wanted <= entry["labels"].items()]
    return entry
