"""Which processes `serve` captures."""

import os
import shutil
import signal
import subprocess

import pytest

from hrrd.capture.events.exit_records import has_exit_records
from tests.running import ask, function, unique_name
from tests.support import NOBODY, OTHER_USER, as_user, hrrd, report, require_program, wait_for

PERFMON = pytest.fixture(lambda: as_user(NOBODY, "perfmon"), name="perfmon")


@pytest.mark.slow
def test_cap_perfmon_alone_captures_another_users_real_program(serve, spawn, perfmon, shared_path):
    name = unique_name()
    program = shutil.copy(require_program("xz"), shared_path / name)
    with open("/dev/urandom", "rb") as noise:
        target = spawn(*as_user(OTHER_USER), program, "-T1", stdin=noise, stdout=subprocess.DEVNULL)
    daemon = serve("--comm", name, "--uid", OTHER_USER, "-F", 99, prefix=perfmon)
    daemon.wait_for_samples(target.pid, 30)
    subprocess.run([require_program("promtool"), "check", "metrics"], input=daemon.get(), text=True, check=True)
    assert daemon.value("hrrd_process_resident_bytes", pid=target.pid, comm=name) > 10 << 20
    [live] = wait_for(lambda: [p for p in report(daemon.out)["processes"] if p["samples"]], "samples on disk")
    assert live["running"] and live["uid"] == OTHER_USER
    [process] = daemon.finish()
    assert process["complete"] and "context-switches" in process["counters"] and target.poll() is None
    # A kernel that hides the mappings of an older process leaves it without names, and that must be said.
    is_named = "lzma" in process["functions"][0]["module"]
    assert is_named != any(source["source"] == "mappings" for source in process["sources"])


@pytest.mark.slow
def test_rules_are_applied_again_after_a_change_of_name(serve, named):
    wanted = unique_name()
    target, daemon = named("rename"), serve("--comm", wanted, "-F", 99)
    for name, is_captured in ((wanted, True), ("other", False), (wanted, True)):
        target.stdin.write(f"{name}\n")
        wait_for(lambda is_captured=is_captured: daemon.is_capturing(target.pid) == is_captured, f"the name {name}")
    [process] = daemon.finish()
    assert process["complete"] and len(process["gaps"]) == 1


def test_odd_names_stay_text(serve, named):
    names = [b"a b", b"x) R 1 (", b'\n"\\;../\xff']
    texts = {
        named("forever", 9000, env={b"WORKLOAD_NAME": name}).pid: name.decode("utf-8", "backslashreplace")
        for name in names
    }
    daemon = serve("--cmdline", f"^{named.path} forever")
    for pid, text in texts.items():
        daemon.wait_for_capture(pid)
        assert daemon.series("hrrd_process_cpu_seconds_total", pid=pid, comm=text)
    subprocess.run([require_program("promtool"), "check", "metrics"], input=daemon.get(), text=True, check=True)
    processes = daemon.finish()
    assert {process["pid"]: process["comm"] for process in processes} == texts
    assert {process["parent_pid"] for process in processes} == {os.getpid()}


class Namespace:
    """A pid namespace with a shell as its first process."""

    def __init__(self, spawn):
        as_user(0)
        self._outer = spawn("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh")
        assert self.run("echo $$") == "1"
        namespaces = f"/proc/{self._outer.pid}/ns"
        self.enter = [
            "nsenter",
            f"--pid={namespaces}/pid_for_children",
            f"--mount={namespaces}/mnt",
            f"--wd={os.getcwd()}",
        ]

    def run(self, line):
        return ask(self._outer, line).strip()

    def start(self, command):
        return int(self.run(f"{command} >/dev/null & echo $!"))

    def stop(self, daemon):
        [pid] = self.run(
            "for p in /proc/[0-9]*; do grep -qa 'hrrd.serv[e]' $p/cmdline && echo ${p#/proc/}; done"
        ).split()
        self.run(f"kill {pid}; echo")
        assert daemon.process.wait(60) == 0
        return report(daemon.out)["processes"]


