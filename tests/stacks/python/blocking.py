"""A process in whose memory a read blocks, with a healthy child."""

import ctypes
import sys

from hrrd.stacks.python.layout import DEBUG_OFFSETS_BYTES, layout_of
from tests.support import require

# Gives the code of a function a file name on a page that userfaultfd never fills.
BLOCKER = """
import ctypes, fcntl, mmap, os, struct, sys
libc = ctypes.CDLL(None)
fd = libc.syscall({"x86_64": 323, "aarch64": 282}[os.uname().machine], 0)
print("ready" if fd >= 0 else "refused", flush=True)
page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)
address = ctypes.addressof(ctypes.c_char.from_buffer(page))
fcntl.ioctl(fd, 0xC018AA3F, bytearray(struct.pack("3Q", 0xAA, 0, 0)))  # UFFDIO_API
fcntl.ioctl(fd, 0xC020AA00, bytearray(struct.pack("4Q", address, 4096, 1, 0)))  # UFFDIO_REGISTER
def trap():
    while True:
        sys.argv[2:] and libc.sleep(600)
def healthy():
    while True:
        sys.argv[2:] and libc.sleep(600)
input()
if not os.fork():
    libc.prctl(1, 9)  # PR_SET_PDEATHSIG
    healthy()
ctypes.c_uint64.from_address(id(trap.__code__) + int(sys.argv[1])).value = address
trap()
"""


def start_blocker(spawn, *, asleep=False):
    """It forks, and makes the page part of its code, once it is given a line."""
    runtime = bytes((ctypes.c_char * DEBUG_OFFSETS_BYTES).in_dll(ctypes.pythonapi, "_PyRuntime"))
    target = spawn(
        sys.executable, "-c", BLOCKER, layout_of(sys.hexversion, runtime).code_filename, *["asleep"] * asleep
    )
    require(target.stdout.readline() == "ready\n", "needs userfaultfd, which takes root")
    return target
