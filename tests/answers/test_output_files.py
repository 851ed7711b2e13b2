"""An export or a pack appears whole or not at all, however its writer ends."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from hrrd.host.new_file import new_file
from tests.archive.helpers import mode

KILLED_AT_THE_FIRST_SEGMENT = """
import os, sys
from hrrd.archive.read import process_reader
from hrrd.cli import main
process_reader.read_segment = lambda *_, **__: os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""


@pytest.mark.parametrize("words", ["export --format folded", "archive pack"])
def test_a_killed_writer_leaves_nothing(job, tmp_path, words):
    command = [sys.executable, "-c", KILLED_AT_THE_FIRST_SEGMENT, *words.split(), job, "-o", tmp_path / "result"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert os.listdir(tmp_path) == []


@pytest.fixture(params=["with O_TMPFILE", "without"])
def path(request, tmp_path, monkeypatch):
    def refusing_open(name, flags, *args, real_open=os.open, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "not on this file system")
        return real_open(name, flags, *args, **options)

    if request.param == "without":
        monkeypatch.setattr(os, "open", refusing_open)
    return tmp_path / "result"


def contents(path):
    return {found.name: found.read_bytes() for found in path.parent.iterdir()}


def test_a_file_is_replaced_only_by_a_whole_one(path):
    for data in (b"first", b"second"):
        with new_file(str(path), replace=True) as file:
            file.write(data)
        assert contents(path) == {"result": data} and mode(path) == 0o600
    with pytest.raises(KeyboardInterrupt), new_file(str(path), replace=True) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert contents(path) == {"result": b"second"}


def test_a_name_that_was_taken_meanwhile_is_left_alone(path):
    with pytest.raises(FileExistsError), new_file(str(path), replace=False):
        path.write_bytes(b"theirs")
    assert contents(path) == {"result": b"theirs"}