@pytest.mark.slow
def test_without_rules_it_takes_those_that_stay_busy(serve, spawn, workload):
    inside = Namespace(spawn)
    daemon = serve(prefix=inside.enter)
    calm, busy = inside.start(f"{workload} forever 100000"), inside.start(f"{workload} forever")
    daemon.wait_for_samples(busy, 3)
    [process] = inside.stop(daemon)
    assert process["pid"] == busy != calm and process["functions"][0]["name"] == "hot"


@pytest.mark.slow
def test_a_pid_that_is_reused_within_one_poll_gives_two_records(serve, spawn, workload, named):
    inside = Namespace(spawn)
    daemon = serve("--comm", f"workload|{named.name}", "-F", 99, prefix=inside.enter)
    pid = inside.start(f"{workload} forever")
    daemon.wait_for_samples(pid)
    reuse = f"kill -9 {pid}; wait {pid} 2>/dev/null; echo {pid - 1} > /proc/sys/kernel/ns_last_pid"
    assert inside.start(f"{reuse}; {named.path} alternate 60000") == pid
    wait_for(lambda: (daemon.value("hrrd_process_samples_total", pid=pid, comm=named.name) or 0) > 10, "the second")
    first, second = inside.stop(daemon)
    assert (first["pid"], first["comm"], second["pid"], second["comm"]) == (pid, "workload", pid, named.name)
    assert function(first, "computing")["total_samples"] == 0 == function(second, "hot")["total_samples"]
    assert first["complete"] and second["complete"]


def test_short_children_are_rolled_up_with_all_their_time(serve, named, stolen_ns):
    parent = named("forks", 100, 4)
    daemon = serve("--comm", named.name)
    truth = int(ask(parent).split('"task-clock": ')[1].split(",")[0])
    wait_for(lambda: (daemon.value("hrrd_process_children_cpu_seconds_total") or 0) > 0.39, "the children's time")
    process, *_, children = sorted(daemon.finish(), key=lambda p: (-p["pid"], p["counters"].get("task-clock", 0)))
    assert (process["pid"], children["rolled_up"]) == (parent.pid, 100 if has_exit_records() else 0)
    assert 400e6 < children["counters"]["task-clock"] <= 1.02 * truth + stolen_ns()
    assert children["unsampled_ns"] > 300e6
    assert len(list(daemon.out.glob("pid-*"))) == 1


@pytest.mark.slow
def test_the_cap_is_counted_and_said_once_and_room_is_reused(serve, named):
    targets = [named("obey") for _ in range(4)]
    daemon = serve("--comm", named.name, "--max-captures", 2)
    assert (daemon.value("hrrd_waiting_processes"), daemon.value("hrrd_skipped_processes_total")) == (2, 2)
    for target in targets[:2]:
        target.communicate()
    for target in targets[2:]:
        daemon.wait_for_capture(target.pid)
    assert len(daemon.finish()) == 4 and daemon.log.count("max_captures") == 1


@pytest.mark.slow
def test_labels_follow_a_move_and_pods_get_their_names(serve, named, cgroup, shared_path):
    uid = "0a1b2c3d-1111-2222-3333-" + os.urandom(6).hex()
    (shared_path / f"logs/research_trainer-0_{uid}").mkdir(parents=True)
    pod = cgroup(f"kubepods-burstable-pod{uid.replace('-', '_')}.slice")
    target = named("forever", 9000)
    daemon = serve("--pid", target.pid, "--pod-logs", shared_path / "logs")
    daemon.wait_for_capture(target.pid)
    pod.take(target.pid)
    daemon.signal(signal.SIGHUP, "Reloaded")  # rather than wait half a minute for the routine look
    wait_for(lambda: daemon.series("hrrd_workload_cpu_seconds_total", pod="trainer-0", namespace="research"), "the pod")
    daemon.stop()
    assert "pod=trainer-0" in hrrd("archive", "ls", daemon.out).stdout
