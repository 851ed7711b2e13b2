"""Archives that are made to hurt their reader, and those of a later format."""

import json
import os
import subprocess
import sys

import pytest

from hrrd.archive import open_archive
from hrrd.archive.format import framing, summary
from hrrd.archive.format.body import Table
from hrrd.archive.format.framing import Kind
from hrrd.errors import NewerFormatError
from hrrd.records import gap
from tests.archive import hostile, synthetic
from tests.archive.helpers import capture, command, read, snapshot
from tests.archive.synthetic import START_NS, busy

MEASURE = """
import contextlib, io, json, re, sys, time
from hrrd.cli import main

found = {}
for name, path in json.loads(sys.argv[1]).items():
    started_s = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        code = main(["archive", "verify", path])
        main(["report", path])
        main(["explain", path])
    peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    found[name] = code, time.process_time() - started_s, peak_kib * 1024 / 1e6
print(json.dumps(found))
"""


@pytest.mark.slow
def test_hostile_archives_are_refused_quickly_within_200_mb(tmp_path):
    paths = {name: str(path) for name, path in hostile.write_all(tmp_path).items()}
    done = subprocess.run(
        [sys.executable, "-c", MEASURE, json.dumps(paths)], capture_output=True, text=True, check=False
    )
    assert not done.returncode, done.stderr
    print(done.stdout)
    for name, (code, cpu_s, peak_mb) in json.loads(done.stdout).items():
        assert (code, cpu_s < 5, peak_mb < 200) == (1, True, True), (name, cpu_s, peak_mb)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("huge length", "damaged bytes"),
        ("huge table", "more than the format allows"),
        ("huge id", "id is out of range"),
        ("lying bomb", "stated length"),
        ("deep JSON", "nested too deeply"),
        ("cyclic stack", "caller does not come before it"),
    ],
)
def test_a_malformed_record_is_named_and_repair_removes_it(base, folder, name, words):
    (folder / "events.bin").write_bytes(hostile.EVENTS[name]())
    assert words in command("archive", "verify", base).out
    assert command("archive", "repair", base).code == command("archive", "verify", base).code == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_no_odd_value_crashes_a_command(base, folder, tmp_path):
    (batch,) = busy(1, 1, threads=1, stacks=1, depth=0, everything=True)
    batch.notes = [gap(START_NS, START_NS + 1, "a reason")]
    synthetic.write(base, [batch], synthetic.process(labels={"rank": "0"}))
    events, manifest = (folder / "events.bin").read_bytes(), json.loads((folder / "manifest.json").read_text())
    cases = [(odd, "") for odd in hostile.variants(events)]
    cases += [(events, json.dumps(odd)) for odd in hostile.with_one_odd_value(manifest)]
    assert len(cases) > 1000
    for case in cases[:: 1 if os.environ.get("HRRD_EXHAUSTIVE") else 7]:
        (folder / "events.bin").write_bytes(case[0])
        (folder / "manifest.json").write_text(case[1])
        (tmp_path / "packed").unlink(missing_ok=True)
        for args in (
            ["archive", "ls"],
            ["report"],
            ["report", "--details"],
            ["explain"],
            ["archive", "pack", "-o", tmp_path / "packed"],
            ["archive", "repair"],
        ):
            assert command(*args, base).code in (0, 1)


def test_a_newer_format_says_so_and_is_never_changed(base, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(framing, "FORMAT_VERSION", 2)
        patch.setattr(summary, "FORMAT_VERSION", 2)
        synthetic.write(base, busy(1, 10))
    for _ in ("with its manifest", "without"):
        before = snapshot(base)
        for args in (["report"], ["archive", "ls"], ["archive", "verify"], ["archive", "repair"]):
            done = command(*args, base)
            assert done.code == 1 and "format version 2" in done.err and "upgrade hrrd" in done.err
        command("archive", "prune", base, "--max-size", 0)
        with open_archive(folder) as archive, pytest.raises(NewerFormatError):
            archive.processes()
        assert snapshot(base) == before
        (folder / "manifest.json").unlink(missing_ok=True)
    assert not capture(base) and read(base).complete and (base / "pid-4242.prev-1/events.bin").exists()


def test_additions_within_the_version_are_passed_over(base, folder):
    (folder / "events.bin").write_bytes(
        hostile.file_of(
            hostile.record(Kind.HEAD, {**hostile.HEAD_JSON, "new": 1}),
            hostile.stored(0xE0FF, b"a new kind of record"),
            hostile.record(Kind.DEFINITIONS, {"threads": [[1, 5, "t", "a new field"]], "new": []}),
            hostile.record(Kind.DATA, tables={Table.SAMPLES: [[0], [1], [0], [1], [9]], 99: [[1]]}),
            hostile.record(Kind.NOTES, {"notes": [[1, "new", {}], [1, "end", {"reason": "new"}]]}),
        )
    )
    assert read(base) == ([1], True, [], []) and command("report", base).code == 0
