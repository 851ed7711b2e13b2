import sys

import pytest

from tests.answers.jobs import HOSTILE, PYTHON_SCRIPT, write_rank
from tests.running import record


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    return write_rank(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="session")
def in_python(tmp_path_factory, may_count_kernel):
    """A real recording of `PYTHON_SCRIPT`."""
    folder = tmp_path_factory.mktemp("python")
    (folder / "pack.py").write_text(PYTHON_SCRIPT)
    record(folder, "--", sys.executable, folder / "pack.py", 1)
    return folder / "out"


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    base = tmp_path_factory.mktemp("hostile")
    for rank, name in enumerate(HOSTILE):
        write_rank(base, rank=rank, seconds=3, loader=name, comm=name)
    return base
