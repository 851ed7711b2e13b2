import functools

import pytest

from hrrd.capture.events import event_set, thread_counters
from hrrd.stacks.client.namer import Namer
from tests.fakes.perf import FakeKernel
from tests.fakes.rig import DaemonRig, RecorderRig
from tests.fakes.system import FakeSystem


@pytest.fixture
def system(tmp_path):
    return FakeSystem(tmp_path / "host")


@pytest.fixture
def procfs(system):
    return system.procfs


@pytest.fixture
def _make_rig(system, monkeypatch):
    """At the end, every rig must have given back all that it took, and must have met no fault that was not meant."""
    kernel, rigs = FakeKernel(system.procfs), []
    monkeypatch.setattr(event_set, "Event", kernel.open_event)
    monkeypatch.setattr(thread_counters, "Group", kernel.open_thread_group)
    monkeypatch.setattr(Namer, "check_perf_map", lambda _, check: check.done.set())
    monkeypatch.setattr(Namer, "submit", lambda *_: None)  # the made-up files have no symbols to start a worker for

    def make(rig_class, *args, failures=0, **options):
        rigs.append((rig_class(system, kernel, *args, **options), failures))
        return rigs[-1][0]

    yield make
    for rig, failures in rigs:
        rig.close()
        counts = rig.recorder.counts()
        assert (counts.failures, counts.open_folders, counts.descriptors) == (failures, 0, 2 * len(rig.rings))
        assert not rig.recorder.processes and all(kept.end for kept in rig.sink.kept)
    assert kernel.events == []
    kernel.close()


@pytest.fixture
def fake_record(_make_rig):
    """Makes a recorder on the made-up host."""
    return functools.partial(_make_rig, RecorderRig)


@pytest.fixture
def fake_serve(_make_rig, tmp_path):
    """Makes a daemon on the made-up host, from the text of its configuration file."""
    return functools.partial(_make_rig, DaemonRig, tmp_path / "hrrd.toml")
