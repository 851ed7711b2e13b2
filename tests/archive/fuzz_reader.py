"""Fuzzes the reader. It is not part of the test suite; run it from the repository's root:

    pip install atheris
    python -m tests.archive.fuzz_reader /tmp/corpus -max_total_time=300 -rss_limit_mb=4000 -timeout=10

The instrumented process grows by about 16 KB a run, which hrrd alone does not. FUZZ_COMMANDS=1 also runs the commands.
Checksums and compression would stop nearly every mutation, so most inputs are the plain bodies of records,
which the harness frames. The first byte chooses what the rest is.
"""

import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hrrd"]):
    from hrrd.archive.format import body, framing
    from hrrd.archive.format.window import ALL_TIME
    from hrrd.archive.read.reader import open_archive
    from hrrd.archive.tools.pack import write_pack
    from hrrd.errors import ArchiveError
    from tests.archive import fake_hrr, synthetic
    from tests.archive.helpers import command

from tests.archive.synthetic import SECOND, START_NS

BODIES, EVENTS, MANIFEST, PACKED = range(4)
SEPARATOR = b"\xfe\xfe"
KEPT = Path(__file__).with_name("version-1.hrrd")
WORK = Path(tempfile.mkdtemp(dir="/dev/shm"))
FOLDER = synthetic.write(WORK / "base", synthetic.busy(2, 2, stacks=2, depth=3, everything=True))
GOOD = {name: (FOLDER / name).read_bytes() for name in ("events.bin", "manifest.json")}


def framed(data):
    parts = [part for part in data.split(SEPARATOR) if part]
    return framing.whole_file(
        [framing.Packet(0xE000 + p[0] % 5, START_NS, START_NS + 2 * SECOND, 0, len(p) - 1, p[1:]) for p in parts]
    )


def seeds():
    packets = dict.fromkeys(framing.scan(GOOD["events.bin"], 100).packets)
    yield bytes([BODIES]) + SEPARATOR.join(bytes([p.kind & 7]) + body._decompress(p) for p in packets)
    yield bytes([EVENTS]) + GOOD["events.bin"]
    yield bytes([MANIFEST]) + GOOD["manifest.json"]
    yield bytes([PACKED]) + KEPT.read_bytes()
    hrr = fake_hrr.Capture(WORK / "hrr", 1, "")
    hrr.launch(1, b"kernel")
    hrr.copy(2, 3)
    yield bytes([EVENTS]) + (hrr.folder / "events.bin").read_bytes()


def one_input(data):
    kind, rest, path = data[0] % 4 if data else 0, data[1:], WORK / "base"
    if kind == PACKED:
        (path := WORK / "packed").write_bytes(rest)
    else:
        events = {BODIES: framed, EVENTS: bytes, MANIFEST: lambda _: GOOD["events.bin"]}[kind](rest)
        (FOLDER / "events.bin").write_bytes(events)
        (FOLDER / "manifest.json").write_bytes(rest if kind == MANIFEST else b"")
    with contextlib.suppress(ArchiveError), open_archive(path) as archive:
        for process in archive.processes():
            for method in (process.samples, process.waits, process.counters, process.readings):
                method(START_NS + 5 if len(data) % 2 else None)
            list(process.hip_calls())
            write_pack([process._source], ALL_TIME, io.BytesIO())
    if os.environ.get("FUZZ_COMMANDS"):
        for words in (["archive", "ls"], ["report"], ["explain"], ["archive", "repair"]):
            command(*words, path)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
