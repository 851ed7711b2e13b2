"""Kills, restarts, reused pids, torn files and damage."""

import contextlib
import itertools
import mmap
import os
import random
import signal
import struct
import time
from dataclasses import replace
from pathlib import Path

import pytest

from hrrd.archive import open_archive
from hrrd.archive.format.framing import EOF_LENGTH, Kind
from hrrd.archive.write import writer
from hrrd.records import Batch, Frame, Function, Stack, StackSample, Thread
from tests.archive import synthetic
from tests.archive.helpers import END, Running, capture, command, read, times_of
from tests.archive.synthetic import CAPTURE, MODULE, SECOND, START_NS, busy
from tests.running import archived_samples, attach
from tests.support import wait_for

LATER = START_NS + 10 * SECOND


def records_of(data):
    """The type, start and end of each record."""
    offset = 8
    while offset < len(data):
        kind, length = struct.unpack_from("<H24xI", data, offset)
        yield kind, offset, (offset := offset + length)


def write_until_killed(base, start_ns, written):
    with synthetic.writing(base, start_ns=start_ns, segment_bytes=2500) as opened:
        for count, batch in enumerate(busy(10**6, 5, stacks=8, start_ns=start_ns), 1):
            opened.add(batch)
            opened.flush()
            written[:] = count.to_bytes(8, "little")


