"""Names that are not in the binary itself, and binaries that are a burden."""

import functools
import http.server
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from hrrd.analysis.demangle import demangle
from tests import programs
from tests.running import function, record
from tests.support import report, wait_for


def run(*words):
    return subprocess.check_output(list(map(str, words)), text=True)


@pytest.fixture
def split(tmp_path, shapes):
    """A stripped program, and its debug file in a folder that hrrd does not know."""
    (tmp_path / "debug").mkdir()
    run("objcopy", "--only-keep-debug", shapes, tmp_path / "debug/bare.debug")
    run("strip", shapes, "-o", tmp_path / "bare")
    return tmp_path / "bare", tmp_path / "debug/bare.debug"


def hottest(tmp_path, program):
    return record(tmp_path, "--", program, "leaf", 200)[0][0]["functions"][0]["name"]


def test_debuglink(tmp_path, split):
    run("objcopy", f"--add-gnu-debuglink={shutil.copy(split[1], tmp_path)}", split[0])
    assert hottest(tmp_path, split[0]) == "leaf"


def test_mini_debug_info(tmp_path, split):
    run("objcopy", "--strip-debug", split[1], tmp_path / "mini")
    run("xz", tmp_path / "mini")
    run("objcopy", f"--add-section=.gnu_debugdata={tmp_path}/mini.xz", split[0])
    assert hottest(tmp_path, split[0]) == "leaf"


def test_a_folder_of_symbols_gives_names_and_lines_later(tmp_path, split):
    assert hottest(tmp_path, split[0]).startswith("bare+0x")
    split[0].unlink()
    [process] = report(tmp_path / "out", "--symbols", split[1].parent)["processes"]
    [line] = process["functions"][0]["lines"][:1]
    assert process["functions"][0]["name"] == "leaf"
    assert "void leaf" in Path(line["file"]).read_text().splitlines()[line["line"] - 1]


@pytest.mark.slow
def test_debuginfod_is_asked_only_when_told(tmp_path, split):
    build_id = re.search(r"Build ID: (\w+)", run("readelf", "-n", split[0]))[1]
    (served := tmp_path / "www/buildid" / build_id).mkdir(parents=True)
    shutil.copy(split[1], served / "debuginfo")
    hottest(tmp_path, split[0])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = f"ima:enforcing http://127.0.0.1:{server.server_port} ima:ignore"  # as Fedora has it
        environment = {"DEBUGINFOD_URLS": urls, "XDG_CACHE_HOME": str(tmp_path)}
        without, asked = (
            report(tmp_path / "out", *flag, env=environment)["processes"][0] for flag in ([], ["--debuginfod"])
        )
        server.shutdown()
    assert function(without, "leaf")["self_samples"] == 0 < function(asked, "leaf")["self_samples"]


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("_ZN2at6native3addEi", "at::native::add(int)"),
        ("_RNvCs15kBYyAo9fc_7mycrate7example", "mycrate::example"),
        ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
        ("read@@GLIBC_2.2.5", "read"),
        ("_Znonsense", "_Znonsense"),
    ],
)
def test_demangling(stored, shown):
    assert demangle(stored) == shown


def test_a_deleted_program_keeps_its_names(tmp_path, workload, spawn):
    target = spawn(program := shutil.copy(workload, tmp_path / "program"), "forever", ready=True)
    os.unlink(program)
    [process], _ = record(tmp_path, "-p", target.pid, "-d", 0.3)
    assert process["functions"][0]["name"] == "hot"


@pytest.mark.slow
def test_a_filesystem_can_be_unmounted_once_its_program_has_ended(serve, named, small_disk, spawn):
    daemon = serve("--comm", named.name, "-F", 99)
    target = spawn(shutil.copy(named.path, small_disk), "forever", ready=True)
    daemon.wait_for_samples(target.pid, 50)
    target.kill()
    target.wait()
    wait_for(lambda: subprocess.run(["umount", small_disk], capture_output=True).returncode == 0, "umount", 10)
    assert daemon.finish()[0]["functions"][0]["name"] == "hot"


@pytest.mark.slow
def test_a_huge_binary_costs_bounded_memory(serve, shared_path, named, spawn):
    lines = "".join(f".globl f{n}\n.type f{n}, @function\nf{n}: ret\n.size f{n}, 1\n" for n in range(500_000))
    (shared_path / "many.s").write_text(lines + '.section .note.GNU-stack,"",@progbits\n')
    program = programs.build(shared_path, shared_path / "many.s", name=named.name)
    with (shared_path / "padding").open("wb") as padding:
        padding.truncate(400 << 20)
    run("objcopy", f"--add-section=.padding={shared_path}/padding", program)
    daemon, target = serve("--comm", named.name), spawn(program, "forever", ready=True)
    daemon.wait_for_samples(target.pid, 60)
    pids = [daemon.process.pid, *run("pgrep", "-P", daemon.process.pid).split()]
    peaks = [int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) for pid in pids]
    assert len(peaks) == 2 and sum(peaks) < 150 << 10
    assert daemon.finish()[0]["functions"][0]["name"] == "hot"
