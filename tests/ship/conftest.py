import os

import pytest

from tests.support import require, require_program, require_root

# These change sysctls and start container engines, so they exist only inside the lab.
collect_ignore = [] if os.environ.get("HRRD_LAB_GUEST") else ["guest"]


@pytest.fixture(scope="session")
def debian_tools(may_count_kernel):
    require_root()
    require(may_count_kernel, "needs CAP_PERFMON")
    require_program("mmdebstrap")
