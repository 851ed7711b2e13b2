import subprocess

import pytest

from tests.archive.helpers import snapshot
from tests.support import require, require_program, require_root


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def folder(base):
    """The folder of the usual synthetic process, made in advance."""
    (base / "pid-4242").mkdir(parents=True)
    return base / "pid-4242"


@pytest.fixture
def ext4_disk(tmp_path):
    """A filesystem that can be frozen."""
    require_root()
    require_program("fsfreeze")
    image, path = tmp_path / "image", tmp_path / "ext4"
    path.mkdir()
    subprocess.run([require_program("mkfs.ext4"), "-q", image, "16M"], check=True, capture_output=True)
    mounted = subprocess.run(["mount", "-o", "loop", image, path], capture_output=True)
    require(mounted.returncode == 0, "cannot mount a loop device")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture
def outside(tmp_path):
    """A folder with one file, which must be the same after the test."""
    path = tmp_path / "outside"
    path.mkdir()
    (path / "file").write_text("not yours\n")
    before = snapshot(path)
    yield path
    assert snapshot(path) == before
