"""Processes that do next to nothing sit rounds out, and lose nothing by it."""

import pytest

from hrrd.capture.rounds import Rounds
from tests.fakes.system import SECOND

JOBS = 'comm = "^job"\n'


@pytest.fixture
def rounds(monkeypatch):
    """The pid of each process that has had a round."""
    pids, account = [], Rounds._account
    monkeypatch.setattr(Rounds, "_account", lambda s, p, now, last: (pids.append(p.pid), account(s, p, now, last)))
    return pids


def test_rounds_are_few_and_totals_stay_exact(fake_serve, procfs, rounds):
    still, waking, busy = (procfs.spawn("job", load=load) for load in (0, 0.002, 0.5))
    daemon = fake_serve(JOBS)
    daemon.run(10)
    rounds.clear()
    daemon.run(240)
    assert [rounds.count(process.pid) for process in (still, waking, busy)] == pytest.approx([2, 8, 264], abs=1)
    daemon.close()
    assert [daemon.kept(process).cpu_ns() for process in (waking, busy)] == [waking.cpu_ns, busy.cpu_ns]


@pytest.mark.parametrize("load", [0, 0.002])
def test_work_is_counted_within_two_seconds(fake_serve, procfs, load):
    target = procfs.spawn("job", load=load)
    daemon = fake_serve(JOBS)
    daemon.run(45)
    target.main.load = 1
    daemon.run(2)
    assert daemon.kept(target).cpu_ns() > SECOND


def test_work_after_a_long_sleep_is_not_spread_over_it(fake_serve, procfs):
    target = procfs.spawn("job")
    daemon = fake_serve(JOBS)
    daemon.run(60)
    target.main.load = 1
    daemon.run(2)
    assert max(row.span_ns for row in daemon.kept(target).rows("counts")) < SECOND


@pytest.mark.parametrize("load", [0, 0.002])
def test_a_sample_a_new_name_and_an_exit_do_not_wait(fake_serve, procfs, load):
    sampled, renamed, ending = (procfs.spawn("job", load=load) for _ in range(3))
    daemon = fake_serve(JOBS)
    daemon.run(45)
    daemon.replay(daemon.records(sampled).sample(0x1000))
    daemon.exec(renamed, "job2")
    daemon.exit(ending)
    daemon.run(2)
    assert len(daemon.kept(sampled).rows("samples")) == 1 and daemon.kept(renamed).info.comm == "job2"
    assert daemon.kept(ending).end.details["reason"] == "exited"


def test_a_gpu_user_is_never_idle(fake_serve, procfs, rounds):
    target = procfs.spawn("job")
    daemon = fake_serve(JOBS)
    daemon.run(45)
    daemon.gpu_pids.add(target.pid)
    daemon.run(3)
    rounds.clear()
    daemon.run(30)
    assert len(rounds) == pytest.approx(33, abs=1)
