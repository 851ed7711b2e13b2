"""What one process, one client or one disk can do to the daemon. Each abuse lasts as long as its `with`.

`size` is 1 for the size at which it once did harm.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

from benchmarks.bench import family
from tests import programs
from tests.disks import frozen, loop_disk
from tests.hanging_mount import HangingMount
from tests.support import NOBODY, as_user

ATTACH_S = 2.5


class Stage:
    """What the abuses work with. The daemon captures the processes whose names start with `prefix`."""

    def __init__(self, bench):
        self.bench, self.prefix, self.daemon = bench, f"c{os.urandom(3).hex()}", None
        source = programs.SOURCE.with_name("abuse.c")
        self.program = programs.build(bench.folder, name=f"{self.prefix}-abuser", source=source)
        self.archive_disk = bench.enter_context(loop_disk(bench.folder / "archive", "2G"))
        self.other_disk = bench.enter_context(loop_disk(bench.folder / "other"))
        self.moved = []

    @contextlib.contextmanager
    def run(self, *arguments, count=1, program=None, before_start=None):
        """They are the daemon's user's, and start once it has had time to attach."""
        command = [*as_user(NOBODY), program or self.program, *arguments]
        with contextlib.ExitStack() as stack:
            started = [self.bench.spawn(*command, stdout=subprocess.PIPE) for _ in range(count)]
            for process in started:
                stack.callback(Path(f"/tmp/perf-{process.pid}.map").unlink, missing_ok=True)
                stack.callback(process.communicate)
                stack.callback(process.kill)
                process.stdout.readline()
            time.sleep(ATTACH_S)
            if before_start:
                stack.enter_context(before_start)
            for process in started:
                process.stdin.write("\n")
            yield started


def mappings(stage, size):
    return stage.run("mappings", 60_000 * size)


def mprotect(stage, size):
    return stage.run("flip", 20_000 * size)


def swapped_files(stage, size):
    return stage.run("swap", 20_000 * size)


def perf_maps(stage, size):
    return stage.run("perf-map", 360_000, count=2 * size)


def new_stacks(stage, size):
    return stage.run("stacks", 64, 30_000 * size, count=size)


def titles(stage, size):
    return stage.run("titles", 40, "x" * 4000, count=size)


def threads(stage, size):
    return stage.run("threads", min(8000 * size, 25_000))  # the usual vm.max_map_count and pid_max allow little more


def forks(stage, size):
    return stage.run("forks", 500 * size)


@contextlib.contextmanager
def command_lines(stage, size):
    """The daemon has a pattern that takes cubic time on these."""
    with contextlib.ExitStack() as stack:
        for number in range(size):
            stack.enter_context(stage.run("titles", 1, f"{number:09}" + ":train/lib.py" * 2500))
        yield


def mmap_lock(stage, size):
    (path := stage.other_disk / "mapped").write_bytes(bytes(4096))
    path.chmod(0o666)
    return stage.run("lock", 0, path, count=size, before_start=frozen(stage.other_disk))


@contextlib.contextmanager
def hung_binary(stage, size):
    folder = stage.bench.folder / os.urandom(4).hex()
    with HangingMount(folder, stage.program) as mount:
        subprocess.run(["cat", program := folder / stage.program.name], stdout=subprocess.DEVNULL, check=True)
        with stage.run("steady", 5, count=size, program=program, before_start=_hung(mount)):
            yield


@contextlib.contextmanager
def _hung(mount):
    mount.hang()
    try:
        yield
    finally:
        mount.resume()


@contextlib.contextmanager
def requests(stage, size):
    """Huge ones, and scrapes without a pause."""
    host, port = stage.daemon.url.partition("//")[2].split(":")
    huge = b"GET /healthz HTTP/1.0\r\nContent-Type: a/b; c=" + (b";" * 60_000 + b"\r\n ") * 30 * size + b"\r\n\r\n"
    is_over = threading.Event()

    def ask(request):
        while not is_over.is_set():
            with contextlib.suppress(OSError), socket.create_connection((host, int(port)), 5) as client:
                client.sendall(request)
                while client.recv(1 << 16):
                    pass

    clients = [threading.Thread(target=ask, args=(one,)) for one in (huge, b"GET /metrics HTTP/1.0\r\n\r\n") * size]
    for client in clients:
        client.start()
    try:
        yield
    finally:
        is_over.set()
        for client in clients:
            client.join()


@contextlib.contextmanager
def stopped_worker(stage, size):
    def send(number):
        for worker in family(stage.daemon.process.pid)[1:]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, number)

    send(signal.SIGSTOP)
    yield
    send(signal.SIGCONT)


def frozen_archive(stage, size):
    return frozen(stage.archive_disk)


@contextlib.contextmanager
def full_archive(stage, size):
    with (path := stage.archive_disk / "filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(stage.archive_disk).free - (1 << 20))
    yield
    path.unlink()


@contextlib.contextmanager
def read_only_archive(stage, size):
    stage.daemon.out.chmod(0o500)
    with stage.run("steady", 10):
        yield
        stage.daemon.out.chmod(0o700)


@contextlib.contextmanager
def moved_archive(stage, size):
    stage.moved.append(stage.daemon.out.rename(stage.archive_disk / f"moved-{len(stage.moved)}"))
    yield


@contextlib.contextmanager
def deleted_folder(stage, size):
    with stage.run("steady", 10) as [process]:
        shutil.rmtree(stage.daemon.out / f"pid-{process.pid}", ignore_errors=True)
        yield


@contextlib.contextmanager
def locked_folder(stage, size):
    """As by a daemon that is leaving. The process gets a name that is captured only once the lock is held."""
    process = stage.bench.spawn("sh", "-c", f"read _; exec {stage.program} steady 10 < /dev/null")
    (folder := stage.daemon.out / f"pid-{process.pid}").mkdir(0o700)
    os.chown(folder, NOBODY, NOBODY)
    fcntl.flock(fd := os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    process.stdin.write("\n")
    yield
    os.close(fd)
    process.kill()


GROWING = (mappings, mprotect, swapped_files, perf_maps, new_stacks, titles, threads, forks, command_lines, requests)
BLOCKING = (mmap_lock, hung_binary, stopped_worker)
# These keep data from the disk for as long as they last.
OUTAGES = (frozen_archive, full_archive, read_only_archive, locked_folder)
OF_THE_ARCHIVE = (*OUTAGES, moved_archive, deleted_folder)
