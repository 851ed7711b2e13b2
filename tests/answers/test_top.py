"""`hrrd top` against a real daemon."""

import os
import pty
import re
import select
import sys
import termios

import pytest

from hrrd.analysis.live import HottestFunctions
from hrrd.top.scrape import View
from hrrd.top.screen import render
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


def test_only_the_living_are_shown_and_each_once(tmp_path):
    def series(values):
        return {(("comm", comm), ("pid", pid)): value for (pid, comm), value in values.items()}

    def shown(overflow_s):
        before = {("7", "old"): 1, ("7", "new"): 1, ("8", "dead"): 1, ("other", "[other]"): 1}
        after = before | {("7", "new"): 2, ("8", "dead"): 3, ("other", "[other]"): 1 + overflow_s}
        info = {"hrrd_process_info": series({("7", "new"): 1, ("9", "born"): 1})}
        scrapes = [
            (at, {"hrrd_process_cpu_seconds_total": series(cpu)} | info) for at, cpu in ((0, before), (2, after))
        ]
        title, *lines = render(View("url", scrapes), HottestFunctions(str(tmp_path)), "cpu", 30)
        return title.partition("url  ")[2], [line.split()[:3] for line in lines[4:]]

    living = [["7", "new", "50%"], ["9", "born", "-"]]
    assert shown(0) == ("2 processes using 0.5 CPUs", living)
    assert shown(2) == ("2 processes using 1.5 CPUs", [["other", "[other]", "100%"], *living])
