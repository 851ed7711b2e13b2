import functools
import os

import pytest

from tests.support import require_program
from tests.watch import programs


@pytest.fixture(scope="session")
def program(session_path, may_count_kernel):
    """Gives the path of one of `programs.RECIPES`."""
    require_program("cc")
    return functools.partial(programs.build, os.environ.get("HRRD_TEST_PROGRAMS", session_path))
