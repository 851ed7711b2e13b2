import contextlib
from pathlib import Path

import pytest

from hrrd.gpu import GpuMonitor
from tests.lab.guest.cards import Card, Worker
from tests.support import NOBODY, as_user


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def bind(cleanup):
    def bind(address, driver, **parameters):
        card = Card(address).bind(driver, **parameters)
        cleanup.callback(card.unbind)
        return card

    return bind


@pytest.fixture
def worker(cleanup):
    def worker(card, uid=NOBODY):
        started = Worker(card, uid)
        cleanup.callback(started.stop)
        return started

    return worker


@pytest.fixture
def start_monitor(cleanup):
    return lambda **options: cleanup.enter_context(GpuMonitor(**options))


@pytest.fixture
def perfmon():
    """The prefix for a user who has CAP_PERFMON and nothing else."""
    return as_user(NOBODY, "perfmon")


@pytest.fixture
def paranoid(cleanup):
    setting = Path("/proc/sys/kernel/perf_event_paranoid")
    cleanup.callback(setting.write_text, setting.read_text())
    return lambda level: setting.write_text(str(level))
