"""Writing resumes after a failure, the gap and the losses are recorded, and the status tells the truth meanwhile."""

import errno
import os
import shutil
import subprocess
import threading
import time

import pytest

from hrrd.archive import open_archive
from hrrd.archive.files import disk_thread
from hrrd.archive.files.disk_thread import DiskThread
from hrrd.archive.format.encoder import SegmentEncoder
from hrrd.archive.retention import housekeeper
from hrrd.archive.retention.policy import Budget
from hrrd.archive.write import events_file, process_queue, scheduler, tally, writer
from hrrd.archive.write.overlap import rows_after
from hrrd.host import threads
from hrrd.records import Batch, Note
from tests.archive import synthetic
from tests.archive.helpers import END, Running, cpu_ns, losses, read, snapshot, times_of
from tests.archive.synthetic import SECOND, START_NS, busy
from tests.disks import frozen
from tests.support import OTHER_USER, require_root, wait_for

BATCHES = list(busy(6, 10, stacks=4))


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(threads, "_RESTART_AFTER_S", 0.01)
    monkeypatch.setattr(housekeeper, "_MIN_REST_S", 0.01)


def failing(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def failing_once(function):
    faults_left = [RuntimeError("a bug")]

    def call(*args):
        if faults_left:
            raise faults_left.pop()
        return function(*args)

    return call


def until_failed(running, cause):
    running.until(lambda: running.store.status.state == "failed" and cause in running.store.status.reason)


def until_working(running):
    running.until(lambda: running.store.status.state == "working")


def test_a_new_daemon_takes_over_where_the_old_one_stops(base, monkeypatch):
    """The new one's rounds fall half a second after the old one's."""
    monkeypatch.setattr(process_queue, "_PASSING_PATIENCE_S", 0)
    theirs, ours = BATCHES[:3], list(busy(5, 10, start_ns=START_NS + SECOND // 2))
    with Running(base) as running, synthetic.writing(base) as old:
        old.add(theirs[0])
        old.flush()
        running.put(queue := running.open(start_ns=START_NS + SECOND // 2), ours[:2])
        until_failed(running, "another hrrd")
        for batch in theirs[1:]:
            old.add(batch)
        old.flush()
        running.until(lambda: not queue.backlog.size)
        old.finish(END._replace(details={"reason": "detached"}))
        until_working(running)
        running.put(queue, ours[2:])
    found = read(base)
    assert found.times == times_of(theirs) + [time_ns for time_ns in times_of(ours) if time_ns > END.time_ns]
    assert cpu_ns(base) == 5.5 * SECOND and found.complete
    assert (running.store.dropped_samples, running.store.failures) == (0, 0)
    assert [line.split()[1] for line in running.lines] == ["disabled:", "resumed"]


def test_rows_that_span_the_takeover_keep_their_share():
    (batch,) = busy(1, 10, everything=True)
    batch.notes = [Note(START_NS, "gpu", {}), Note(START_NS, "rollup", {"comm": "sh", "count": 1})]
    cut_ns = START_NS + SECOND * 7 // 8
    kept = rows_after(batch, cut_ns)
    assert [row.value for row in kept.readings] == [batch.readings[0].value // 8, 1 << 30]
    assert [(row.span_ns, row.weight_ns) for row in kept.waits] == [(SECOND // 8, SECOND // 4)]
    assert kept.notes == [Note(cut_ns, "gpu", {})] and not kept.python_samples and kept.time_range()[0] == cut_ns


def put_a_copy_in_place(path):
    path.rename(path.with_name("old"))
    (shutil.copytree if path.with_name("old").is_dir() else shutil.copy)(path.with_name("old"), path)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("", shutil.rmtree, "its folder was deleted"),
        ("", lambda path: (shutil.rmtree(path), path.mkdir()), "its folder was deleted"),
        ("", lambda path: path.rename(path.with_name("old")), "its folder was moved"),
        ("pid-4242", shutil.rmtree, "its folder was deleted"),
        ("pid-4242", put_a_copy_in_place, "its folder was moved"),
        ("pid-4242/events.bin", os.unlink, "its events.bin was deleted or moved"),
        ("pid-4242/events.bin", lambda path: os.truncate(path, 0), "its events.bin was replaced or changed"),
        ("pid-4242/events.bin", put_a_copy_in_place, "its events.bin was replaced or changed"),
    ],
)
def test_writing_goes_on_at_the_configured_path(base, name, change, reason):
    with Running(base) as running:
        running.put(queue := running.open(), BATCHES[:3])
        with queue._in_service:
            change(base / name)
        running.until(lambda: running.lines)
        running.put(queue, BATCHES[3:])
    found, is_kept = read(base), change is put_a_copy_in_place
    assert found.times == times_of(BATCHES if is_kept else BATCHES[3:]) and found.complete
    assert losses(found) == [(reason, 0)] and reason in running.lines[0] and not running.store.failures
    assert (found.gaps[0].details["start_ns"], found.gaps[0].time_ns) == (
        END.time_ns if is_kept else START_NS,
        END.time_ns,
    )
    assert '"pid": 4242' in (base / "manifest.json").read_text()


def test_pruning_follows_a_new_base_and_leaves_the_moved_one_alone(base, tmp_path):
    synthetic.write(base, BATCHES, synthetic.process(1))
    with Running(base, Budget(max_age_ns=None)) as running:
        running.until((base / "manifest.json").exists)
        before = snapshot(base.rename(tmp_path / "kept"))
        running.until(base.exists)
        synthetic.write(base, BATCHES, synthetic.process(2))
        running.store.set_budget(Budget(1, None))
        running.until(lambda: not (base / "pid-2").exists())
    assert snapshot(tmp_path / "kept") == before


@pytest.mark.parametrize("obstacle", ["link", "linked parent", "foreign"])
def test_a_base_is_not_followed_to_where_the_user_never_pointed(tmp_path, outside, monkeypatch, obstacle):
    monkeypatch.setattr(tally, "_REPORTED_FOR_S", 0)
    base = tmp_path / "parent/base"
    planted = tmp_path / "planted"
    if obstacle == "foreign":
        require_root()
        (planted / "base").mkdir(parents=True)
        os.chown(planted / "base", OTHER_USER, OTHER_USER)
    elif obstacle == "link":
        planted.mkdir()
        (planted / "base").symlink_to(outside)
    else:
        planted.symlink_to(outside)
    with Running(base) as running:
        running.put(queue := running.open(), BATCHES[:3])
        while True:  # the store may make the folder again between the two steps
            base.parent.rename(tmp_path / f"old-{time.monotonic_ns()}")
            try:
                planted.rename(base.parent)
                break
            except OSError:
                continue
        until_failed(running, "Operation not permitted")
        running.put(queue, BATCHES[3:])
        assert obstacle != "foreign" or not os.listdir(base)
        base.parent.rename(planted)
        until_working(running)
    assert read(base).times == times_of(BATCHES[3:])
    assert sum("not permitted" in line and line.startswith("Capture") for line in running.lines) == 1


def test_a_base_that_was_a_link_from_the_start_is_made_again_behind_it(base, tmp_path):
    (tmp_path / "real").mkdir()
    base.symlink_to(tmp_path / "real")
    with Running(base) as running:
        shutil.rmtree(tmp_path / "real")
        running.put(running.open(), BATCHES)
    assert base.is_symlink() and read(tmp_path / "real").times == times_of(BATCHES)


def test_a_read_only_spell_loses_nothing_even_of_processes_that_end_in_it(small_disk):
    with Running(small_disk / "base") as running:
        subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
        queues = [running.open(synthetic.process(pid)) for pid in range(1, 6)]
        for queue in queues:
            running.put(queue, BATCHES)
        running.store.finish(queues[0], END)
        until_failed(running, "Read-only file system")
        subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
        until_working(running)
    assert all(read(small_disk / "base", pid=pid) == (times_of(BATCHES), True, [], []) for pid in range(1, 6))
    assert [line.split()[1] for line in running.lines] == ["disabled:", "resumed"] and not running.store.failures


def test_failed_writes_are_made_up_for(base, monkeypatch):
    with Running(base) as running:
        running.put(queue := running.open(), BATCHES[:2])
        with monkeypatch.context() as patch:
            patch.setattr(events_file, "write_all", failing)
            running.put(queue, BATCHES[2:])
            until_failed(running, "Input/output error")
        until_working(running)
    found = read(base)
    assert found.times == times_of(BATCHES) and found.complete and cpu_ns(base) == 6 * SECOND
    assert losses(found) == [("Input/output error", 0)] and not running.store.dropped_samples


def test_what_a_failed_fsync_puts_in_doubt_is_a_gap_and_is_counted(base, monkeypatch):
    with Running(base) as running:
        running.put(queue := running.open(), BATCHES[:2])
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            patch.setattr(writer, "SYNC_INTERVAL_NS", 0)
            running.until(lambda: queue.problem)
        running.until(lambda: not queue.problem)
        running.put(queue, BATCHES[2:])
        until_failed(running, "while flushing")
        monkeypatch.setattr(tally, "_REPORTED_FOR_S", 0)
        until_working(running)
    found = read(base)
    assert losses(found)[0] == ("Input/output error (while flushing to the disk)", 20) and found.complete
    assert (found.gaps[0].details["start_ns"], found.gaps[0].time_ns) == (START_NS, START_NS + 2 * SECOND)
    assert running.store.dropped_samples == 20 and found.times[-40:] == times_of(BATCHES[2:])


def test_an_internal_error_costs_one_batch(base, monkeypatch, expect_fault):
    encode = SegmentEncoder.encode
    monkeypatch.setattr(
        SegmentEncoder, "encode", lambda self, batch: encode(self, batch if batch != BATCHES[2] else None)
    )
    with Running(base) as running:
        running.put(queue := running.open(), BATCHES)
        running.until(lambda: not queue.problem and not queue.backlog.size)
    found = read(base)
    assert found.times == times_of(BATCHES[:2] + BATCHES[3:]) and found.complete
    assert ("an internal error (AttributeError)", 10) in losses(found) and running.store.dropped_samples == 10
    assert "writing the archive" in expect_fault()


def test_samples_that_never_reach_a_file_are_all_counted(base, outside):
    (base / "pid-1").parent.mkdir()
    (base / "pid-1").symlink_to(outside)
    unstorable = Batch([BATCHES[0].samples[0]._replace(weight=-1)])
    with Running(base) as running:
        running.put(refused := running.open(synthetic.process(1)), BATCHES)
        running.put(running.open(), [unstorable])
        running.store.finish(refused, END)
        running.until(lambda: refused.is_done)
        running.store.put(refused, BATCHES[0])
        until_failed(running, "dropped")
    assert (running.store.dropped_samples, running.store.failures, len(running.lines)) == (71, 1, 1)


def test_the_threads_go_on_after_a_fault_in_their_loops(base, monkeypatch, expect_fault):
    synthetic.write(base, BATCHES, synthetic.process(1))
    monkeypatch.setattr(housekeeper, "prune", failing_once(housekeeper.prune))
    monkeypatch.setattr(scheduler.WriteScheduler, "_sum_up", failing_once(scheduler.WriteScheduler._sum_up))
    monkeypatch.setattr(writer, "SYNC_INTERVAL_NS", 0)
    synced = []
    monkeypatch.setattr(os, "fsync", failing_once(synced.append))
    with Running(base, Budget(1, None)) as running:
        running.put(queue := running.open(), BATCHES[:3])
        running.put(queue, BATCHES[3:])
        running.until(lambda: synced and not (base / "pid-1").exists())
        assert read(base).times == times_of(BATCHES)
    assert all(f"thread {name}" in expect_fault() for name in ("archive", "sync", "housekeeping"))


def test_a_fault_that_comes_back_does_not_keep_the_store_from_closing(base, monkeypatch, expect_fault):
    monkeypatch.setattr(scheduler.WriteScheduler, "_round", lambda *_: 1 // 0)
    with Running(base) as running:
        running.store.put(running.open(), BATCHES[0])
    assert (running.store.dropped_samples, running.store.failures) == (10, 1)


def test_a_frozen_disk_is_reported_and_loses_nothing(ext4_disk, monkeypatch):
    monkeypatch.setattr(disk_thread, "HUNG_AFTER_S", 0.2)
    with Running(ext4_disk / "base") as running:
        running.put(queue := running.open(), BATCHES[:2])
        with frozen(ext4_disk):
            for batch in BATCHES[2:]:
                running.store.put(queue, batch)
            until_failed(running, "the disk does not answer")
        until_working(running)
    assert read(ext4_disk / "base") == (times_of(BATCHES), True, [], [])


def test_closing_does_not_wait_for_a_frozen_disk(ext4_disk, monkeypatch):
    running = Running(ext4_disk / "base")
    running.put(queue := running.open(), BATCHES[:2])
    monkeypatch.setattr(disk_thread, "CLOSE_PATIENCE_S", 0.3)
    with frozen(ext4_disk), running:
        for batch in BATCHES[2:]:
            running.store.put(queue, batch)
    assert (running.store.dropped_samples, running.store.failures) == (40, 1) and "Not waiting" in running.lines[-1]
    wait_for(lambda: not (ext4_disk / "base/pid-4242/active").exists(), "the writer to let go")
    with open_archive(ext4_disk / "base") as archive:
        assert not archive.processes()[0].complete


def test_a_hung_fsync_is_reported(base, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(disk_thread, "HUNG_AFTER_S", 0.2)
    monkeypatch.setattr(writer, "SYNC_INTERVAL_NS", 0)
    monkeypatch.setattr(os, "fsync", lambda _: release.wait())
    with Running(base) as running:
        try:
            running.put(running.open(), BATCHES)
            until_failed(running, "the disk does not answer")
        finally:
            release.set()
        until_working(running)


def test_a_thread_that_wants_a_cpu_is_not_hung():
    started, stop = threading.Event(), threading.Event()

    def spin():
        with thread.step():
            started.set()
            while not stop.is_set():
                pass

    thread = DiskThread("spin", spin)
    thread.start()
    started.wait()
    verdicts = [time.sleep(0.1) or thread.is_hung(0.2) for _ in range(6)]
    stop.set()
    assert thread.join() and not any(verdicts)
