"""Content-addressed files beside the records, for what is too long or too private to sit inside one."""

from __future__ import annotations

import contextlib
import re

from hrrd.archive.files.folder import Folder, Tree
from hrrd.archive.format import layout

MAX_BLOB_BYTES = 128 << 10  # HRR's hash goes byte by byte, which is slow in Python
_BASIS, _PRIME, _MASK = 0xCBF29CE484222325, 0x100000001B3, 2**64 - 1


def blob_hash(data: bytes) -> str:
    """HRR's name for some bytes: two 64-bit FNV-1a lanes, the second with its constants exchanged."""
    low, high = _BASIS, _PRIME
    for byte in data:
        low = (low ^ byte) * _PRIME & _MASK
        high = (high ^ byte) * _BASIS & _MASK
    return f"{low:016x}{high:016x}"


def blob_path(name: str) -> str:
    return f"{layout.BLOBS}/{name[:2]}/{name}.blob"


def write_blob(folder: Folder, name: str, data: bytes) -> bool:
    """Store a blob as a new file. False if it replaces one whose bytes no longer matched its name."""
    with folder.claim(layout.BLOBS) as blobs, blobs.claim(name[:2]) as bucket:
        try:
            found = bucket.read(f"{name}.blob", MAX_BLOB_BYTES, own=True)
        except OSError:
            found = None
        bucket.replace(f"{name}.blob", data)
    return found in (None, data)


def read_blob(folder: Tree, name: str) -> bytes | None:
    """A blob, if it is there and still matches its name."""
    if not re.fullmatch(r"[0-9a-f]{32}", name):
        return None
    try:
        with (
            contextlib.closing(folder.child(layout.BLOBS)) as blobs,
            contextlib.closing(blobs.child(name[:2])) as bucket,
        ):
            data = bucket.read(f"{name}.blob", MAX_BLOB_BYTES)
    except OSError:
        return None
    return data if blob_hash(data) == name else None


def remove_blob(folder: Folder, name: str) -> None:
    with folder.child(layout.BLOBS) as blobs:
        with blobs.child(name[:2]) as bucket:
            bucket.unlink(f"{name}.blob")
        blobs.remove_if_empty(name[:2])


def blobs_by_age(folder: Folder) -> list[str]:
    """The names of a folder's blobs, the oldest first."""
    found = []
    with contextlib.suppress(OSError), folder.child(layout.BLOBS) as blobs:
        for bucket_name in blobs.names():
            with contextlib.suppress(OSError), blobs.child(bucket_name) as bucket:
                for name in bucket.names():
                    if name.endswith(".blob") and (file := bucket.stat(name)):
                        found.append((file.st_mtime_ns, name.removesuffix(".blob")))
    return [name for _, name in sorted(found)]


def count_blobs(folder: Folder) -> int:
    return len(blobs_by_age(folder))
