"""One process's stacks, batches, titles and names cost only that process."""

import gc
import random
import tracemalloc
from dataclasses import replace

import pytest

from hrrd.archive import open_archive
from hrrd.archive.files import blobs
from hrrd.archive.format.encoder import SegmentEncoder
from hrrd.archive.format.head import Head
from hrrd.archive.write import command_lines, writer
from hrrd.archive.write.backlog import estimate_bytes
from hrrd.records import Batch, Frame, Function, Stack, StackSample, Thread
from tests.archive import synthetic
from tests.archive.helpers import END, Running, capture, command, losses, read, times_of
from tests.archive.synthetic import CAPTURE, MODULE, SECOND, START_NS, busy


def new_stacks(seconds, hz, *, depth=120, frames=50, is_named=True):
    """No two stacks are alike. With `frames` None, no two frames are either."""
    rng, thread = random.Random(1), Thread(1, "t")

    def frame():
        offset = rng.randrange(1 << 40)
        return Frame(MODULE, offset, Function(offset, f"function_{offset}") if is_named else None)

    pool = [frame() for _ in range(frames or 0)]
    for second in range(seconds):
        stacks = [rng.choices(pool, k=depth) if pool else [frame() for _ in range(depth)] for _ in range(hz)]
        first_ns = START_NS + second * SECOND
        yield Batch([StackSample(first_ns + n, thread, Stack(tuple(s)), 1, (n, 1, 1)) for n, s in enumerate(stacks)])


