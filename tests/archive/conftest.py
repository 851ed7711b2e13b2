import pytest

from tests.archive.helpers import snapshot


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def folder(base):
    """The folder of the usual synthetic process, made in advance."""
    (base / "pid-4242").mkdir(parents=True)
    return base / "pid-4242"


@pytest.fixture
def outside(tmp_path):
    """A folder with one file, which must be the same after the test."""
    path = tmp_path / "outside"
    path.mkdir()
    (path / "file").write_text("not yours\n")
    before = snapshot(path)
    yield path
    assert snapshot(path) == before
