import subprocess
from pathlib import Path

import pytest

from tests.support import require_program


@pytest.fixture(scope="session")
def shapes(session_path, may_count_kernel):
    flags = ["-O2", "-g", "-fomit-frame-pointer", "-fno-optimize-sibling-calls", "-pthread", "-Wl,--build-id"]
    source, path = Path(__file__).with_name("shapes.c"), session_path / "shapes"
    subprocess.run([require_program("cc"), *flags, source, "-o", path], check=True)
    return path
