"""`hrrd record` as a user meets it."""

import os
import pty
import signal
import subprocess

import pytest

from tests.running import archived_samples, record
from tests.support import HRRD, NOBODY, as_user, hrrd, report, wait_for

pytestmark = pytest.mark.usefixtures("may_count_kernel")


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["--", "no-such-program"], 1, "cannot run 'no-such-program': No such file"),
        (["--", "/etc/passwd"], 1, "Permission denied"),
        (["-p", 2**22 + 1], 1, "there is no process"),
        (["-e", "cycels", "--", "true"], 2, "did you mean cycles?"),
        (["-o", "/proc/nowhere", "--", "touch", "ran"], 1, "Capture disabled: /proc/nowhere"),
        (["-o", "/etc/passwd/below", "--", "touch", "ran"], 1, "Not a directory"),
        (["-F", 10**7, "--", "true"], 2, "perf_event_max_sample_rate"),
        (["-F", 0, "--", "true"], 2, "above 0"),
        (["-d", "soon", "-p", 1], 2, "not a duration"),
        ([], 2, "give either a command"),
    ],
)
def test_a_mistake_gives_one_clear_line(tmp_path, args, code, message):
    done = hrrd("record", *args, cwd=tmp_path, check=False)
    assert done.returncode == code
    [line] = done.stderr.splitlines()
    assert message in line
    assert not list(tmp_path.glob("ran")) and not list(tmp_path.glob("*/pid-*"))


def test_refusals_of_an_ordinary_user(shared_path, workload, spawn):
    target = spawn(workload, "obey", ready=True)
    (shared_path / "closed").mkdir(0o755)
    for args, message in (
        (["-o", shared_path / "closed", "--", "true"], "Permission denied"),
        (["-o", shared_path / "out", "-p", target.pid], "belongs to another user"),
    ):
        done = hrrd("record", *args, prefix=as_user(NOBODY), check=False)
        assert done.returncode == 1
        assert [message in line for line in done.stderr.splitlines()] == [True]


@pytest.mark.parametrize(
    ("script", "code", "end"), [("exit 7", 7, {"exit_code": 7}), ("kill -9 $$", 137, {"signal": 9})]
)
def test_it_exits_as_its_command_did(tmp_path, script, code, end):
    assert hrrd("record", "-o", tmp_path, "--", "sh", "-c", script, check=False).returncode == code
    assert end.items() <= report(tmp_path)["processes"][0]["end"].items()


def test_the_command_runs_as_it_would_without_us(tmp_path):
    script = "cat; env | sort; ulimit -n; grep ^Sig[BI] /proc/self/status; ls /proc/self/fd"
    options = {
        "input": "from stdin\n",
        "env": {"PATH": os.environ["PATH"], "PYTHONPATH": os.environ.get("PYTHONPATH", "")},
    }
    prefix = ["prlimit", "--nofile=1000:"]
    alone = subprocess.run([*prefix, "sh", "-c", script], capture_output=True, text=True, check=True, **options)
    assert hrrd("record", "-o", tmp_path, "--", "sh", "-c", script, prefix=prefix, **options).stdout == alone.stdout


def test_ctrl_c_leaves_a_whole_archive(tmp_path, workload, spawn):
    terminal, line = pty.openpty()
    command = [
        "env",
        "--default-signal=INT",
        "setsid",
        "--ctty",
        *HRRD,
        "record",
        "-o",
        tmp_path,
        "--",
        workload,
        "forever",
    ]
    recorder = spawn(*command, stdin=line, ready=True)
    wait_for(lambda: archived_samples(tmp_path, None), "samples")
    os.write(terminal, b"\x03")
    assert recorder.wait(60) == 130
    [process] = report(tmp_path)["processes"]
    assert process["complete"] and process["end"]["signal"] == signal.SIGINT
    assert process["functions"][0]["name"] == "hot"
    os.close(terminal)
    os.close(line)


def test_a_signal_to_the_recorder_is_passed_on(tmp_path, workload, spawn):
    recorder = spawn(*HRRD, "record", "-o", tmp_path, "--", workload, "forever", ready=True)
    recorder.terminate()
    assert recorder.wait(60) == 128 + signal.SIGTERM
    assert report(tmp_path)["processes"][0]["complete"]


def test_the_suggested_command_shows_this_run_and_keeps_the_last(tmp_path, workload):
    hrrd("record", "--", "true", cwd=tmp_path)
    summary, hint = hrrd("record", "--", workload, "spin", cwd=tmp_path).stderr.splitlines()[-2:]
    assert "1 process" in summary and "hrrd.data" in summary
    shown = subprocess.run(
        hint.partition("Next: ")[2], shell=True, cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert shown.stdout.startswith("workload  pid") and " hot " in shown.stdout
    assert [p["comm"] for p in report(tmp_path / "hrrd.data")["processes"]] == ["true", "workload"]


def test_a_name_stays_text(tmp_path, workload):
    name = b"\x1b[2J\xff\n../x"
    [process], _ = record(tmp_path, "--", workload, "spin", 50, env={**os.environb, b"WORKLOAD_NAME": name})
    assert process["comm"] == "\x1b[2J\\xff\n../x"
    for command in (["report"], ["archive", "ls"]):
        assert r"\x1b[2J\xff\n../x" in hrrd(*command, tmp_path / "out").stdout


def test_the_command_line_is_stored_only_when_asked_for(tmp_path, workload):
    environment = {**os.environ, "TOKEN": "hunter2", "RANK": "3"}
    [process], _ = record(tmp_path / "a", "--", workload, "spin", 100, "hunter2", env=environment)
    assert process["labels"]["rank"] == "3" and "hunter2" not in str(process)
    assert not list(tmp_path.glob("a/**/*.blob"))
    [process], _ = record(tmp_path / "b", "--command-line", "--", workload, "spin", 100, "a b")
    assert process["command_line"] == f"{workload} spin 100 'a b'"
