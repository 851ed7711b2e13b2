import pytest

from tests.answers.jobs import HOSTILE, write_rank


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    return write_rank(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    base = tmp_path_factory.mktemp("hostile")
    for rank, name in enumerate(HOSTILE):
        write_rank(base, rank=rank, seconds=3, loader=name, comm=name)
    return base
