"""What is written is what is read: from the folder, from a packed file, and in a window."""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hrrd.archive import open_archive
from hrrd.archive.format.body import MAX_STACK_DEPTH
from hrrd.archive.read.listing import find_entries, open_root
from hrrd.archive.read.process_reader import ProcessReader
from hrrd.records import (
    Batch,
    Counts,
    Frame,
    Function,
    Module,
    Note,
    Reading,
    RunState,
    Series,
    Stack,
    StackEnd,
    StackSample,
    Thread,
    ThreadSnapshot,
    Wait,
)
from tests.archive import synthetic
from tests.archive.helpers import command, read
from tests.archive.synthetic import CAPTURE, COUNTERS, MODULE, SECOND, START_NS, busy

values = st.sampled_from([0, 255, 256, 2**56, 2**63 - 1]) | st.integers(0, 2**63 - 1)
times = st.integers(START_NS, START_NS + 10 * SECOND)
spans = st.integers(0, 2 * SECOND)
names = st.text(max_size=6)
deltas = st.tuples(values, values, values)


@st.composite
def batch_lists(draw):
    def pool(elements):
        return st.sampled_from(draw(st.lists(elements, min_size=1, max_size=4)))

    modules = pool(st.builds(Module, names, st.none() | names, st.none() | names))
    frames = pool(st.builds(Frame, modules, values, st.builds(Function, values, st.none() | names)))
    stacks = pool(st.builds(Stack, st.lists(frames, max_size=5).map(tuple), st.sampled_from(StackEnd)))
    threads = pool(st.builds(Thread, st.integers(-1, 2**22), names))
    labels = st.lists(st.tuples(names, names), max_size=2).map(tuple)
    series = pool(st.builds(Series, names, st.sampled_from(["counter", "gauge"]), names, labels))
    rows = {
        "samples": st.builds(
            StackSample, times, threads, stacks, values, deltas if draw(st.booleans()) else st.just(())
        ),
        "python_samples": st.builds(StackSample, times, threads, stacks, values, st.just(())),
        "counts": st.builds(Counts, times, spans, threads, values, values, deltas),
        "readings": st.builds(Reading, times, spans, series, values),
        "waits": st.builds(Wait, times, spans, threads, stacks, values, st.booleans()),
        "snapshots": st.builds(
            ThreadSnapshot, times, spans, threads, stacks, st.sampled_from(RunState), values, st.booleans(), values
        ),
        "notes": st.builds(Note, times, st.just("other"), st.dictionaries(names, names | values, max_size=2)),
    }
    capture = st.none() | st.sampled_from([7, 19]).map(lambda hz: replace(CAPTURE, frequency_hz=hz))
    batch = st.builds(Batch, capture=capture, **{name: st.lists(row, max_size=3) for name, row in rows.items()})
    return draw(st.lists(batch, min_size=1, max_size=4))


def plain(value):
    """Interned objects, by content."""
    if isinstance(value, Stack):
        return tuple(map(plain, value.frames)), int(value.end)
    if isinstance(value, Frame):
        return value.module.path, value.module.build_id, value.module.problem, value.offset, value.function
    if isinstance(value, Thread):
        return value.tid, value.name
    return repr(value) if isinstance(value, dict) else value


def rows_of(batches):
    rows, capture = Counter(), CAPTURE
    for batch in batches:
        capture = batch.capture or capture
        for table in ("samples", "python_samples", "counts", "readings", "waits", "snapshots", "notes"):
            rows.update((table, capture.frequency_hz, *map(plain, row)) for row in getattr(batch, table))
    return rows


def batches_in(path):
    root = open_root(str(path))
    (entry,) = find_entries(root, [])
    source = ProcessReader(entry)
    for segment in source.segments():
        known = segment.definitions

        def stack(node, end, known=known):
            return Stack(tuple(Frame(*known.place(f)) for f in known.frames_of(node, MAX_STACK_DEPTH)), end)

        def each(*columns):
            return zip(*(column.tolist() for column in columns), strict=True)

        samples, python_samples = (
            [(t, known.thread(h), stack(s, e), w, tuple(d)) for t, h, s, w, e, *d in each(*r[:4], r.end, *r.deltas)]
            for r in (segment.samples, segment.python_samples)
        )
        counts = each(*segment.counts[:5], *segment.counts.deltas)
        yield Batch(
            samples,
            [(t, s, known.thread(h), e, r, tuple(d)) for t, s, h, e, r, *d in counts],
            [(t, s, known.series[n], v) for t, s, n, v in each(*segment.readings)],
            [note for note in segment.notes if note.kind != "end"],
            [(t, s, known.thread(h), stack(n, e), w, p) for t, s, h, n, w, p, e in each(*segment.waits)],
            python_samples,
            [(t, s, known.thread(h), stack(n, e), *rest) for t, s, h, n, *rest, e in each(*segment.snapshots)],
            segment.head.capture,
        )
    assert source.complete
    root.close()


@given(batch_lists(), st.sampled_from([1, 1 << 20]))
@pytest.mark.slow
def test_any_batches_come_back_from_the_folder_and_from_a_pack(batches, segment_bytes):
    with tempfile.TemporaryDirectory() as name:
        base = Path(name)
        synthetic.write(base, batches, segment_bytes=segment_bytes)
        assert rows_of(batches_in(base)) == rows_of(batches)
        assert command("archive", "pack", base, "-o", base / "packed").code == 0
        assert rows_of(batches_in(base / "packed")) == rows_of(batches)


@pytest.mark.slow
def test_a_batch_beyond_one_segments_limits_is_spread_over_several(base, folder):
    thread, outer = Thread(1, "t"), [Frame(MODULE, n, Function(0, "f")) for n in range(1100)]
    stacks = [Stack(tuple(outer[n:] + outer[:n])) for n in range(600)]
    synthetic.write(base, [Batch([StackSample(START_NS + n, thread, s, 1, ()) for n, s in enumerate(stacks)])])
    assert read(base) == (list(range(START_NS, START_NS + 600)), True, [], [])
    assert len(list((folder / "segments").iterdir())) > 2


def test_very_regular_data_is_not_taken_for_a_bomb(base):
    sample = StackSample(START_NS, Thread(1, "t"), Stack(()), 2**60, (2**60,) * 3)
    synthetic.write(base, [Batch([sample] * 20_000)])
    assert read(base) == ([START_NS] * 20_000, True, [], [])


def test_a_counter_that_was_not_measured_throughout_is_left_out(base):
    first, second = busy(2, 10)
    second.capture = replace(CAPTURE, strategy="cgroup", counters=COUNTERS[:2])
    second.samples = [sample._replace(deltas=()) for sample in second.samples]
    second.counts = [row._replace(deltas=row.deltas[:2]) for row in second.counts]
    synthetic.write(base, [first, second])
    with open_archive(base) as archive:
        (process,) = archive.processes()
        assert len(process.samples().time_ns) == 20 and not process.samples().counters
        assert len(process.samples(until=START_NS + SECOND).counters) == 3
        assert list(process.counters().counters) == ["task-clock", "page-faults"] and process.complete
