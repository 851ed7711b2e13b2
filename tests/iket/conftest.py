import copy

import pytest

from tests.iket.synthetic import Module
from tests.support import require_program


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    require_program("readelf")
    return Module(tmp_path_factory.mktemp("synthetic"), "sm_100a", scale=3, mark=1, many=16)


@pytest.fixture
def module(compiled):
    """A synthetic module whose kernels are patched as they should be."""
    return copy.deepcopy(compiled)
