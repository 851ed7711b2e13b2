import _ctypes
import contextlib
import ctypes

import pytest

from hrrd.gpu import GpuMonitor
from tests.gpu import nvml
from tests.gpu.simulation import Simulation
from tests.gpu.trees import Host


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
def nvml_library(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvidia(host, nvml_library, monkeypatch):
    """One NVIDIA GPU. This process finds the stand-in library too, since it has one of that name loaded."""
    driver = nvml.NvidiaDriver(host, nvml_library)
    monkeypatch.setenv("NVML_STAND_IN", str(driver.folder))
    library = ctypes.CDLL(nvml_library)
    yield driver
    _ctypes.dlclose(library._handle)


@pytest.fixture
def simulate(host, request, monkeypatch):
    """Starts a monitor of the host's files on a fake clock, watching these pids."""
    driver = request.getfixturevalue("nvidia") if "nvidia" in request.fixturenames else None
    with contextlib.ExitStack() as stack:
        yield lambda *pids, **options: stack.enter_context(
            contextlib.closing(Simulation(host, monkeypatch, driver, pids, **options))
        )
