"""Every process on the host writes the records that this cache follows, so none may make it costly."""

import struct
from types import SimpleNamespace

import pytest

from hrrd.capture.events import host_mappings
from hrrd.capture.events.fd_budget import FdBudget
from hrrd.perf import RecordType
from tests.fakes.perf import FakeEvent, ReplayRings
from tests.fakes.system import SECOND, FakeClock


@pytest.fixture
def host(monkeypatch):
    clock, events = FakeClock(), []

    def open_event(attr, target, cpu, name):
        events.append(FakeEvent(SimpleNamespace(events=events), len(events), attr, None, cpu, None, is_enabled=True))
        return events[-1]

    monkeypatch.setattr(host_mappings, "Event", open_event)
    cache = host_mappings.HostMappingCache(SimpleNamespace(cpu_ns=lambda pid: 1), FdBudget(), clock.now_s)
    (rings := ReplayRings(clock)).open([0])
    cache.open(rings)
    return SimpleNamespace(cache=cache, clock=clock, events=events, rings=rings)


def map_file(cache, pid, path, times=1):
    record = struct.pack("IHHII", RecordType.MMAP2, 0, 0, pid, pid) + path
    for _ in range(times):
        cache.on_record(RecordType.MMAP2, record)


def is_on_after(host, seconds):
    host.clock.ns += seconds * SECOND
    host.cache.sweep(records_were_lost=False)
    return host.events[0].is_enabled


def test_a_flood_turns_the_records_off_for_a_while(host):
    map_file(host.cache, 1, b"/bin/quiet")
    map_file(host.cache, 2, b"//anon", times=19_000)
    assert is_on_after(host, 0)
    map_file(host.cache, 2, b"//anon", times=2000)
    assert not is_on_after(host, 9)
    assert is_on_after(host, 1)
    assert b"/bin/quiet" in host.cache.paths(1)


def test_events_that_are_opened_during_a_flood_are_turned_off_too(host):
    map_file(host.cache, 2, b"//anon", times=21_000)
    host.cache.open(host.rings)
    map_file(host.cache, 2, b"//anon")
    assert not is_on_after(host, 0)


def test_those_that_have_most_are_forgotten_first(host):
    map_file(host.cache, 1, b"/bin/quiet")
    for pid in range(2, 8):
        map_file(host.cache, pid, b"/" * 4000, times=2000)
    host.cache.sweep(records_were_lost=False)
    assert b"/bin/quiet" in host.cache.paths(1)
    assert 0 < sum(len(host.cache.paths(pid)) for pid in range(2, 8)) <= host_mappings.MAX_BYTES
