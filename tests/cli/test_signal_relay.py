"""Signals to `hrrd record` and `hrrd watch`, and the processes that a command leaves behind."""

import contextlib
import ctypes
import os
import pty
import re
import resource
import signal
import subprocess
import sys

import pytest

from hrrd.host.procfs import Procfs
from hrrd.host.signals import CATCHABLE, STOPPING
from tests.running import attach
from tests.support import HRRD, hrrd, report, wait_for

pytestmark = pytest.mark.usefixtures("may_count_kernel")

# Prints the number and the sender of each signal, until SIGRTMAX. With `stoppable`, SIGTSTP stops it.
JOB = """
import os, signal, sys
if "own-group" in sys.argv:
    os.setpgid(0, 0)
wanted = signal.valid_signals() - ({signal.SIGTSTP} if "stoppable" in sys.argv else set())
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(os.getpid(), flush=True)
if "kill-0" in sys.argv:
    os.kill(0, signal.SIGTERM)
while (got := signal.sigwaitinfo(wanted)).si_signo != signal.SIGRTMAX:
    print(got.si_signo, got.si_pid, got.si_status, flush=True)
"""
RECORD = ("record",)


class Job:
    """The program above under hrrd, which leads a process group as it would in a shell."""

    def __init__(self, spawn, out, *words, how=RECORD, prefix=(), **options):
        options = options if prefix else {"preexec_fn": os.setpgrp, **options}
        command = [*HRRD, *how, "-q", "-o", out, "--", sys.executable, "-c", JOB, *words]
        self.recorder = spawn("env", "--default-signal", *prefix, *command, **options)
        self.pid, self._out = int(self.recorder.stdout.readline()), out

    def next_signal(self):
        """Its number, sender and value."""
        return tuple(map(int, self.recorder.stdout.readline().split()))

    def finish(self):
        """Signals are taken in the order of their numbers, so any that is still on its way would be printed."""
        self.recorder.send_signal(signal.SIGRTMAX)
        assert self.recorder.stdout.read() == "" and self.recorder.wait(60) == 0
        assert report(self._out)["processes"][0]["complete"]


@pytest.fixture
def start(spawn, tmp_path):
    jobs = []
    yield lambda *words, **options: jobs.append(Job(spawn, tmp_path, *words, **options)) or jobs[-1]
    for job in jobs:
        if job.recorder.poll() != 0:
            with contextlib.suppress(ProcessLookupError):
                os.kill(job.pid, signal.SIGKILL)


@pytest.fixture
def terminal():
    """Gives its keyboard, and the options that make hrrd its session's leader."""
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs, "rb") as line:
        yield keyboard, {"prefix": ["setsid", "--ctty"], "stdin": line}


def is_stopped(pid):
    return Procfs().stat(pid).state == "T"


@pytest.mark.parametrize("how", [RECORD, ("watch", "--at", "optind", "--access", "w")], ids=["record", "watch"])
def test_every_signal_is_passed_on_once(start, how):
    job = start(how=how)
    for number in sorted(CATCHABLE - {signal.SIGCHLD, signal.SIGRTMAX}):
        job.recorder.send_signal(number)
        assert job.next_signal()[:2] == (number, job.recorder.pid)
    job.finish()


def test_a_queued_signal_keeps_its_value(start):
    job = start()
    assert ctypes.CDLL(None).sigqueue(job.recorder.pid, signal.SIGRTMIN, ctypes.c_void_p(1234)) == 0
    assert job.next_signal() == (signal.SIGRTMIN, job.recorder.pid, 1234)
    job.finish()


@pytest.mark.parametrize("group", ["same-group", "own-group"])
def test_a_terminals_signals_arrive_once(start, terminal, group):
    keyboard, options = terminal
    job = start(group, **options)
    for key, number in ((b"\x03", signal.SIGINT), (b"\x1c", signal.SIGQUIT), (b"\x1a", signal.SIGTSTP)):
        keyboard.write(key)
        assert job.next_signal()[:2] == (number, 0 if group == "same-group" else job.recorder.pid)
    job.finish()


