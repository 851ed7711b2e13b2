"""An archive may hold the kernel's addresses as offsets. Nothing that is made from it does."""

import gzip
import re
import shutil
import subprocess
import zipfile

import duckdb
import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from hrrd.archive import open_archive
from hrrd.archive.format import framing
from hrrd.archive.format.body import Load, Table, pack, unpack
from hrrd.archive.format.framing import Kind
from hrrd.records import (
    KERNEL_MODULE,
    Batch,
    Counts,
    Frame,
    Function,
    Module,
    RunState,
    Stack,
    StackSample,
    Thread,
    ThreadSnapshot,
    Wait,
)
from tests.archive import fake_hrr, plain_reader, synthetic
from tests.archive.helpers import command
from tests.archive.synthetic import SECOND, START_NS
from tests.support import report, require_program

TEXT = 0x7FFFFFFF9A400000
SAMPLES = {"copy_page": 12, "clear_page": 6, "[kernel]": 9}


def batches():
    """Two places in one function, one in another, two that no symbol covers and one whose name never came."""
    kernel, thread, main = Module(KERNEL_MODULE), Thread(4242, "app"), synthetic.Stacks()("main").frames
    copy, clear = Function(TEXT + 0x100, "copy_page"), Function(TEXT + 0x200, "clear_page")
    frames = [Frame(kernel, function.offset + at, function) for function, at in [(copy, 1), (copy, 9), (clear, 1)]] * 2
    frames += [Frame(kernel, offset, Function(offset, None)) for offset in (TEXT + 0x300, TEXT + 0x400)]
    stacks = [Stack((frame, *main)) for frame in (*frames, Frame(kernel, TEXT + 0x500))]
    for end_ns in range(START_NS + SECOND, START_NS + 4 * SECOND, SECOND):
        yield Batch(
            samples=[StackSample(end_ns - 100 + n, thread, stack, 10, (10, 0, 0)) for n, stack in enumerate(stacks)],
            counts=[Counts(end_ns, SECOND, thread, 0, 0, (90, 0, 0))],
            waits=[Wait(end_ns - 200, 50, thread, stacks[-2], 50, False)],
            snapshots=[ThreadSnapshot(end_ns, SECOND, thread, stacks[-1], RunState.SLEEPING, 0, False, 0)],
        )


def write(base, **options):
    """Sealed segments, and a current one."""
    folder = synthetic.write(base, batches(), segment_bytes=1000, **options)
    assert list(folder.glob("segments/*.bin"))
    return folder


def without_modules(packet):
    if packet.kind != Kind.DEFINITIONS:
        return packet
    document, tables = unpack(packet, Load())
    document.pop("modules", None)
    columns = {Table(n): [memoryview(column).cast("q").tolist() for column in table] for n, table in tables.items()}
    return pack(Kind.DEFINITIONS, (packet.first_ns, packet.last_ns), Load(), document, columns)


def torn(base):
    events = write(base, finish=False) / "events.bin"
    events.write_bytes(events.read_bytes()[:-5])
    return base


def damaged(base):
    """The first copy of each segment's definitions fails its checksum."""
    for path in write(base).rglob("*.bin"):
        data = path.read_bytes()
        for packet in [p for p in framing.scan(data, 1000).packets if p.kind == Kind.DEFINITIONS][:1]:
            path.write_bytes(data.replace(packet.payload, packet.payload[:-1] + bytes([packet.payload[-1] ^ 1]), 1))
    return base


def modules_lost(base):
    for path in write(base).rglob("*.bin"):
        path.write_bytes(framing.whole_file([*map(without_modules, framing.scan(path.read_bytes(), 1000).packets)]))
    return base


def modules_lost_before_packing(base):
    frame = Frame(Module("[unknown]"), TEXT, Function(TEXT, None))
    synthetic.write(base, [Batch([StackSample(START_NS, Thread(4242, "app"), Stack((frame,)), 1, ())])])
    return base


def inside_hrr(base):
    hrr = fake_hrr.Capture(base, 4242, "boot-1 100\n")
    hrr.synchronise(START_NS)
    hrr.close(START_NS + 1)
    write(base.with_name("ours")).rename(hrr.folder / "hrrd")
    return base


def old_pack(base):
    with zipfile.ZipFile(packed := base.with_suffix(".hrrd"), "w") as file:
        for path in write(base).rglob("*"):
            file.write(path, path.relative_to(base))
    return packed


