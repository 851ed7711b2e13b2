import contextlib
import subprocess
from pathlib import Path

import pytest

from hrrd.gpu import GpuMonitor
from tests.gpu.trees import Host
from tests.support import require_program


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.fixture
def start_monitor(host):
    """Starts a monitor on the host's files, watching these pids, and gives it once it has read them."""
    with contextlib.ExitStack() as stack:

        def start(*pids, **options):
            monitor = stack.enter_context(GpuMonitor(**host.roots, **options))
            for pid in pids:
                monitor.watch(pid)
            monitor.flush(10)
            return monitor

        yield start


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    """A folder for LD_LIBRARY_PATH, with a stand-in for NVIDIA's library."""
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).parent / "nvml.c"
    subprocess.run([require_program("cc"), "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder
