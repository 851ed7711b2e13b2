"""docs/format.md is exact, and version 1 opens for ever.

version-1.hrrd is a stored zip of a base folder as the writer left it, and version-1.json is what was put into it.
Never make them again: a new format version gets files of its own.
"""

import json
import os
import time
import zipfile
from pathlib import Path

import pytest

from hrrd.archive import open_archive
from hrrd.archive.format.body import Table
from tests.archive import plain_reader, synthetic
from tests.archive.helpers import command
from tests.archive.synthetic import busy
from tests.support import ROOT, hrrd

KEPT = Path(__file__).with_name("version-1.hrrd")


def through_the_api(path):
    """In the plain reader's shape."""

    def rows(*columns, counters=None):
        columns = [column if isinstance(column, list) else column.tolist() for column in columns]
        if counters is not None:
            columns.append([{k: int(v[at]) for k, v in counters.items()} for at in range(len(columns[0]))])
        return list(zip(*columns, strict=True))

    def stacks(of):
        return [of.stacks[number] for number in of.stack]

    with open_archive(path) as archive:
        (process,) = archive.processes()
        found = {
            name: rows(s.time_ns, s.tid, s.weight, stacks(s), s.stack_end, counters=s.counters)
            for name, s in (("samples", process.samples()), ("python_samples", process.python_samples()))
        }
        counts, waits = process.counters(), process.waits()
        found["counts"] = rows(counts.time_ns, counts.span_ns, counts.tid, counters=counts.counters)
        found["waits"] = rows(waits.time_ns, waits.span_ns, waits.tid, waits.weight_ns, waits.preempted, stacks(waits))
        readings = process.readings().items()
        found["readings"] = sorted((s, *row) for s, r in readings for row in rows(r.time_ns, r.span_ns, r.value))
        found["notes"] = process.notes()
        assert process.complete
    return json.loads(json.dumps(found))


def plainly(folder):
    return {key: rows for key, rows in plain_reader.read_process(folder).items() if key not in ("head", "snapshots")}


@pytest.fixture
def unpacked(base):
    with zipfile.ZipFile(KEPT) as members:
        members.extractall(base)
    return base / "pid-4242"


def test_the_kept_archive_of_version_1_opens(unpacked):
    expected = json.loads(KEPT.with_suffix(".json").read_text())
    assert through_the_api(KEPT) == through_the_api(unpacked) == plainly(unpacked) == expected
    assert command("archive", "verify", KEPT)[:2] == (0, "1 process checked: all sound\n")
    assert json.loads(command("report", KEPT, "--json").out)["processes"][0]["functions"]
    (unpacked / "manifest.json").unlink()
    assert through_the_api(unpacked) == expected


def test_the_kept_archive_holds_every_table_of_its_release(unpacked):
    records = [record for path in unpacked.rglob("*.bin") for record in plain_reader.records(path.read_bytes())]
    assert {number for record in records for number in record[4]} == set(Table) - {Table.SNAPSHOTS}


def test_a_reader_made_from_the_page_reads_what_is_written_today(base):
    folder = synthetic.write(base, busy(20, 30, everything=True), segment_bytes=9000)
    assert plainly(folder) == through_the_api(folder) and (folder / "segments").exists()


def test_it_reads_a_real_capture_and_the_page_names_all_its_keys(base, workload):
    hrrd("record", "-o", base, "-F", 499, "--", workload, "spin", 100)
    (folder,) = base.glob("pid-*")
    found = plain_reader.read_process(folder)
    head = found.pop("head")
    assert found["samples"] == through_the_api(folder)["samples"] != []
    manifest = json.loads((folder / "manifest.json").read_text())
    keys = {*head, *manifest, *manifest["hrrd"], *(note[1] for note in found["notes"])}
    assert [key for key in keys if f"`{key}`" not in (ROOT / "docs/format.md").read_text()] == []


def test_it_reads_the_snapshots_of_a_sleeping_thread(base, may_count_kernel):
    before_ns = time.monotonic_ns()
    hrrd("record", "-o", base, "--off-cpu", "--", "sleep", 3)
    (folder,) = base.glob("pid-*")
    time_ns, span_ns, tid, state, since_ns, _, signal, stack = plain_reader.read_process(folder)["snapshots"][0]
    assert (f"pid-{tid}", state, signal) == (folder.name, 2, 0)
    assert before_ns < since_ns == time_ns - span_ns < time_ns
    assert any("nanosleep" in (name or "") for name, _, _ in stack)


@pytest.mark.parametrize(("flags", "host"), [((), os.uname().nodename), (("--host-name", " node 7 "), "node 7")])
def test_the_hosts_name_is_stored_and_packed(base, tmp_path, may_count_kernel, flags, host):
    hrrd("record", "-o", base, *flags, "--", "true")
    assert command("archive", "pack", base, "-o", tmp_path / "pack").code == 0
    assert plain_reader.read_process(next(base.glob("pid-*")))["head"]["host"] == host
    for arguments in (("archive", "ls", base), ("report", tmp_path / "pack")):
        assert [process["host"] for process in json.loads(command(*arguments, "--json").out)["processes"]] == [host]


def test_an_archive_without_the_hosts_name_says_so():
    assert json.loads(command("report", KEPT, "--json").out)["processes"][0]["host"] is None
