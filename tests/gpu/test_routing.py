import itertools
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from hrrd.gpu import routing
from hrrd.gpu.devices import Device
from hrrd.gpu.processes.scanner import WatchedProcess
from hrrd.gpu.routing import Router, Tick
from hrrd.gpu_series import ENGINE_BUSY, FREQUENCY, PROCESS_BUSY, TEMPERATURE, merge
from hrrd.records import Reading

STEP = 100_000_000
DEVICE = Device("0000:03:00.0", "xe", "8086:e20b", None, Path(), Path(), 1)
DEVICES = [DEVICE]
BUSY = ENGINE_BUSY.series(DEVICE.pci_bdf, engine="rcs0")


def tick(number, users=(), value=7, own=None, known=True):
    readings = [Reading(number * STEP, STEP, BUSY, value)]
    return Tick(DEVICE, number * STEP, readings, own or {}, set(users), known, value > 0, number % 10 == 0)


def route(router, ticks, *watches, release=False):
    for one in ticks:
        router.put(one)
    return router.take(ticks[-1].time_ns if ticks else 0, watches, DEVICES, release=release)


def spans(update, pid):
    return [reading.span_ns // STEP for reading in update.by_pid.get(pid, ())]


def test_users_get_every_reading_and_the_others_one_a_second():
    user, other = WatchedProcess(1, 0), WatchedProcess(2, 0)
    update = route(Router(0.1), [tick(n, [user]) for n in range(1, 25)], user, other)
    assert spans(update, 1) == [1] * 24
    assert update.by_pid[2] == [Reading(n * STEP, 10 * STEP, BUSY, 70) for n in (10, 20)]


def test_a_process_gets_its_own_readings_and_nobody_elses():
    first, second = WatchedProcess(1, 0), WatchedProcess(2, 0)
    mine = Reading(STEP, STEP, PROCESS_BUSY.series(DEVICE.pci_bdf), 3)
    assert route(Router(0.1), [tick(1, own={first: [mine]})], first, second).by_pid == {1: [mine]}


def test_where_use_is_unknown_only_busy_seconds_are_at_full_rate():
    refused, other = WatchedProcess(1, 0, refusal="needs CAP_SYS_PTRACE"), WatchedProcess(2, 0)
    update = route(Router(0.1), [tick(n, value=int(n == 15)) for n in range(1, 31)], refused, other)
    assert (spans(update, 1), spans(update, 2)) == ([10, *[1] * 10, 10], [10, 10, 10])
    assert spans(route(Router(0.1), [tick(n, known=False) for n in range(1, 11)], other), 2) == [1] * 10


def test_the_unfinished_second_is_given_on_release_or_when_the_process_ends():
    staying, ended = WatchedProcess(1, 0), WatchedProcess(2, 0, until_ns=4 * STEP)
    router = Router(0.1)
    update = route(router, [tick(n) for n in range(1, 5)], staying, ended)
    assert (spans(update, 1), spans(update, 2)) == ([], [4])
    assert spans(route(router, [tick(5)], staying, release=True), 1) == [5]
    assert spans(route(router, [tick(n) for n in range(6, 11)], staying), 1) == [5]


def test_a_process_gets_nothing_from_outside_its_life():
    late, brief = WatchedProcess(1, 15 * STEP), WatchedProcess(2, 3 * STEP, until_ns=3 * STEP + 1_000_000)
    update = route(Router(0.1), [tick(n, [late]) for n in range(1, 21)], late, brief)
    assert [reading.time_ns // STEP for reading in update.by_pid[1]] == [16, 17, 18, 19, 20]
    assert 2 not in update.by_pid and 2 not in update.notes_by_pid


def test_each_device_and_each_change_of_access_is_noted_once():
    router, watch = Router(0.1), WatchedProcess(1, 0)

    def notes():
        return [(note.kind, note.details) for note in route(router, [], watch).notes_by_pid.get(1, ())]

    assert notes() == [("gpu", DEVICE.describe())]
    assert notes() == []
    watch.refusal = "needs CAP_SYS_PTRACE"
    assert notes() == [("source", {"source": "gpu:fdinfo", "state": "failed", "reason": watch.refusal})]
    assert notes() == []
    watch.refusal = None
    assert notes()[0][1]["state"] == "working"


def test_readings_that_are_not_taken_are_dropped_as_a_gap(monkeypatch):
    monkeypatch.setattr(routing, "MAX_PENDING_READINGS", 20)
    user = WatchedProcess(1, 0)
    update = route(Router(0.1), [tick(n, [user]) for n in range(1, 101)], user)
    assert [reading.time_ns // STEP for reading in update.by_pid[1]] == list(range(91, 101))
    [gap] = [note for note in update.notes_by_pid[1] if note.kind == "gap"]
    assert (gap.details["start_ns"], gap.time_ns) == (0, 90 * STEP)


def test_merging_averages_gauges_and_keeps_holes():
    clock = FREQUENCY.series(DEVICE.pci_bdf)
    readings = [Reading(10, 10, clock, 100), Reading(40, 30, clock, 500), Reading(60, 10, clock, 9)]
    assert merge(readings) == [Reading(40, 40, clock, 400), Reading(60, 10, clock, 9)]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=40))
def test_however_use_changes_the_readings_tile_the_time(steps):
    router, watch, readings = Router(0.1), WatchedProcess(1, 0), []
    for number, (uses, takes, releases) in enumerate(steps, 1):
        router.put(tick(number, [watch] * uses, value=number))
        if takes or number == len(steps):
            update = router.take(number * STEP, [watch], DEVICES, release=releases or number == len(steps))
            readings += update.by_pid.get(1, ())
    assert all(a.time_ns == b.time_ns - b.span_ns for a, b in itertools.pairwise(readings))
    assert sum(reading.value for reading in readings) == sum(range(len(steps) + 1))


def test_details_reach_the_others_every_ten_seconds():
    user, other, heat = WatchedProcess(1, 0), WatchedProcess(2, 0), TEMPERATURE.series(DEVICE.pci_bdf)
    ticks = [tick(n, [user])._replace(readings=[Reading(n * STEP, 10 * STEP, heat, 60)]) for n in range(10, 251, 10)]
    update = route(Router(0.1), ticks, user, other, release=True)
    assert (spans(update, 1), spans(update, 2)) == ([10] * 25, [100, 100, 50])
