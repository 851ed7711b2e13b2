"""`hrrd top` against a real daemon."""

import os
import pty
import re
import select
import sys
import termios

import pytest

from tests.answers.jobs import PYTHON_SCRIPT
from tests.support import HRRD, hrrd, wait_for


@pytest.mark.slow
def test_it_shows_a_process_with_its_hottest_function(serve, named):
    target = named("forever", env={"WORKLOAD_NAME": "a\x1b[2Jb"})
    daemon = serve("--pid", target.pid)
    daemon.wait_for_samples(target.pid, 20)
    text = hrrd("top", daemon.out, "--url", daemon.url, "--count", 1).stdout
    assert re.search(rf"{target.pid} +a\\x1b\[2Jb +[1-9][0-9]+% .*iB .*% hot$", text, re.MULTILINE), text
    assert "GPU" in text.splitlines()[2]


def test_it_shows_a_script_with_its_hottest_python_function(serve, spawn, tmp_path):
    (tmp_path / "pack.py").write_text(PYTHON_SCRIPT)
    target = spawn(sys.executable, tmp_path / "pack.py", 1000)
    daemon = serve("--pid", target.pid)
    daemon.wait_for_samples(target.pid, 30)
    text = hrrd("top", daemon.out, "--url", daemon.url, "--count", 1).stdout
    assert re.search(rf"{target.pid} +python\S* pack.py .*% squeeze$", text, re.MULTILINE), text


def test_on_a_terminal_q_quits_and_restores_it(serve, named, spawn):
    daemon = serve("--pid", (target := named("forever", 3000)).pid)
    ours, theirs = pty.openpty()
    before, seen = termios.tcgetattr(theirs), bytearray()
    top = spawn(*HRRD, "top", "--url", daemon.url, stdin=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm"})

    def has_shown(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return text in seen

    wait_for(lambda: has_shown(b"%d  " % target.pid), "the process")
    os.write(ours, b"q")
    assert top.wait(30) == 0 and has_shown(b"\x1b[?1049l") and termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


def test_without_a_daemon_it_says_so(serve, named):
    daemon = serve("--comm", named.name)
    daemon.stop()
    done = hrrd("top", "--url", daemon.url, check=False)
    assert done.returncode == 1 and "is hrrd serve running" in done.stderr
