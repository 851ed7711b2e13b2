"""The public Python API."""

import importlib
import re
from datetime import datetime, timedelta, timezone

import pytest

import hrrd.archive
from hrrd.archive import open_archive
from hrrd.archive.files.folder import Folder
from hrrd.errors import ArchiveError
from tests.archive import synthetic
from tests.archive.synthetic import ENGINE, RESIDENT, SECOND, START_NS, busy
from tests.support import ROOT

WALL = datetime.fromtimestamp(1_700_000_000, timezone.utc)
PAGE = ROOT / "docs/python-api.md"


@pytest.fixture
def archive(base):
    with synthetic.wall_clock(1_700_000_000 * SECOND):
        train = synthetic.process(comm="train", labels={"rank": "0"})
        synthetic.write(base, busy(10, 20, everything=True), train, segment_bytes=1)
        later_ns = START_NS + 60 * SECOND
        synthetic.write(base, busy(1, 20, start_ns=later_ns), synthetic.process(7, "loader"), start_ns=later_ns)
    with open_archive(base) as opened:
        yield opened


def test_processes_are_chosen_by_pid_name_label_and_time(archive):
    def pids(**selection):
        return [process.pid for process in archive.processes(**selection)]

    assert pids() == [4242, 7]
    assert pids(pid=7) == pids(comm="^load") == pids(since=WALL + timedelta(seconds=30)) == [7]
    assert pids(labels={"rank": "0"}) == pids(until=START_NS + SECOND) == [4242]
    process = archive.processes()[0]
    assert (process.started, process.ended) == (WALL, WALL + timedelta(seconds=10))


def test_a_window_cuts_spans_in_proportion_but_not_gauges(archive):
    (process,) = archive.processes(comm="train")
    window = (WALL + timedelta(seconds=2.875), START_NS + 4 * SECOND + SECOND // 2)
    samples = process.samples(*window)
    assert len(samples.time_ns) == 32 and set(samples.tid) == {4242, 4243}
    assert all(samples.stacks[number][-1].function == "main" for number in samples.stack)
    assert process.counters(*window).counters["task-clock"].sum() == 1.625 * SECOND
    readings = process.readings(*window)
    assert readings[RESIDENT].value.tolist() == [1 << 30] * 3
    assert readings[ENGINE].value[2] == round(process.readings()[ENGINE].value[4] / 2)
    waits = process.waits(*window)
    assert (waits.span_ns.tolist(), waits.preempted.tolist()) == ([SECOND // 8, SECOND // 4], [False, True])
    assert waits.weight_ns.tolist() == [SECOND // 4, SECOND // 2] and waits.stacks[0][0].function == "futex_wait"
    assert process.python_samples(*window).time_ns.tolist() == [START_NS + n * SECOND + 1 for n in (3, 4)]


def test_a_window_opens_only_the_segments_in_it(archive, monkeypatch):
    (process,) = archive.processes(comm="train")
    opened, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda self, name, *args: opened.append(name[:6]) or read(self, name, *args))
    process.samples(START_NS + 5 * SECOND + 1, START_NS + 6 * SECOND - 1)
    assert opened == ["events", "000006"]


def test_a_window_without_data_gives_empty_arrays(archive):
    process = archive.processes()[0]
    assert not len(process.samples(until=1).time_ns) and not len(process.waits(until=1).time_ns)
    assert not process.readings(until=1) and not process.counters(until=1).counters


def test_a_closed_archive_says_so(archive):
    process = archive.processes()[0]
    archive.close()
    for use in (archive.processes, process.samples):
        with pytest.raises(ArchiveError, match="is closed"):
            use()


@pytest.mark.parametrize("moment", ["-10m", 1.5])
def test_a_time_of_another_type_is_refused(archive, moment):
    with pytest.raises(TypeError, match="datetime"):
        archive.processes()[0].samples(moment)


@pytest.mark.parametrize("name", ["missing", "file"])
def test_what_is_no_archive_is_an_archive_error(outside, name):
    with pytest.raises(ArchiveError, match="cannot open the archive"):
        open_archive(outside / name)


def test_the_page_names_every_public_name():
    errors = importlib.import_module("hrrd.errors")
    names = [*hrrd.archive.__all__, *(name for name in vars(errors) if name.endswith("Error"))]
    names += [n for kind in (hrrd.archive.Archive, hrrd.archive.Process) for n in vars(kind) if n[0] != "_"]
    assert all(getattr(hrrd.archive, name) for name in hrrd.archive.__all__)
    assert [name for name in names if f"`{name}" not in PAGE.read_text()] == []


def test_the_pages_example_runs(base, monkeypatch, capsys):
    synthetic.write(base / "hrrd.data", busy(3, everything=True), synthetic.process(comm="train"))
    monkeypatch.chdir(base)
    example = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    exec(example.replace("timedelta(minutes=10)", "timedelta(days=9999)"), {})
    out = capsys.readouterr().out
    assert "function_" in out and "rcs0" in out
