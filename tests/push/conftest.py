import logging
import os
import time
from dataclasses import replace

import pytest

from tests.archive import synthetic
from tests.archive.synthetic import SECOND
from tests.push.stores import StandInStore


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(logging.getLogger("hrrd"), "handlers", [])  # each command adds one


@pytest.fixture
def store():
    with StandInStore() as started:
        yield started


@pytest.fixture
def start_wall_ns():
    """Made-up archives start ten minutes ago, at a whole minute."""
    with synthetic.wall_clock(wall_ns := (int(time.time()) // 60 - 10) * 60 * SECOND):
        yield wall_ns


@pytest.fixture
def archive(tmp_path, start_wall_ns):
    """One rank of 30 s, with waits."""
    rank = synthetic.process(labels={"job": "j-1", "rank": "3", "pod": "trainer-0"}, comm="train")
    synthetic.write(tmp_path / "out", synthetic.busy(30, 19, stacks=20, everything=True), replace(rank, host="n1"))
    return tmp_path / "out"
