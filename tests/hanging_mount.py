"""A real FUSE filesystem with one file, whose server can stop answering, as that of a network filesystem does."""

import contextlib
import ctypes
import errno
import os
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

# The numbers and the structures are those of linux/fuse.h, version 7.19.
LOOKUP, FORGET, GETATTR, OPEN, READ, RELEASE, FLUSH, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 18, 25, 26, 36, 42
ROOT, FILE = 1, 2
MNT_DETACH = 2


def _attributes(node, size):
    mode = 0o040755 if node == ROOT else 0o100755
    return struct.pack("6Q10I", node, size, 0, 1, 1, 1, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)


def _answer(code, node, body, content):
    if code == INIT:
        return struct.pack("4I2HI", 7, 19, 1 << 17, 0, 16, 12, 4096)
    if code == LOOKUP:  # valid for no time, so that every use of the name asks again
        return struct.pack("4Q2I", FILE, 0, 0, 0, 0, 0) + _attributes(FILE, len(content))
    if code == GETATTR:
        return struct.pack("Q2I", 0, 0, 0) + _attributes(node, len(content))
    if code == READ:
        offset, size = struct.unpack_from("8xQI", body)
        return content[offset : offset + size]
    return {OPEN: struct.pack("Q2I", 0, 2, 0), FLUSH: b"", RELEASE: b""}.get(code)  # 2 is FOPEN_KEEP_CACHE


def _serve(folder, source, latency_s):
    fd, content = os.open("/dev/fuse", os.O_RDWR), Path(source).read_bytes()
    options = f"fd={fd},rootmode=40755,user_id=0,group_id=0,allow_other".encode()
    if ctypes.CDLL(None).mount(b"test", os.fsencode(folder), b"fuse", ctypes.c_ulong(0), options):
        return
    print("ready", flush=True)
    while request := os.read(fd, 1 << 18):
        code, unique, node = struct.unpack_from("4xIQQ", request)
        if code not in (FORGET, BATCH_FORGET, INTERRUPT):
            time.sleep(float(latency_s) * (code == LOOKUP))
            answer = _answer(code, node, request[40:], content)
            head = struct.pack("IiQ", 16 + len(answer or b""), -errno.ENOSYS if answer is None else 0, unique)
            with contextlib.suppress(FileNotFoundError):  # the caller has been killed
                os.write(fd, head + (answer or b""))


class HangingMount(contextlib.AbstractContextManager):
    """Every name in `folder` is a copy of `source`. `works` is false without root or without FUSE.

    Looking a name up takes `latency_s`.
    """

    def __init__(self, folder, source, latency_s=0):
        folder.mkdir()
        self.folder = folder
        command = [sys.executable, "-I", __file__, folder, source, str(latency_s)]
        self._server = subprocess.Popen(command, stdout=subprocess.PIPE)
        self.works = self._server.stdout.readline() == b"ready\n"

    def hang(self):
        self._server.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._server.pid, os.WSTOPPED)

    def resume(self):
        self._server.send_signal(signal.SIGCONT)

    def __exit__(self, *_):
        self._server.kill()
        self._server.communicate()
        ctypes.CDLL(None).umount2(os.fsencode(self.folder), MNT_DETACH)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
