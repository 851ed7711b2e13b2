"""A daemon prunes and moves folders while others read them. That is never called damage."""

import shutil

import pytest

from hrrd.analysis import selection
from hrrd.archive import open_archive
from hrrd.archive.files.folder import Folder
from hrrd.archive.read import listing, process_reader
from tests.archive import synthetic
from tests.archive.helpers import capture, command, read
from tests.archive.synthetic import SECOND, START_NS, busy

REMARK = "Data of pid 4242 was pruned or moved while it was being read"


def after_first_call(monkeypatch, module, name, change):
    real = getattr(module, name)

    def call(*args, **options):
        monkeypatch.setattr(module, name, real)
        result = real(*args, **options)
        change()
        return result

    monkeypatch.setattr(module, name, call)


def empty(folder):
    with Folder.open(str(folder)) as opened:
        opened.empty()


def reuse_the_pid(folder):
    synthetic.write(folder.parent, busy(1, 10), synthetic.process(start_ticks=200))


@pytest.mark.parametrize("change", [shutil.rmtree, empty, reuse_the_pid])
@pytest.mark.parametrize(
    "words", ["report", "report --json", "dump", "export --format html", "archive pack", "archive verify"]
)
def test_a_folder_that_goes_after_the_listing(base, tmp_path, monkeypatch, words, change):
    capture(base, command_line=b"app\0")
    synthetic.write(base, busy(3, 10), synthetic.process(7, "other"))
    after_first_call(monkeypatch, selection, "find_all_entries", lambda: change(base / "pid-4242"))
    output = ["-o", tmp_path / "result"] if words in ("export --format html", "archive pack") else []
    done = command(*words.split(), base, *output)
    assert done.code == 0 and "Damage" not in done.out + done.err and "left out:" not in done.err
    assert ("all sound" if "verify" in words else REMARK) in done.out + done.err
    assert '"pid": 4242, "' not in done.out.replace('"tid": 4242', "")


def test_a_segment_that_goes_is_a_gap(base, monkeypatch):
    folder = synthetic.write(base, busy(6, 10), segment_bytes=1000)
    victim, everything = sorted(folder.glob("segments/*"))[1], read(base).times
    first_ns, last_ns = map(int, victim.name.split("_")[1:3])
    with open_archive(base) as archive:
        (process,) = archive.processes()
        after_first_call(monkeypatch, process_reader, "read_segment", victim.unlink)
        gaps = [(note.details["start_ns"], note.time_ns) for note in process.notes() if note.kind == "gap"]
        assert gaps == [(first_ns, last_ns)] and not process.problems
        assert 0 < len(process.samples().time_ns) < len(everything)


def test_a_folder_that_goes_during_the_listing_is_not_listed(base, monkeypatch):
    folder = synthetic.write(base, busy(1, 10))
    monkeypatch.setattr(listing, "stated_summary", lambda _: shutil.rmtree(folder))
    with open_archive(base) as archive:
        assert archive.processes() == archive.problems == []


def test_a_capture_that_is_taken_up_again_after_the_listing(base):
    synthetic.write(base, busy(1, 10))
    with open_archive(base) as archive:
        (process,) = archive.processes()
        with synthetic.writing(base, start_ns=START_NS + SECOND) as writer:
            writer.add(next(busy(1, 10, start_ns=START_NS + SECOND)))
            writer.flush()
            assert len(process.samples().time_ns) == 20 and not process.problems
