"""What the machine refuses is told in one line, with an exit code that is not 0."""

import shlex
import subprocess
import sys

import pytest
import zstandard

from hrrd.archive.format import body
from hrrd.cli import main, report
from tests.archive import synthetic
from tests.archive.helpers import command, snapshot
from tests.support import HRRD

CLOSED = "hrrd: cannot write to standard output, as it is closed\n"


def shell(words, after="", before=""):
    line = f"{before} exec {shlex.join([*HRRD, *map(str, words)])} {after}"
    return subprocess.run(["sh", "-c", line], capture_output=True)


@pytest.mark.parametrize(
    "words",
    [
        *("report", "report --json", "report --help", "dump", "archive ls", "archive verify", "archive pack"),
        *(f"export --format {name}" for name in ("html", "folded", "pprof", "perfetto", "parquet")),
    ],
)
def test_a_closed_output(job, monkeypatch, capsys, words):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        assert main([*words.split(), str(job)]) == 1
    assert capsys.readouterr().err == CLOSED


@pytest.mark.parametrize(("redirection", "line"), [(">&-", CLOSED), (">/dev/full", "hrrd: No space left on device\n")])
def test_python_adds_nothing_as_it_exits(job, redirection, line):
    done = shell(["archive", "ls", job], redirection)
    assert (done.returncode, done.stderr.decode()) == (1, line)


def test_closed_streams_harm_no_command_that_does_not_need_them(job, tmp_path):
    assert shell(["archive", "pack", job, "-o", tmp_path / "packed"], ">&- <&-").returncode == 0
    streamed = shell(["archive", "pack", job], "2>&-")
    assert streamed.returncode == 0 and streamed.stdout[-22:].startswith(b"PK\5\6")  # no message follows the zip file


@pytest.mark.parametrize(("words", "limit_mib"), [("report", 40), ("export --format parquet", 220)])
def test_too_little_address_space(job, words, limit_mib):
    done = shell([*words.split(), job], before=f"ulimit -v {limit_mib << 10};")
    (line,) = done.stderr.decode().splitlines()
    assert done.returncode == 1 and line.startswith("hrrd: out of memory") and "ulimit -v" in line


@pytest.mark.parametrize(
    ("error", "start"),
    [
        (MemoryError(), "hrrd: out of memory"),
        (OSError(12, "Cannot allocate memory"), "hrrd: out of memory"),
        (RuntimeError("can't start new thread"), "hrrd: cannot start a thread"),
        (ImportError("\nAdvice.\n\nOriginal error was: libm.so: gone\n"), "hrrd: cannot load a library: libm.so: gone"),
    ],
)
def test_each_refusal_has_its_line(monkeypatch, error, start):
    def run(_):
        raise error

    monkeypatch.setattr(report, "run", run)
    done = command("report")
    assert done.code == 1 and done.err.startswith(start) and done.err.count("\n") == 1


def test_a_fault_of_our_own_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(report, "run", lambda _: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        command("report")


def test_a_record_that_there_is_no_memory_for_is_not_repaired_away(tmp_path, monkeypatch):
    class Starved:
        def stream_reader(self, _):
            raise zstandard.ZstdError("zstd decompress error: Allocation error : not enough memory")

    before = snapshot(folder := synthetic.write(tmp_path, synthetic.busy(2)))
    monkeypatch.setattr(body._per_thread, "decompressor", Starved(), raising=False)
    assert command("archive", "repair", folder).err.startswith("hrrd: out of memory")
    assert snapshot(folder) == before