def whole(base):
    return write(base).parent


def stored_offsets(path):
    """Those in every good record, copies included, read without the code that hides them."""
    if path.is_file():
        shutil.unpack_archive(path, path := path.with_name(f"{path.name}.unpacked"), "zip")
    found = set()
    for file in path.rglob("*.bin"):
        packets = framing.scan(file.read_bytes(), 1000).packets
        for *_, document, tables in plain_reader.records(framing.whole_file(packets)):
            found |= {row[2] for row in [*document.get("functions", []), *tables.get(Table.FRAMES, [])]}
    return found


def self_samples(archive):
    (process,) = report(archive)["processes"]
    return {row["name"]: row["self_samples"] for row in process["functions"] if row["self_samples"]}


@pytest.mark.parametrize(
    "make", [whole, torn, damaged, modules_lost, modules_lost_before_packing, inside_hrr, old_pack]
)
def test_a_pack_holds_none_and_gives_the_same_functions(base, tmp_path, make):
    old, packed = make(base), tmp_path / "packed"
    assert max(stored_offsets(old)) >= TEXT
    assert command("archive", "pack", old, "-o", packed).code == 0
    assert max(stored_offsets(packed)) < 0x2000
    assert report(packed)["processes"][0]["functions"] == report(old)["processes"][0]["functions"]
    with open_archive(packed) as archive:
        (process,) = archive.processes()
        assert len(process.samples().time_ns) and not process.problems
    assert command("archive", "verify", packed).code == (make in (torn, damaged))  # those two stay incomplete


def test_other_modules_keep_their_offsets(base):
    with open_archive(whole(base)) as archive:
        stacks = archive.processes()[0].samples().stacks
    assert {frame[1:] for stack in stacks for frame in stack} == {(KERNEL_MODULE, 0), (synthetic.MODULE.path, 0x1008)}


@pytest.mark.parametrize("make", [whole, modules_lost, old_pack])
def test_no_answer_shows_one(base, tmp_path, make):
    old = make(base)
    questions = [["report", "--all"], ["report", "--json"], ["dump", "--all"], ["dump", "--json"], ["diff", old]]
    answers = [command(*words, old).out.encode() for words in questions]
    for suffix in ("folded", "html", "pftrace", "pprof", "parquet"):
        path = tmp_path / f"a.{suffix}"
        assert command("export", old, "-o", path).code == 0
        as_text = f"select columns(*)::varchar from '{path}'"
        data = str(duckdb.sql(as_text).fetchall()).encode() if suffix == "parquet" else path.read_bytes()
        answers.append(gzip.decompress(data) if suffix == "pprof" else data)
    in_hex, in_decimal, in_varint = b"7fffffff9a4", str(TEXT)[:12].encode(), b"\xf9\xff\xff\xff\x7f"
    for answer in answers:
        assert answer and not any(spelling in answer for spelling in (in_hex, in_decimal, in_varint))


def test_functions_at_one_offset_stay_apart(base, tmp_path):
    command("archive", "pack", whole(base), "-o", packed := tmp_path / "packed")
    assert self_samples(base) == self_samples(packed) == SAMPLES
    for suffix in ("folded", "pftrace", "pprof", "parquet"):
        assert command("export", packed, "-o", tmp_path / f"a.{suffix}").code == 0
    folded = re.findall(r";([^;]+?)(?:_\[k\])? (\d+)$", (tmp_path / "a.folded").read_text(), re.MULTILINE)
    assert {name: int(count) for name, count in folded} == SAMPLES
    assert dict(duckdb.sql(f"select function, count(*) from '{tmp_path}/a.parquet' group by 1").fetchall()) == SAMPLES
    packets = Trace.FromString((tmp_path / "a.pftrace").read_bytes()).packet
    assert {name.str.decode() for p in packets for name in p.interned_data.function_names} >= SAMPLES.keys()
    words = [require_program("go"), "tool", "pprof", "-symbolize=none", "-top", "-sample_index=samples"]
    shown = subprocess.check_output([*words, tmp_path / "a.pprof"], text=True)
    rows = re.findall(r"^ +([1-9]\d*) .*% +(\S+)$", shown, re.MULTILINE)
    assert {name: int(count) for count, name in rows} == SAMPLES
