"""The monitor while devices come, go, hang, sleep and miscount."""

import os
import time

import pytest
from pytest import approx

from hrrd.gpu import hotplug
from hrrd.gpu.drivers import power
from tests.lab.guest.cards import INTEGRATED, THIRD
from tests.support import wait_for


def state(monitor, address):
    return next((status for status in monitor.statuses() if status.source == f"gpu:{address}"), (None, None, ""))


def usage(monitor, address, name="rcs0"):
    engines = [stats for gpu in monitor.snapshot() if gpu.device.pci_bdf == address for stats in gpu.engines]
    return next((stats.usage for stats in engines if stats.engine.name == name), None)


def observe(monitor, address, seconds=0.5):
    """The share of rcs0 over the next stretch of readings."""
    wait_for(lambda: usage(monitor, address), f"readings of {address}")
    monitor.flush(10)  # so that the stretch holds nothing from before this call
    first = usage(monitor, address)

    def later():
        now = usage(monitor, address)
        return now and now.observed_ns - first.observed_ns >= seconds * 1e9 and now

    return wait_for(later, f"more readings of {address}").share_since(first)


def readings(monitor, pid, name, **labels):
    monitor.flush(10)
    taken = monitor.take().by_pid[pid]
    return [r for r in taken if r.series.name == name and labels.items() <= dict(r.series.labels).items()]


def let_it_read(monitor, seconds):
    monitor.watch(os.getpid())
    end_ns = time.monotonic_ns() + seconds * 10**9
    wait_for(lambda: any(r.time_ns > end_ns for r in monitor.take().by_pid.get(os.getpid(), ())), "later readings")


@pytest.mark.one_kernel
def test_udev_announces_a_gpu_long_before_the_rescan(bind, start_monitor, monkeypatch):
    monkeypatch.setattr(hotplug, "RESCAN_S", 3600)
    waits, wait = [], hotplug.Hotplug.wait
    monkeypatch.setattr(hotplug.Hotplug, "wait", lambda self: (waits.append(self), wait(self)))
    monitor = start_monitor()
    wait_for(lambda: len(waits) == 2, "the monitor to start its long wait")
    assert monitor.statuses()[0][:2] == ("gpu", "absent")
    bind(THIRD, "xe")
    assert observe(monitor, THIRD) == 0


def test_unbind_and_rebind(bind, worker, start_monitor):
    cards = {"i915": bind(INTEGRATED, "i915"), "xe": bind(THIRD, "xe")}
    for card in cards.values():
        worker(card).submit("rcs0", 50)
    monitor = start_monitor()
    monitor.watch(os.getpid())
    for (driver, card), other in zip(cards.items(), reversed(cards.values()), strict=True):
        assert observe(monitor, card.address) == approx(0.5, abs=0.01)
        card.unbind()
        wait_for(lambda card=card: "unbound" in state(monitor, card.address)[2], "the removal to be noticed")
        assert state(monitor, card.address).state == "failed"
        assert usage(monitor, card.address) is None
        assert observe(monitor, other.address) == approx(0.5, abs=0.01)
        before = readings(monitor, os.getpid(), "gpu_engine_busy", pci_bdf=card.address, engine="rcs0")
        # Never idle. Only the reading during which the PMU froze could be lower, and it is thrown away.
        assert before[-1].value / before[-1].span_ns == approx(0.5, abs=0.02)

        worker(card.bind(driver)).submit("rcs0", 50)
        wait_for(lambda card=card: state(monitor, card.address)[1] == "working", "the device to return")
        assert observe(monitor, card.address) == approx(0.5, abs=0.01)
        after = readings(monitor, os.getpid(), "gpu_engine_busy", pci_bdf=card.address, engine="rcs0")
        assert max(reading.value / reading.span_ns for reading in after) == approx(0.5, abs=0.02)
        assert after[0].time_ns - after[0].span_ns > before[-1].time_ns


@pytest.mark.one_kernel
def test_a_blocked_gpu_has_no_figures_and_stalls_nothing(bind, worker, start_monitor):
    stuck, healthy = bind(THIRD, "xe"), bind(INTEGRATED, "i915")
    monitor = start_monitor()
    monitor.watch(worker(stuck).submit("rcs0", 80).pid)
    assert observe(monitor, THIRD) == approx(0.8, abs=0.01)

    stuck.control("block 1")
    wait_for(lambda: "blocked" in state(monitor, THIRD).reason, "the block to be noticed")
    assert monitor.snapshot()[1].totals == {} and usage(monitor, THIRD) is None
    newcomer = worker(healthy).submit("rcs0", 20)
    monitor.watch(newcomer.pid)
    wait_for(lambda: monitor.snapshot()[0].process_totals.get(newcomer.pid), "a new client of the other GPU")
    assert observe(monitor, INTEGRATED) == approx(0.2, abs=0.01)

    stuck.control("block 0")
    assert observe(monitor, THIRD) == approx(0.8, abs=0.01)
    assert state(monitor, THIRD).state == "working"


