"""Processes that block, rename themselves, hide or grow without end, on a made-up host and a fake clock."""

import re
import time

import pytest

from hrrd.daemon.main import MAX_THREAD_READS
from hrrd.discovery.patterns import PatternSearch
from hrrd.host.procfs import Mapping
from hrrd.host.system import Clock
from hrrd.stacks.client.maps import MAX_RANGES
from tests.fakes.system import SECOND

JOBS = 'comm = "^job"\n'
LIBRARY = Mapping(0x1000, 0x2000, 0, 8, 5, b"/lib.so")


def test_mappings_that_could_not_be_read_are_read_later(fake_serve, procfs):
    target = procfs.spawn("job", load=1, mappings=[LIBRARY], blocks_reads=True)
    daemon = fake_serve(JOBS)
    daemon.replay(daemon.records(target).sample(0x1008))
    daemon.run(2)
    assert "blocked" in daemon.kept(target).reason("mappings")
    target.blocks_reads = False
    daemon.run(2)
    daemon.replay(daemon.records(target).sample(0x1008))
    daemon.run(2)
    assert daemon.kept(target).modules() == ["[unknown]", "/lib.so"] and not daemon.kept(target).reason("mappings")


def test_a_blocked_command_line_changes_no_verdict(fake_serve, procfs):
    known = procfs.spawn("job", load=1, command_line="train")
    unknown = procfs.spawn("job", load=1, command_line="train", blocks_reads=True)
    daemon = fake_serve(JOBS + '[[exclude]]\ncmdline = "secret"')
    known.blocks_reads = True
    daemon.run(65)
    daemon.replay(daemon.records(known).sample(0x1008))
    daemon.run(2)
    assert len(daemon.kept(known).rows("samples")) == 1 and not daemon.is_capturing(unknown)


@pytest.mark.parametrize(("count", "is_said"), [(2000, False), (MAX_RANGES + 100, True)])
def test_code_that_has_been_unmapped_is_forgotten(fake_serve, procfs, count, is_said):
    target = procfs.spawn("job", load=1, mappings=[LIBRARY])
    daemon = fake_serve(JOBS)
    maps, records = daemon.recorder.processes[target.pid].maps, daemon.records(target)
    [library] = maps.mappings.ranges
    daemon.replay(*(records.mmap("/plugin.so", page << 13) for page in range(1, count + 1)))
    assert len(maps.mappings.ranges) == min(count + 1, MAX_RANGES)
    daemon.run(2)
    assert maps.mappings.ranges == [library] and bool(daemon.kept(target).reason("mappings")) == is_said


def test_a_repeated_anonymous_mapping_still_replaces_a_file_in_between(fake_serve, procfs):
    target = procfs.spawn("job", load=1)
    daemon = fake_serve(JOBS)
    its = daemon.records(target)
    anonymous = its.mmap("//anon", 0x1000, inode=0)
    daemon.replay(anonymous, anonymous, its.mmap("/lib.so", 0x1000), anonymous, its.sample(0x1008))
    daemon.run(2)
    assert daemon.kept(target).modules() == ["[anonymous]"]


@pytest.mark.parametrize("rule", ["user = 7", 'cmdline = "--unseal"'])
def test_a_child_that_is_gone_before_an_exclusion_can_be_applied_leaves_only_totals(fake_serve, procfs, rule):
    parent = procfs.spawn("job", command_line="job")
    daemon = fake_serve(f"{JOBS}[[exclude]]\n{rule}")
    daemon.run(1)
    for lives_s, fields in ((0, {"uid": 7, "command_line": "x --unseal"}), (3, {"command_line": "x"})):
        daemon.exec(child := daemon.fork(parent, **fields), "secret" if lives_s == 0 else "plain")
        daemon.run(lives_s)
        child.main.cpu_ns += 40_000_000
        daemon.replay(daemon.records(child).sample(0x1008, child.cpu_ns))
        daemon.exit(child)
        daemon.run(3)
    of_parent, of_plain = daemon.sink.kept
    assert not of_parent.rows("samples") and len(of_plain.rows("samples")) == 1
    assert {row.thread.name for row in of_parent.rows("counts")} == {"[short-lived]"}
    assert of_parent.cpu_ns() == 40_000_000


def test_an_exclusion_that_cannot_match_costs_a_short_child_nothing(fake_serve, procfs):
    parent = procfs.spawn("job")
    daemon = fake_serve(JOBS + '[[exclude]]\ncomm = "vault"\nuser = 7')
    daemon.exec(child := daemon.fork(parent), "cc")
    daemon.replay(daemon.records(child).sample(0x1008))
    daemon.exit(child)
    daemon.run(3)
    assert [sample.thread.name for sample in daemon.kept(parent).rows("samples")] == ["cc"]


def test_a_process_that_becomes_an_excluded_user_is_dropped_in_its_next_round(fake_serve, procfs):
    target = procfs.spawn("job", load=1)
    daemon = fake_serve(JOBS + "[[exclude]]\nuser = 7")
    daemon.run(2)
    target.uid = 7
    daemon.run(0.9)
    assert not daemon.is_capturing(target)


def test_a_process_that_chose_its_own_pid_is_found_within_seconds(fake_serve, procfs):
    others = [procfs.spawn("other") for _ in range(5)]
    daemon = fake_serve(JOBS)
    daemon.run(5)
    restored = procfs.spawn("job", pid=others[0].pid - 1)
    daemon.run(3)
    assert daemon.is_capturing(restored)


