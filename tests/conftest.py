import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from hrrd.errors import PerfError
from tests import programs
from tests.support import require, require_program

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not (os.environ.get("CI") or os.environ.get("HRRD_SLOW")):
        pytest.skip("slow; set HRRD_SLOW=1 to run it")


def _folder_for_everyone():
    path = Path(tempfile.mkdtemp(prefix="hrrd-test-"))
    path.chmod(0o777)
    yield path
    shutil.rmtree(path, ignore_errors=True)


shared_path = pytest.fixture(_folder_for_everyone, name="shared_path")
"""Like tmp_path, but other users can enter it."""
_session_path = pytest.fixture(_folder_for_everyone, scope="session", name="session_path")


@pytest.fixture(scope="session")
def may_count_kernel():
    """Skips the test where the host forbids perf events altogether."""
    from hrrd.capture.counters import may_count_kernel

    try:
        return may_count_kernel()
    except PerfError as error:
        require(False, str(error))


@pytest.fixture
def privileged(may_count_kernel):
    require(may_count_kernel, "needs CAP_PERFMON")


@pytest.fixture(scope="session")
def workload(session_path, may_count_kernel):
    if built := os.environ.get("HRRD_TEST_PROGRAMS"):
        return Path(built) / "workload"
    require_program("cc")
    return programs.build(session_path)


@pytest.fixture
def spawn():
    """Starts processes with piped stdin and stdout, and kills them when the test ends."""
    started = []

    def start(*command, ready=False, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1, **options}
        started.append(
            process := subprocess.Popen(
                [os.fspath(w) if isinstance(w, Path | bytes) else str(w) for w in command], **options
            )
        )
        if ready:
            assert process.stdout.readline() == "ready\n"
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def small_disk(shared_path):
    """A 2 MB filesystem."""
    require(os.geteuid() == 0, "needs root")
    path = shared_path / "disk"
    path.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", path], capture_output=True)
    require(mounted.returncode == 0, "cannot mount a tmpfs")
    yield path
    subprocess.run(["umount", "--lazy", path], check=False, capture_output=True)
