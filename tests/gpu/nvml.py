"""Sets up the stand-in for NVIDIA's library, nvml.c."""

import os
import subprocess
import time
from collections import Counter
from pathlib import Path

from tests.gpu.trees import write
from tests.support import require, require_program

GPU, OTHER_GPU = "0000:17:00.0", "0000:18:00.0"
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED = 3, 4, 9
WHOLE, FOR_EVER = -1, 2**55
_LISTS = ("compute", "graphics", "mps")
# The field numbers are nvml.h's NVML_FI_DEV_, and the GPM ones its nvmlGpmMetricId_t.
H100 = {
    "field_3": 7,
    "field_4": 0,
    "field_38": 0,
    "field_94": 0,
    "field_82": 70,
    "field_91": 18,
    "links_down": 2,
    "field_142": 3,
    "field_143": 1,
    "field_144": 1,
    "field_145": 0,
    "field_269": 0,
    "field_270": 0,
    "field_271": 0,
    "field_74": 0,
    "field_rate_74": 250_000_000,
    "throttle_bits": 0x4 | 0x8,
    "field_138": 0,
    "field_rate_138": 90_000_000,
    "field_139": 0,
    "field_rate_139": 18_000,
    "gpm": 1,
    "gpm_2": 80,
    "gpm_3": 25,
    "gpm_5": 40,
    "gpm_10": 60,
    "gpm_20": 100,
    "gpm_21": 9000,
}


def build(folder, version=0):
    """Gives the library. It works with the kernel module whose setting `library_version` is the same."""
    library = folder / "libnvidia-ml.so.1"
    options = ["-shared", "-fPIC", "-O1", f"-DLIBRARY_VERSION={version}", f"-Wl,-soname,{library.name}"]
    subprocess.run(
        [require_program("cc"), *options, "-o", folder / "new", Path(__file__).with_suffix(".c")], check=True
    )
    return (folder / "new").rename(library)


def require_no_real_driver():
    """`record` and `serve` read this machine's sysfs. Where that shows no NVIDIA GPU, they ask the library."""
    require(not os.path.exists("/sys/bus/pci/drivers/nvidia"), "this machine has NVIDIA's own driver")


class NvidiaDriver:
    """What the stand-in answers from. Times are monotonic nanoseconds."""

    def __init__(self, host, library):
        self.folder = host.sys.parent / "nvml/state"
        self.environment = os.environ | {"LD_LIBRARY_PATH": str(library.parent), "NVML_STAND_IN": str(self.folder)}
        self._host, self._settings = host, {}
        self.set(wall_offset_ns=time.time_ns() - time.monotonic_ns())
        for name in ("kernels", "processes", "xids", "calls"):
            write(self.folder / name, b"")
        self.add_gpus(1)

    def add_gpus(self, count):
        self.set(gpus=count)
        for address in (f"0000:{0x17 + number:02x}:00.0" for number in range(count)):
            write(self._host.sys / "bus/pci/drivers/nvidia" / address / "uevent", "DRIVER=nvidia\nPCI_ID=10DE:2330")

    def set(self, **settings):
        """A setting that is named after a function is the error with which that function answers."""
        self._settings |= settings
        write(self.folder / "settings", "\n".join(f"{key} {value}" for key, value in self._settings.items()))

    def _append(self, name, *row):
        with (self.folder / name).open("a") as file:
            print(*row, *[0] * (6 - len(row)), file=file)

    def add_process(self, pid, size=1 << 30, *, gpu=0, instance=WHOLE, host_pid=None, kind="compute"):
        """`pid` is the one in hrrd's namespace, or 0 if it has none there."""
        self._append("processes", gpu, instance, pid, host_pid or pid, size, _LISTS.index(kind))

    def run_kernel(self, host_pid, start_ns=0, end_ns=FOR_EVER, *, gpu=0, instance=WHOLE, percent=100):
        self._append("kernels", gpu, instance, host_pid, start_ns, end_ns, percent)

    def raise_xid(self, xid, gpu=0):
        self._append("xids", gpu, xid)

    def calls(self):
        return Counter((self.folder / "calls").read_text().split())

    @property
    def is_held(self):
        """Whether a program has the GPUs attached, so that a reset or an unbind would have to wait."""
        calls = self.calls()
        return calls["attached"] > calls["detached"]
