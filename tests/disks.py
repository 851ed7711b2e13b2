"""Real filesystems that can be frozen, as a disk that hangs is."""

import contextlib
import subprocess

from tests.support import require, require_program, require_root


@contextlib.contextmanager
def loop_disk(folder, size="16M"):
    """Mounts a new ext4 at `folder`, in which anyone may write."""
    require_root()
    require_program("fsfreeze")
    folder.mkdir()
    image = folder.with_suffix(".img")
    subprocess.run([require_program("mkfs.ext4"), "-qm0", image, size], check=True, capture_output=True)
    mounted = subprocess.run(["mount", "-o", "loop", image, folder], capture_output=True)
    require(mounted.returncode == 0, "cannot mount a loop device")
    try:
        folder.chmod(0o777)
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def frozen(disk):
    assert disk.is_mount(), "fsfreeze would freeze the filesystem around it"
    subprocess.run(["fsfreeze", "--freeze", disk], check=True)
    try:
        yield
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", disk], check=True)
