"""How a process lived, and how it ended."""

import os
import signal

import pytest

from hrrd.archive import open_archive
from hrrd.host.exits import status_by_pidfd
from hrrd.host.syscalls import pidfd_open
from tests.running import ask
from tests.support import NOBODY, OTHER_USER, as_user, hrrd, require, wait_for


def wait_for_end(daemon, pid):
    wait_for(lambda: (daemon.out / f"pid-{pid}/manifest.json").exists(), f"the end of {pid}")


def pidfds_tell_the_status(spawn):
    child = spawn("cat")
    pidfd = pidfd_open(child.pid)
    child.communicate()
    try:
        return status_by_pidfd(pidfd) is not None
    finally:
        os.close(pidfd)


@pytest.mark.guest
def test_the_status_of_another_users_process_is_right_or_unknown(serve, spawn, named):
    scripts = ("read _; exit 3", "read _; kill -TERM $$", "read _")
    targets = [spawn(*as_user(OTHER_USER), "sh", "-c", f"echo ready; {script}; :", ready=True) for script in scripts]
    daemon = serve(*(f"--pid={target.pid}" for target in targets), prefix=as_user(NOBODY, "perfmon"))
    for target in targets:
        wait_for(lambda pid=target.pid: daemon.is_capturing(pid), "the capture")
        target.communicate("\n")
    ends = [process["end"] for process in sorted(daemon.finish(), key=lambda process: process["pid"])]
    known = [{"exit_code": 3}, {"signal": signal.SIGTERM}, {"exit_code": 0}]
    assert ends == [
        {"reason": "exited"} | details for details in (known if pidfds_tell_the_status(spawn) else [{}] * 3)
    ]


@pytest.mark.guest
def test_the_status_of_a_process_that_nobody_collects(serve, spawn):
    target = spawn("sh", "-c", "echo ready; read _; exit 5", ready=True)
    daemon = serve("--pid", target.pid)
    target.stdin.write("\n")
    wait_for_end(daemon, target.pid)
    assert "exited with 5" in hrrd("archive", "ls", daemon.out).stdout


@pytest.mark.guest_only
@pytest.mark.one_kernel
def test_a_process_killed_at_its_cgroups_limit_is_shown_so_with_its_memory(serve, named, spawn, cgroup):
    limited = cgroup(memory_limit=64 << 20)
    # The shell ends a moment after its child, and must not be taken for the victim.
    script = f"{named.path} grow 4 200000; exit 1"
    shell = spawn(*limited.enter, *as_user(OTHER_USER), "sh", "-c", script, ready=True)
    daemon = serve("--pid", shell.pid, prefix=as_user(NOBODY, "perfmon"))
    wait_for(lambda: daemon.series("hrrd_process_resident_bytes", comm=named.name), "the child's capture")
    shell.communicate("\n")
    wait_for_end(daemon, shell.pid)
    ends = {process["comm"]: process["end"] for process in daemon.finish()}
    assert ends[named.name] == {"reason": "exited", "signal": 9, "oom_kill": True} and "oom_kill" not in ends["sh"]
    for command in (["archive", "ls"], ["report"]):
        assert "out of memory" in hrrd(*command, daemon.out, "--comm", named.name).stdout
    with open_archive(daemon.out) as archive:
        readings = {
            series.name: found.value for series, found in archive.processes(comm=named.name)[0].readings().items()
        }
    curve = readings["process_resident"].tolist()
    assert curve == sorted(curve) and curve[0] < 8 << 20 and curve[-1] > 32 << 20
    assert set(readings["cgroup_memory_limit"].tolist()) == {64 << 20}


@pytest.mark.guest_only
@pytest.mark.one_kernel
def test_a_plain_kill_is_not_taken_for_the_out_of_memory_killer(serve, named, cgroup):
    target = named("obey", prefix=cgroup(memory_limit=64 << 20).enter)
    daemon = serve("--pid", target.pid)
    target.kill()
    wait_for_end(daemon, target.pid)
    assert daemon.finish()[0]["end"] == {"reason": "exited", "signal": 9}


def test_the_cgroups_pressure_is_kept(serve, named, cgroup):
    home = cgroup()
    require((home.folders[0] / "cpu.pressure").exists(), "the kernel keeps no pressure figures")
    one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    named("forever", prefix=[*home.enter, *one_cpu])
    target = named("obey", prefix=[*home.enter, *one_cpu])
    daemon = serve("--pid", target.pid)
    ask(target, 300)
    daemon.stop()
    with open_archive(daemon.out) as archive:
        by_labels = {series.labels: found for series, found in archive.processes()[0].readings().items()}
    assert by_labels[("resource", "cpu"), ("kind", "some")].value.sum() > 200e6