def test_a_hang_up_that_only_we_are_told_of_is_passed_on(start, terminal):
    keyboard, options = terminal
    job = start(**options)
    keyboard.close()
    assert {job.next_signal()[0], job.next_signal()[0]} == {signal.SIGHUP, signal.SIGCONT}
    job.finish()


def test_what_the_job_sends_to_its_group_is_not_sent_back(start):
    job = start("kill-0")
    assert job.next_signal()[:2] == (signal.SIGTERM, job.pid)
    job.finish()


def test_our_own_cpu_limit_is_not_the_jobs(start):
    job = start()
    resource.prlimit(job.recorder.pid, resource.RLIMIT_CPU, (0, resource.RLIM_INFINITY))
    wait_for(lambda: resource.prlimit(job.recorder.pid, resource.RLIMIT_CPU)[0], "SIGXCPU, which raises the limit")
    job.finish()


def test_hrrd_is_suspended_with_the_job_and_both_go_on(start):
    job = start("stoppable")
    for _ in range(2):
        job.recorder.send_signal(signal.SIGTSTP)
        wait_for(lambda: is_stopped(job.recorder.pid), "hrrd to stop")
        assert is_stopped(job.pid) and os.WSTOPSIG(os.waitpid(job.recorder.pid, os.WUNTRACED)[1]) in STOPPING
        job.recorder.send_signal(signal.SIGCONT)
        assert job.next_signal()[0] == signal.SIGCONT
    job.finish()


def test_hrrd_goes_on_when_the_job_alone_is_stopped(start):
    job = start("stoppable")
    os.kill(job.pid, signal.SIGTSTP)
    wait_for(lambda: is_stopped(job.pid), "the job to stop")
    job.recorder.send_signal(signal.SIGUSR1)
    wait_for(lambda: int(Procfs().status(job.pid)["ShdPnd"], 16), "the signal to be passed on")
    os.kill(job.pid, signal.SIGCONT)
    assert {job.next_signal()[0], job.next_signal()[0]} == {signal.SIGUSR1, signal.SIGCONT}
    job.finish()


def test_the_job_inherits_what_is_blocked_and_ignored(tmp_path):
    prefix = ["env", "--block-signal=USR1,RTMIN", "--ignore-signal=HUP,INT,USR2,CHLD,TSTP"]
    show = ["grep", "^Sig[BI]", "/proc/self/status"]
    alone = subprocess.run([*prefix, *show], capture_output=True, text=True, check=True)
    assert hrrd("record", "-o", tmp_path, "--", *show, prefix=prefix).stdout == alone.stdout


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGALRM, signal.SIGRTMIN + 3])
def test_a_stray_signal_closes_the_archive_of_an_attach(tmp_path, workload, spawn, number):
    target = spawn(workload, "obey", ready=True)
    recorder = attach(spawn, tmp_path, target.pid, prefix=["env", "--ignore-signal=HUP"], stderr=subprocess.PIPE)
    recorder.send_signal(signal.SIGHUP)  # as under nohup
    recorder.send_signal(number)
    assert f"Signal {int(number)} " in recorder.stderr.read() and recorder.wait(60) == 0
    assert report(tmp_path)["processes"][0]["complete"] and target.poll() is None


@pytest.mark.parametrize("script", ["sleep 300 & echo $!", "(setsid sh -c 'sleep 300 & echo $!' &)"])
def test_processes_left_behind_are_named(tmp_path, script):
    """The command waits for the pid to be written, but for no process."""
    script = f"cd {tmp_path}; mkfifo pid; {{ {script}; }} >pid 2>&1 & read pid <pid; echo $pid; exit 3"
    done = hrrd("record", "-q", "-o", tmp_path / "out", "--", "sh", "-c", script, check=False)
    os.kill(pid := int(done.stdout), signal.SIGKILL)
    assert done.returncode == 3 and re.search(rf"no longer recorded: .*\b{pid} \(", done.stderr)
    assert f"record -o {tmp_path}/out -p " in done.stderr


def test_children_that_have_ended_are_not_left_behind(tmp_path):
    done = hrrd("record", "-o", tmp_path, "--", "sh", "-c", "sleep 0.1 & sleep 0.1 & wait")
    assert "3 processes" in done.stderr and "no longer recorded" not in done.stderr
