import pytest

from tests.support import require, require_program, require_root


@pytest.fixture(scope="session")
def debian_tools(may_count_kernel):
    require_root()
    require(may_count_kernel, "needs CAP_PERFMON")
    require_program("mmdebstrap")