def traced(make):
    """What `make` gives, and the memory that that holds, without the help of the cycle collector."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        return make(), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


def encoded(batches):
    encoder = SegmentEncoder(Head(synthetic.process(), CAPTURE, 0))
    encoder.start(START_NS)
    for batch in batches:
        encoder.encode(batch)
    return encoder


LOADS = {
    "new stacks": lambda: new_stacks(3, 100),
    "new frames": lambda: new_stacks(2, 30, frames=None, is_named=False),
    "new functions": lambda: new_stacks(2, 30, frames=None),
    "usual": lambda: busy(10, 999, stacks=2000),
}


@pytest.mark.parametrize("load", LOADS)
def test_the_estimates_of_memory_hold(load):
    encoded(busy(1, 10))  # makes the compressor
    batches, size = traced(lambda: list(LOADS[load]()))
    print(load, sum(map(estimate_bytes, batches)) / size)
    assert 0.7 < sum(map(estimate_bytes, batches)) / size < 2
    encoder, size = traced(lambda: encoded(LOADS[load]()))
    print(load, encoder.memory_bytes / size)
    assert 0.7 < encoder.memory_bytes / size < 2


def test_the_process_with_most_waiting_loses_data_not_the_next_to_come(base):
    quiet = list(busy(10, 10, stacks=4))
    with Running(base) as running:
        running.store.set_memory_limit(2 << 20)
        greedy, modest = running.open(synthetic.process(1)), running.open(synthetic.process(2))
        with greedy._in_service, modest._in_service:
            for large, small in zip(new_stacks(10, 200), quiet, strict=True):
                running.store.put(greedy, large)
                running.store.put(modest, small)
            assert greedy.backlog.size + modest.backlog.size <= 1 << 20
        assert "faster than it could be written" in running.store.status.reason
    assert read(base, pid=2) == (times_of(quiet), True, [], [])
    found = read(base, pid=1)
    ((_, lost),) = losses(found)
    assert lost == running.store.dropped_samples == 2000 - len(found.times) and max(found.times) > START_NS + 9 * SECOND


def test_ended_processes_that_cannot_be_written_stay_within_the_limit(small_disk):
    with Running(small_disk / "base", reserve=writer.Reserve.of(1 << 30)) as running:
        running.store.set_memory_limit(400 << 10)
        for pid in range(1, 60):
            running.put(queue := running.open(synthetic.process(pid)), busy(1, 10, stacks=4))
            running.store.finish(queue, END)
        assert running.store.memory_bytes <= 220 << 10 and running.store.failures > 30
    assert (running.store.dropped_samples, running.store.failures) == (590, 59)


@pytest.mark.parametrize("load", [{}, {"frames": None, "is_named": False}], ids=["named", "awaiting names"])
def test_the_encoders_together_stay_within_the_limit_and_the_memory_is_freed(base, monkeypatch, load):
    monkeypatch.setattr("hrrd.archive.write.process_queue.NAMES_PATIENCE_NS", 0)
    with Running(base) as running:
        running.store.set_memory_limit(2 << 20)
        running.put(running.open(synthetic.process(99)), busy(2, 10, stacks=4))

        def write():
            for pid in range(1, 7):
                queue = running.open(synthetic.process(pid))
                for batch in new_stacks(4, 10, **load):
                    running.put(queue, [batch])
            running.until(lambda: running.store.memory_bytes < 1100 << 10)

        assert traced(write)[1] < 2 << 20  # without a limit it is 4 MB or more
    assert all(len(read(base, pid=pid).times) == 40 and read(base, pid=pid).complete for pid in range(1, 7))
    assert not (base / "pid-99/segments").exists() and not running.store.dropped_samples


def test_a_small_batch_does_not_wait_for_a_huge_one(base, monkeypatch):
    parts, encode = [], SegmentEncoder.encode
    with Running(base) as running:
        huge, small = running.open(synthetic.process(1)), running.open(synthetic.process(2))

        def watch(encoder, batch):
            if batch.samples:
                parts.append(encoder.head.process.id.pid)
                if len(parts) == 1:
                    running.store.put(small, next(busy(1, 10)))
                    running.store.wake()
            return encode(encoder, batch)

        monkeypatch.setattr("hrrd.archive.write.process_queue._TURN_S", 1e-9)
        monkeypatch.setattr("hrrd.archive.write.scheduler._STARVED_AFTER_S", 3600)
        monkeypatch.setattr(SegmentEncoder, "encode", watch)
        running.put(huge, new_stacks(1, 1500))
        running.until(lambda: 2 in parts)
    assert parts.index(2) == 1 and len(parts) > 5 and len(read(base, pid=1).times) == 1500
    assert huge.cpu_ns > 3 * small.cpu_ns > 0


def test_a_small_batch_does_not_wait_for_a_round_of_many_larger_ones(base, monkeypatch):
    order, encode = [], SegmentEncoder.encode
    monkeypatch.setattr("hrrd.archive.write.scheduler._LONG_ROUND_S", 0)
    monkeypatch.setattr("hrrd.archive.write.scheduler._STARVED_AFTER_S", 3600)
    with Running(base) as running:
        small, *larger = (running.open(synthetic.process(pid)) for pid in range(1, 10))

        def watch(encoder, batch):
            if batch.samples:
                order.append(encoder.head.process.id.pid)
                if len(order) == 1:
                    running.store.put(small, next(busy(1, 5, stacks=4)))
                    running.store.wake()
            return encode(encoder, batch)

        monkeypatch.setattr(SegmentEncoder, "encode", watch)
        for queue in larger:
            running.store.put(queue, next(new_stacks(1, 20)))
        running.until(lambda: len(order) == 9)
    assert order.index(1) == 1


def blob_contents(folder):
    return sorted(path.read_bytes() for path in folder.glob("blobs/*/*"))


def test_changing_titles_keep_the_first_and_the_latest_and_are_seldom_hashed(base, folder, tmp_path, monkeypatch):
    hashed, blob_hash = [], blobs.blob_hash
    monkeypatch.setattr(blobs, "blob_hash", lambda data: hashed.append(data) or blob_hash(data))
    monkeypatch.setattr(command_lines, "_READERS_PATIENCE_S", 0)
    monkeypatch.setattr(command_lines, "_REWRITE_EVERY_S", 10**6)
    with synthetic.writing(base, segment_bytes=1) as opened:
        for step, batch in enumerate(busy(30, 10, stacks=4)):
            opened.describe(synthetic.process(), b"step %d" % step)
            opened.add(batch)
            opened.flush()
            assert len(blob_contents(folder)) <= 2
        opened.finish(END)
    assert len(hashed) == 5 and blob_contents(folder) == [b"step 0", b"step 29"]
    assert len(list(folder.glob("blobs/*"))) <= 2
    assert command("archive", "pack", base, "-o", tmp_path / "packed").code == 0
    for path in (base, tmp_path / "packed"):
        assert command("archive", "verify", path).code == 0 and "step 29" in command("report", path, "--details").out
    capture(base, command_line=b"after a restart", start_ns=START_NS + 100 * SECOND)
    assert blob_contents(folder) == [b"after a restart", b"step 0"] and command("archive", "verify", base).code == 0


def rename_often(opened, times):
    for step in range(times):
        opened.describe(replace(synthetic.process(), comm=f"step {step}"))
        opened.flush()


def test_only_some_of_many_names_are_written_and_the_last_always(base, folder, monkeypatch):
    monkeypatch.setattr(writer, "_NEW_HEAD_EVERY_S", 10**6)
    with synthetic.writing(base) as opened:
        rename_often(opened, 1000)
        opened.finish(END)
    with open_archive(base) as archive:
        assert archive.processes()[0].comm == "step 999" and (folder / "events.bin").stat().st_size < 16 << 10


def test_names_alone_fill_segments_that_can_be_pruned(base, folder, monkeypatch):
    monkeypatch.setattr(writer, "_QUICK_NEW_HEADS", 10**6)
    with synthetic.writing(base, segment_bytes=16 << 10) as opened:
        rename_often(opened, 200)
        assert (folder / "events.bin").stat().st_size < 40 << 10 and list(folder.glob("segments/*"))
        opened.finish(END)
    assert read(base).complete