def test_renames_take_few_series_and_give_way_to_a_newcomer(fake_serve, procfs):
    renamers = [procfs.spawn("job", load=0.1) for _ in range(4)]
    daemon = fake_serve(JOBS + "max_series = 230")
    for step in range(30):
        for process in renamers:
            process.comm = f"job {step}"
            daemon.replay(daemon.records(process).comm(process.comm))
        daemon.run(0.9)
    assert len(daemon.series("hrrd_process_cpu_seconds_total", pid=renamers[0].pid)) == 4
    newcomer = procfs.spawn("job", load=1)
    daemon.run(3)
    assert {int(s.labels["pid"]) for s in daemon.series("hrrd_process_info")} == {p.pid for p in (*renamers, newcomer)}
    daemon.run(600)
    assert daemon.series("hrrd_process_info", pid=renamers[0].pid, comm="job 29")


def test_a_process_without_series_gets_some_when_there_is_room(fake_serve, procfs):
    first = procfs.spawn("job", load=1)
    daemon = fake_serve(JOBS + "max_series = 20")
    daemon.run(2)
    second = procfs.spawn("job", load=1)
    daemon.run(2)
    assert not daemon.series("hrrd_process_info", pid=second.pid)
    daemon.exit(first)
    daemon.run(65)
    assert daemon.series("hrrd_process_info", pid=second.pid)


def test_control_characters_are_spelt_out_in_labels(fake_serve, procfs):
    procfs.spawn("job\x1b[2J\x9b", load=1)
    daemon = fake_serve(JOBS)
    daemon.run(2)
    assert [series.labels["comm"] for series in daemon.series("hrrd_process_info")] == [r"job\x1b[2J\x9b"]


def test_a_large_pool_is_read_in_turns_and_its_busy_thread_is_found(fake_serve, procfs, monkeypatch):
    pool, reads, read = procfs.spawn("job", threads=3000), [], procfs.thread_usage
    busy_tid = procfs.spawn_thread(pool, load=1)
    monkeypatch.setattr(procfs, "thread_usage", lambda pid, tid: reads.append(tid) or read(pid, tid))
    pool.main.cpu_ns = pool.threads[busy_tid].cpu_ns = 50 * SECOND
    daemon = fake_serve(JOBS)
    for _ in range(20):
        assert len(set(reads)) <= 2 * MAX_THREAD_READS
        reads.clear()
        daemon.run(0.9)
    assert daemon.recorder.counts().descriptors < 4 * MAX_THREAD_READS and len(daemon.kernel.events) == 2
    daemon.close()
    kept = daemon.kept(pool)
    assert "in turns" in kept.reason("thread reads") and kept.cpu_ns("job") > 10 * SECOND
    assert kept.cpu_ns() == pytest.approx(pool.cpu_ns - 100 * SECOND, abs=SECOND)


def test_a_large_family_is_attached_in_parts(fake_serve, procfs):
    parent = procfs.spawn("job")
    children = [procfs.spawn("child", parent) for _ in range(150)]
    grandchildren = [procfs.spawn("grandchild", child) for child in children]
    daemon = fake_serve(JOBS)
    daemon.run(2)
    strategies = {daemon.recorder.strategy_of(process) for process in daemon.recorder.processes.values()}
    assert daemon.recorder.processes.keys() == {p.pid for p in (parent, *children, *grandchildren)}
    assert len(strategies) == 1


def test_a_fault_in_the_drain_is_a_gap_and_ends_nothing(fake_serve, procfs, expect_fault):
    target = procfs.spawn("job", load=1)
    daemon = fake_serve(JOBS)
    time_ns, cpu, kind, data = sample = daemon.records(target).sample(0x1008)
    daemon.replay((time_ns, cpu, kind, data[:44]))
    daemon.replay(sample)
    daemon.run(2)
    assert "the drain" in expect_fault() and len(daemon.kept(target).rows("samples")) == 1
    assert [gap["reason"] for gap in daemon.kept(target).notes("gap")] == ["an internal error in hrrd"]


@pytest.mark.parametrize(
    "pattern", [r".*train.*\.py", r".*?a|train", r".*.*train", r"^.*py$", r".*\.jar$", r"(?i).*TRAIN", ".*"]
)
def test_a_search_gives_what_re_does(pattern):
    search, compiled = PatternSearch(Clock()), re.compile(pattern)
    for text in ("python train.py", "java x.jar", "", "x\ntrain.py"):
        assert search.is_found(compiled, text) == bool(compiled.search(text))


def test_a_search_that_would_not_end_is_unknown_and_long_texts_then_wait(system, monkeypatch, caplog):
    monkeypatch.setattr(system.clock, "thread_cpu_ns", time.thread_time_ns)
    search, endless, usual = PatternSearch(system.clock), re.compile("(a+)+$"), re.compile(r".*train.*\.py")
    assert search.is_found(usual, "lib.jar:" * 4000) is False
    assert {search.is_found(endless, "a" * 100 + f"!{number}") for number in range(20)} == {None}
    assert "too slow" in caplog.text
    assert [search.is_found(usual, text) for text in ("lib.jar:" * 4000, "train.py", "x" * 2000)] == [False, True, None]
    system.clock.ns += 600 * SECOND
    assert search.is_found(usual, "x" * 2000) is False