@pytest.mark.parametrize("kills", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_kills_at_random_moments_lose_nothing_that_was_flushed(tmp_path, kills):
    """Each archive is killed ten times, so that many kills land in a resume or a seal."""
    rng, total = random.Random(3), 0
    for number in range(kills // 10):
        base, expected = tmp_path / str(number), set()
        synthetic.write(base, [], finish=False)
        for life in range(1, 11):
            start_ns, written = life * 10**7 * SECOND, mmap.mmap(-1, 8)
            if not (pid := os.fork()):
                try:
                    write_until_killed(base, start_ns, written)
                finally:
                    os._exit(1)
            if life % 5 == 0:
                wait_for(lambda: any(written[:]), "the first batch")  # noqa: B023
            time.sleep(rng.uniform(0, 0.012))
            os.kill(pid, signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] == signal.SIGKILL
            expected |= set(times_of(busy(int.from_bytes(written, "little"), 5, stacks=8, start_ns=start_ns)))
            found = read(base)
            assert expected <= set(found.times) and len(set(found.times)) == len(found.times)
            assert not found.complete and not found.problems
        total += len(expected)
        assert command("archive", "repair", base).code == command("archive", "verify", base).code == 0
        assert read(base).times == found.times
    assert total


def run_delay_ns(pid):
    """How long a process's threads have waited for a CPU. No recorder can make up for that."""
    delay_ns = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended since it was listed
            delay_ns += int((task / "schedstat").read_text().split()[1])
    return delay_ns


@pytest.mark.slow
def test_a_killed_recorder_loses_at_most_two_seconds(spawn, workload, base, stolen_ns):
    """HRRD_KILLS=200 makes this the long run."""
    rng, target, worst_ns = random.Random(5), spawn(workload, "forever", 9000), 0
    for kill in range(int(os.environ.get("HRRD_KILLS", "4"))):
        before = archived_samples(base, target.pid)
        recorder = attach(spawn, base, target.pid, "-F", 499, "--stacks", "fp")
        wait_for(lambda: archived_samples(base, target.pid) > before, "the first samples")  # noqa: B023
        delayed_ns = -run_delay_ns(recorder.pid) - run_delay_ns(target.pid) - stolen_ns()
        time.sleep(rng.uniform(0, 2))
        delayed_ns += run_delay_ns(recorder.pid) + run_delay_ns(target.pid) + stolen_ns()
        recorder.kill()
        killed_ns = time.monotonic_ns()
        recorder.wait()
        found = read(base)
        worst_ns = max(worst_ns, killed_ns - max(found.times) - delayed_ns)
        assert not found.complete and not found.problems and target.poll() is None
        assert sum(gap.details["reason"] == "the recorder died" for gap in found.gaps) == kill
    print(f"the worst loss was {worst_ns / 1e9:.2f} s")
    assert worst_ns < 2 * SECOND


def test_data_and_names_reach_the_disk_by_the_sync_interval(base, folder, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    with Running(base) as running:
        running.put(running.open(), busy(1, 10))
        assert not synced
        monkeypatch.setattr(writer, "SYNC_INTERVAL_NS", 0)
        running.until(lambda: len(synced) >= 3)
        assert set(synced) == {str(base), str(folder), str(folder / "events.bin")}


@pytest.mark.parametrize(("finish", "reason"), [(False, "the recorder died"), (True, "the recorder was stopped")])
def test_a_restart_resumes_the_process_and_records_the_gap(base, finish, reason):
    synthetic.write(base, busy(3, 10), finish=finish)
    assert not capture(base, start_ns=LATER)
    found = read(base)
    (gap,) = found.gaps
    assert (gap.details["start_ns"], gap.time_ns, gap.details["reason"]) == (START_NS + 3 * SECOND, LATER, reason)
    assert len(found.times) == 60 and found.complete


@pytest.mark.parametrize("finish", [False, True])
@pytest.mark.parametrize("other", [{"start_ticks": 101}, {"boot_id": "boot-2"}, {"boot_id": ""}])
def test_a_reused_pid_or_a_reboot_never_mixes_two_processes(base, other, finish):
    first = synthetic.process(comm="first", boot_id=other.get("boot_id", "-") and "boot-1")
    synthetic.write(base, busy(1, 10), first, finish=finish)
    assert not capture(base, synthetic.process(comm="second", **other))
    assert len(read(base / "pid-4242.prev-1", comm="first").times) == 10
    assert len(read(base / "pid-4242", comm="second").times) == 30 and not read(base, comm="second").gaps


def test_a_pid_reused_while_its_last_owner_waits_for_names_is_captured(base):
    unnamed = Batch([StackSample(START_NS, Thread(1, "t"), Stack((Frame(MODULE, 1),)), 1, ())])
    with Running(base) as running:
        old = running.open(synthetic.process(comm="first"))
        running.put(old, [unnamed])
        running.store.finish(old, END)
        running.put(running.open(synthetic.process(comm="second", start_ticks=101)), busy(1, 10))
    assert not running.lines and read(base, comm="first").complete and read(base, comm="second").complete


def test_a_segment_from_another_process_is_not_read(base, folder, tmp_path):
    synthetic.write(base, busy(1, 10))
    other = synthetic.write(tmp_path / "other", busy(2, 10), synthetic.process(start_ticks=5), segment_bytes=1)
    (other / "segments").rename(folder / "segments")
    assert len(read(base).times) == 10 and "belongs to another process" in read(base).problems[0]


def test_two_recorders_never_write_one_folder(base, folder):
    with synthetic.writing(base) as first:
        refusal = f"Capture disabled: {folder}: Resource temporarily unavailable (another hrrd is writing it)"
        assert capture(base) == [refusal]
        assert (folder / "active").exists() and "left alone" in command("archive", "repair", base).out
        first.add(next(busy(1, 10)))
        first.finish(END)
    assert len(read(base).times) == 10 and read(base).complete


@pytest.mark.slow
def test_truncation_at_every_byte_keeps_every_whole_batch(base, folder):
    batches = list(busy(3, 3, stacks=2, depth=3, everything=True))
    events = synthetic.write(base, batches) / "events.bin"
    data = events.read_bytes()
    records = list(records_of(data))
    for size in range(len(data) - 1, -1, -1):
        os.truncate(events, size)
        with open_archive(base) as archive:
            (process,) = archive.processes()
            samples = process.samples()
        whole = sum(kind == Kind.DATA and end <= size for kind, _, end in records)
        assert samples.time_ns.tolist() == times_of(batches[:whole]), size
        assert all(frame.function for stack in samples.stacks for frame in stack)
        assert not process.complete and not process.problems


def test_a_flipped_byte_anywhere_is_reported_and_costs_one_record_at_most(base, folder):
    batches = list(busy(3, 3, stacks=2, depth=3))
    events = synthetic.write(base, batches) / "events.bin"
    data, number = events.read_bytes(), itertools.count()
    for kind, start, end in list(records_of(data))[:-1]:
        lost = next(number) if kind == Kind.DATA else None
        for at in [*range(start, start + 56), *range(start + 56, end, 16)]:
            events.write_bytes(data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :])
            with open_archive(base) as archive:
                (process,) = archive.processes()
                samples = process.samples()
            assert samples.time_ns.tolist() == times_of(b for n, b in enumerate(batches) if n != lost), at
            assert all(frame.function for stack in samples.stacks for frame in stack)
            assert process.problems and not process.complete


@pytest.mark.parametrize("block", range(4))
def test_a_zeroed_disk_block_costs_only_the_samples_in_it(base, folder, block):
    batches = list(busy(100, 10, stacks=8))
    events = synthetic.write(base, batches) / "events.bin"
    data, (first, last) = events.read_bytes(), (block * 4096, block * 4096 + 4096)
    events.write_bytes(data[:first] + bytes(4096) + data[last:])
    spared = [end <= first or start >= last for kind, start, end in records_of(data) if kind == Kind.DATA]
    for _ in ("damaged", "repaired"):
        with open_archive(base) as archive:
            samples = archive.processes()[0].samples()
        assert samples.time_ns.tolist() == times_of(itertools.compress(batches, spared))
        assert all(stack and all(frame.function for frame in stack) for stack in samples.stacks)
        assert command("archive", "repair", base).code == 0
    assert read(base).complete and "removed by repair" in read(base).gaps[0].details["reason"]


def test_a_sealed_segment_that_is_cut_short_is_reported(base, folder):
    synthetic.write(base, busy(3, 10), segment_bytes=1)
    segment = min((folder / "segments").iterdir())
    os.truncate(segment, segment.stat().st_size - EOF_LENGTH)
    assert read(base).problems == [f"{segment}: it is cut short"] and len(read(base).times) == 30


def test_names_that_come_after_the_seal_reach_their_segment(base):
    frame = Frame(MODULE, 0x18)
    sample = StackSample(START_NS, Thread(1, "t"), Stack((frame,)), 1, ())
    with synthetic.writing(base) as opened:
        opened.add(Batch([sample]))
        opened.add(Batch(capture=replace(CAPTURE, frequency_hz=19)))
        opened.flush()
        frame.function = Function(0x10, "late")
        opened.flush()
        assert not opened.awaits_names
    with open_archive(base) as archive:
        (process,) = archive.processes()
        assert process.samples().stacks[0][0].function == "late" and not process.problems


def test_a_step_of_the_wall_clock_starts_a_segment(base, folder, monkeypatch):
    first, second = busy(2, 10)
    with synthetic.writing(base) as opened:
        opened.add(first)
        opened.flush()
        offset_ns = writer.wall_offset_ns() + 3600 * SECOND
        monkeypatch.setattr(writer, "wall_offset_ns", lambda: offset_ns)
        opened.add(second)
        opened.finish(END)
    with open_archive(base) as archive:
        assert archive.processes()[0].wall_offset_ns == offset_ns and len(os.listdir(folder / "segments")) == 1


def test_a_batch_that_cannot_be_stored_becomes_a_gap(base):
    batches = list(busy(3, 10))
    batches[1].samples[0] = batches[1].samples[0]._replace(weight=-1)
    synthetic.write(base, batches)
    found = read(base)
    assert found.times == times_of(batches[::2]) and found.gaps[0].details["lost"] == 10 and not found.problems
