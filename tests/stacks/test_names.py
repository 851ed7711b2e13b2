"""Right names or honest offsets, whatever has happened to the file."""

import os
import shutil
import struct
import subprocess
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hrrd.host.procfs import Mapping, parse_stat
from hrrd.stacks.client.maps import AddressSpace, MappedFiles
from hrrd.stacks.protocol import FileIdentity, MappedFileRef, NamesRequest, PerfMapOwner
from hrrd.stacks.worker import perfmap
from hrrd.stacks.worker.binaries import Binaries
from hrrd.stacks.worker.main import Naming
from hrrd.stacks.worker.open_files import OpenFileCache
from tests import programs
from tests.running import function, record
from tests.support import hrrd, report, require_program, require_root

pytestmark = pytest.mark.usefixtures("workload")


def top_function(tmp_path, pid):
    hrrd("record", "-o", tmp_path / "out", "-p", pid, "-d", "0.3", "-F", 499)
    [process] = report(tmp_path / "out")["processes"]
    return process["functions"][0]["name"], process


@pytest.mark.parametrize("linker", ["bfd", "lld"])
@pytest.mark.parametrize("kind", ["-pie", "-no-pie", "-shared"])
def test_a_file_offset_is_not_an_address(tmp_path, linker, kind):
    require_program(f"ld.{linker}")
    program = programs.build(tmp_path, f"-fuse-ld={linker}", kind, "-fPIC", name="built")
    if kind == "-shared":
        subprocess.run(["cc", program, "-o", tmp_path / "main"], check=True)
    [process], _ = record(tmp_path, "--", tmp_path / "main" if kind == "-shared" else program, "spin", 150)
    assert (process["functions"][0]["name"], process["functions"][0]["module"]) == ("hot", "built")


def test_a_stripped_function_is_one_offset(tmp_path, workload):
    symbols = subprocess.run(["nm", workload], capture_output=True, text=True, check=True).stdout
    address = int(next(line for line in symbols.splitlines() if line.endswith(" hot")).split()[0], 16)
    subprocess.run(["strip", workload, "-o", tmp_path / "bare"], check=True)
    [process], _ = record(tmp_path, "--", tmp_path / "bare", "spin", 300)
    assert process["functions"][0]["name"] == f"bare+{address:#x}"
    assert process["functions"][0]["self_samples"] > 0.8 * process["samples"]


def test_a_replaced_program_never_lends_its_names(tmp_path, workload, spawn):
    target = spawn(shutil.copy(workload, tmp_path / "program"), "forever", ready=True)
    programs.build(tmp_path, "-Dhot=decoy", name="new").rename(tmp_path / "program")
    assert top_function(tmp_path, target.pid)[0] == "hot"


def test_another_mount_namespace_with_a_decoy_at_the_same_path(tmp_path, workload, spawn):
    require_root()
    (tmp_path / "bin").mkdir()
    programs.build(tmp_path / "bin", "-Dhot=decoy", name="program")
    inside = f"mount -t tmpfs tmpfs bin && cp {workload} bin/program && exec bin/program forever"
    target = spawn("unshare", "--mount", "sh", "-c", inside, ready=True, cwd=tmp_path)
    assert top_function(tmp_path, target.pid)[0] == "hot"


def test_names_outlive_the_binary(tmp_path, workload):
    program = shutil.copy(workload, tmp_path / "program")
    record(tmp_path, "--", program, "spin", 150)
    os.unlink(program)
    assert function(report(tmp_path / "out")["processes"][0], "hot")["self_samples"] > 5


def request_for(path, offsets, seen_wall_ns=None):
    found = os.stat(path)
    identity = FileIdentity(os.fsencode(path), found.st_dev, found.st_ino, seen_wall_ns or time.time_ns())
    return NamesRequest(MappedFileRef(identity, (os.getpid(),), 0, 0), offsets)


def test_a_file_rewritten_in_place_is_not_believed(workload):
    answer, _ = Naming(Binaries(OpenFileCache(0))).answer(request_for(workload, [0x1200], seen_wall_ns=1))
    assert "replaced" in answer.problem and answer.functions == [(0x1200, None)]


@given(
    st.lists(st.tuples(st.integers(-2500, 1000), st.sampled_from([b"\xff" * 8, b"\0" * 8, b"\x7f", b"\1"])), max_size=8)
)
def test_a_malformed_binary_gives_an_answer(workload, session_path, changes):
    data = bytearray(workload.read_bytes())
    for at, new in changes:  # the ends of the file hold its headers and tables
        data[at % len(data) : at % len(data) + len(new)] = new
    (session_path / "odd").write_bytes(data)
    offsets = list(range(0, 0x3000, 0x100))
    answer, _ = Naming(Binaries(OpenFileCache(0))).answer(request_for(session_path / "odd", offsets))
    assert len(answer.functions) == len(offsets)


def test_a_later_mapping_replaces_only_what_it_covers():
    space = AddressSpace(MappedFiles(kernel_names=False), 1)
    space.add(Mapping(0x1000, 0x5000, 0, 1, 1, b"/old"))
    chain = struct.pack("Q", 0x2800)
    assert space.stack(chain).frames[0].module.path == "/old"
    space.add(Mapping(0x2000, 0x3000, 0x100, 1, 2, b"/new (deleted)"))
    places = [space.stack(struct.pack("Q", address)).frames[0] for address in (0x1800, 0x2800, 0x3800, 0x9000)]
    assert [(frame.module.path, frame.offset) for frame in places] == [
        ("/old", 0x800),
        ("/new", 0x900),
        ("/old", 0x2800),
        ("[unknown]", 0),
    ]


@pytest.mark.parametrize("name", [b"a b", b"x) R 1 (", b"../x", b'\n"\\;', b"\xff\xfe"])
def test_a_name_cannot_shift_the_fields_of_stat(name):
    stat = parse_stat(b"41 (" + name + b") S 7" + b" 0" * 15 + b" 3 0 999" + b" 0" * 30)
    assert (stat.parent_pid, stat.thread_count, stat.start_ticks) == (7, 3, 999)


@pytest.mark.parametrize("limit", ["_MAX_INDEX_BYTES", "_MAX_UNREAD_BYTES"])
def test_a_perf_map_that_is_too_long_loses_its_oldest_lines(monkeypatch, spawn, limit):
    monkeypatch.setattr(perfmap, limit, 10_000)
    owner = PerfMapOwner(spawn("cat").pid, time.time_ns())
    lines = ["1000 10 freed", "2000 10 old", *(f"{0x10000 + 16 * n:x} 10 other" for n in range(3000)), "1000 10 new"]
    (path := Path(f"/tmp/perf-{owner.pid}.map")).write_text("\n".join([*lines, ""]))
    names, problem = perfmap.PerfMaps(OpenFileCache(0)).names((owner,), [0x1008, 0x2008])
    path.unlink()
    assert names == ["new", None] and "newest lines" in problem