@pytest.mark.one_kernel
def test_a_count_that_dips_below_zero_or_jumps_gives_no_spike(bind, worker, start_monitor):
    card = bind(INTEGRATED, "i915")
    monitor = start_monitor()
    monitor.watch(os.getpid())
    observe(monitor, INTEGRATED)
    for offset_ns in (-50_000_000, 0, 3600 * 10**9):  # the first takes the unsigned count to nearly 2**64
        card.control(f"rcs0 {offset_ns}")
        observe(monitor, INTEGRATED)
    assert usage(monitor, INTEGRATED).busy_ns == 0
    worker(card).submit("rcs0", 130)
    observe(monitor, INTEGRATED, 0.2)
    assert observe(monitor, INTEGRATED) == 1
    kinds = {dict(r.series.labels)["kind"] for r in readings(monitor, os.getpid(), "gpu_corrections") if r.value}
    assert kinds == {"dip", "jump", "excess"}


@pytest.mark.one_kernel
def test_a_stall_between_batches_shows_at_ten_milliseconds(bind, worker, start_monitor):
    trainer = worker(bind(INTEGRATED, "i915")).submit("rcs0", 100)
    monitor = start_monitor(interval_s=0.01)
    monitor.watch(trainer.pid)
    wait_for(lambda: monitor.snapshot()[0].process_totals, "the client to be found")
    trainer.submit("rcs0", 0)
    start_ns = time.monotonic_ns()
    observe(monitor, INTEGRATED, 0.3)
    end_ns = time.monotonic_ns()
    trainer.submit("rcs0", 100)
    observe(monitor, INTEGRATED, 0.3)
    engine = readings(monitor, trainer.pid, "gpu_engine_busy", engine="rcs0")
    stalled = [r for r in engine if r.time_ns - r.span_ns > start_ns and r.time_ns < end_ns]
    assert len(stalled) > 3 and sum(r.value for r in stalled) < 1_000_000
    assert engine[-2].value == approx(engine[-2].span_ns, rel=0.02)


@pytest.mark.one_kernel
def test_a_suspended_card_is_not_woken(bind, worker, start_monitor):
    cards = [bind(INTEGRATED, "i915"), bind(THIRD, "xe")]
    workers = [worker(card) for card in cards]
    for card in cards:
        card.allow_suspend()
    wait_for(lambda: all(card.is_suspended for card in cards), "the cards to suspend")
    resumes = [card.counts()["resumes"] for card in cards]
    monitor = start_monitor(hold_xe=True)
    for idle in workers:
        monitor.watch(idle.pid)
    monitor.flush(10)
    let_it_read(monitor, 2)
    assert [card.counts()["resumes"] for card in cards] == resumes
    assert "suspended" in state(monitor, THIRD).reason

    workers[1].submit("rcs0", 35)
    assert observe(monitor, THIRD) == approx(0.35, abs=0.01)


@pytest.mark.one_kernel
def test_an_unused_card_is_let_go_to_sleep(bind, worker, start_monitor, monkeypatch):
    monkeypatch.setattr(power, "LINGER_NS", 2 * 10**9)
    cards = [bind(INTEGRATED, "i915"), bind(THIRD, "xe")]
    workers = [worker(card).submit("rcs0", 60) for card in cards]
    monitor = start_monitor()
    for card, busy in zip(cards, workers, strict=True):
        card.allow_suspend()
        monitor.watch(busy.pid)
    assert observe(monitor, THIRD, 3) == approx(0.6, abs=0.01)
    assert cards[1].counts()["events"] == 14

    for busy in workers:
        busy.submit("rcs0", 0)
    wait_for(lambda: all(card.is_suspended for card in cards), "the cards to suspend while their clients stay open")
    assert cards[1].counts()["events"] == 0
    assert monitor.snapshot()[1].engines[0].reason


@pytest.mark.one_kernel
def test_xe_is_read_again_when_an_unwatched_process_uses_it(bind, worker, start_monitor, monkeypatch):
    card = bind(THIRD, "xe")
    monitor = start_monitor()
    observe(monitor, THIRD, 0.1)
    monkeypatch.setattr(power, "LINGER_NS", 10**9)
    wait_for(lambda: card.counts()["events"] == 0, "the events to be closed")
    probes = card.counts()["refusals"]
    let_it_read(monitor, 3)
    assert card.counts()["refusals"] == probes, "the events were opened again on an idle card"
    monkeypatch.undo()  # with so short a linger, one late reading would close the events again
    worker(card).submit("rcs0", 45)
    assert observe(monitor, THIRD) == approx(0.45, abs=0.01)


@pytest.mark.one_kernel
def test_hold_xe_keeps_the_events_of_an_unused_card(bind, start_monitor, monkeypatch):
    monkeypatch.setattr(power, "LINGER_NS", 10**9)
    card = bind(THIRD, "xe")
    monitor = start_monitor(hold_xe=True)
    assert observe(monitor, THIRD, 3) == 0
    monitor.close()
    wait_for(lambda: card.counts()["events"] == 0, "the events to be closed")
