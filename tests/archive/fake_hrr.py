"""Writes what ROCm's HRR writes. Run as a program, it is a HIP application under capture, until a line comes."""

import os
import struct
import sys
import time
from pathlib import Path

GOLDEN = bytes.fromhex(
    "4548525208000100"
    "42000000000000000000e803000000000000921000000000000024000000000000000000"
    "ffff0100000000000000d00700000000000092100000000000002c0000000000010000000000000048454f46"
)


class Capture:
    def __init__(self, base, pid, marker, version=8):
        self.folder, self.pid, self.count = Path(base) / f"pid-{pid}", pid, 0
        for path in (self.folder.parent, self.folder, self.folder / "blobs", self.folder / "code_objects"):
            path.mkdir(0o700, exist_ok=True)
        self._append("events.bin", struct.pack("<IHH", 0x52524845, version, 1))
        self._append("active", marker.encode())

    def _append(self, name, data):
        with open(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as file:
            file.write(data)

    def record(self, api, time_ns, payload):
        self._append(
            "events.bin", struct.pack("<HQQQI2x", api, self.count, time_ns, self.pid, 32 + len(payload)) + payload
        )
        self.count += 1

    def synchronise(self, time_ns):
        self.record(66, time_ns, bytes(4))

    def copy(self, time_ns, size):
        self.record(259, time_ns, struct.pack("<iQQQiQQ", 0, 0x7000, 0x1000, size, 1, 0, 0))

    def launch(self, time_ns, kernel, argument=b"argument"):
        start = struct.pack("<QH", 0, len(kernel)) + kernel + struct.pack("<QQ7IHH", 1, 2, *[1] * 7, 1, 0)
        self.record(308, time_ns, start + struct.pack("<BH", 0, len(argument)) + argument)

    def close(self, time_ns):
        count = self.count
        self.record(0xFFFF, time_ns, struct.pack("<QI", count, 0x464F4548))
        keys = {"pid": self.pid, "parent_pid": 1, "complete": "true", "event_count": count, "blob_count": 0}
        self._append("manifest.json", ("{\n" + ",\n".join(f'  "{k}": {v}' for k, v in keys.items()) + "\n}\n").encode())
        (self.folder / "active").unlink()


def own_marker():
    start_ticks = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {start_ticks}\n"


if __name__ == "__main__":
    Path("/proc/self/comm").write_text("a b) c")
    capture = Capture(os.environ["HIP_HRR_CAPTURE_OUTPUT"], os.getpid(), own_marker())
    print(capture.folder, flush=True)
    sys.stdin.readline()
    for _ in range(3):
        sum(range(3_000_000))
        capture.copy(time.monotonic_ns(), 4096)
        capture.launch(time.monotonic_ns(), b"_Z6vecAddPfS_")
    capture.synchronise(time.monotonic_ns())
    capture.close(time.monotonic_ns())
