"""The shipped installer and unit, under systemd. The tests share one host, and follow its life in order."""

import json
import shutil

import pytest

from tests.ship.checks import ALL_USERS, FETCH, METRICS, PERFMON, PYTHON_JOB, capabilities, samples_in, series
from tests.ship.nspawn import CLONE, PARANOID, booted
from tests.support import require_program, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
CONFIG, UNIT = "/etc/hrrd/hrrd.toml", "/etc/systemd/system/hrrd.service"
SYSCTL, DROP_IN = "/etc/sysctl.d/60-hrrd.conf", f"{UNIT}.d/all-users.conf"
# Where a tighter sandbox would hide them, and where only their owner may look.
PROGRAMS = {"in-home": "/home/user", "in-tmp": "/tmp", "private": "/home/private"}


@pytest.fixture(scope="module")
def host(debian_tools, tmp_path_factory, workload):
    require_program("systemd-nspawn")
    with booted(tmp_path_factory.mktemp("systemd")) as host:
        host.install(answers="y\nn\n")  # yes to the sysctl, no to the drop-in
        shutil.copy(workload, host.path("/root/workload"))
        for name, folder in PROGRAMS.items():
            host.run("install", "-D", "/root/workload", f"{folder}/{name}")
        host.run("install", "-d", "-m", "700", "-o", "nobody", PROGRAMS["private"])
        for name, folder in PROGRAMS.items():
            host.run("systemd-run", "-u", name, "-p", "User=nobody", f"{folder}/{name}", "forever", 8000)
        yield host


def configure(host, *names):
    host.path(CONFIG).write_text("".join(f'[[include]]\ncomm = "^{name}$"\nfrequency = 99\n' for name in names))
    host.run("systemctl", "reload", "hrrd")


def cpu_seconds(host, comm):
    scrape = host.out(*FETCH, METRICS, check=False)
    return sum(sample.value for sample in series(scrape, "hrrd_process_cpu_seconds_total", comm=comm))


def report(host, comm):
    done = host.run("hrrd", "report", "--json", "--pid", host.unit("MainPID", comm), check=False)
    return json.loads(done.stdout or '{"processes": []}')


def wait_for_names(host, comm, more_than=0):
    wait_for(lambda: samples_in(report(host, comm), comm, "hot") > more_than, f"named samples of {comm}")


def held(host):
    """Every set of capabilities of every process of the unit."""
    pids = host.out("cat", f"/sys/fs/cgroup{host.unit('ControlGroup')}/cgroup.procs").split()
    statuses = [host.out("cat", f"/proc/{pid}/status") for pid in pids]
    return {frozenset(capabilities(s, which)) for s in statuses for which in ("CapEff", "CapPrm", "CapBnd", "CapAmb")}


def test_it_is_installed_as_answered(host):
    assert (host.unit("ActiveState"), host.unit("UnitFileState")) == ("active", "enabled")
    assert host.out("cat", PARANOID) == "2" and host.path(SYSCTL).exists() and not host.path(DROP_IN).exists()
    assert held(host) == {frozenset(PERFMON)}
    assert host.out("stat", "-c", "%U", f"/proc/{host.unit('MainPID')}/task") == "hrrd"
    assert host.out("stat", "-c", "%U %a", "/var/lib/hrrd") == "hrrd 700"
    assert host.unit("IPAddressAllow") and host.unit("WatchdogUSec") == "1min"


def test_systemd_finds_nothing_wrong(host):
    verdict = host.run("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", UNIT)
    assert verdict.stdout + verdict.stderr == ""
    host.run("systemd-analyze", "security", "--threshold=20", "hrrd")


def test_a_reload_captures_other_units_with_names(host):
    daemon = host.unit("MainPID")
    configure(host, *PROGRAMS)
    for comm in ("in-home", "in-tmp"):
        wait_for_names(host, comm)
        assert cpu_seconds(host, comm) > 0
    [process] = wait_for(lambda: [p for p in report(host, "private")["processes"] if p["samples"]], "samples")
    assert process["labels"]["unit"] == "private.service"
    assert not any(function["name"] == "hot" for function in process["functions"])
    assert host.unit("MainPID") == daemon and held(host) == {frozenset(PERFMON)}


def test_the_examiner_runs_in_the_sandbox_and_pins_a_crash(host):
    host.run("systemd-run", "-u", "doomed", "-p", "User=nobody", "-p", "LimitCORE=0", "/tmp/in-tmp", "forever", 8000)
    wait_for(lambda: report(host, "doomed")["processes"], "its capture")
    pid = host.unit("MainPID", "doomed")
    host.run("systemctl", "kill", "--signal=SEGV", "doomed")
    wait_for(lambda: f"(pid {pid}) crashed with SIGSEGV" in host.journal(), "the finding", 120)
    assert host.path(f"/var/lib/hrrd/pid-{pid}/automatic_pins.json").exists()


def test_once_it_is_enabled_a_user_reads_their_own_job_without_sudo(host):
    def as_user(name, *words):
        return host.run("setpriv", f"--reuid={name}", "--regid=nogroup", "--clear-groups", "hrrd", *words, check=False)

    assert "owner_socket" in as_user("nobody", "report").stderr
    host.path(CONFIG).write_text(f'owner_socket = "/run/hrrd/owners.sock"\n{host.path(CONFIG).read_text()}')
    host.run("systemctl", "reload", "hrrd")
    wait_for(lambda: host.run("test", "-S", "/run/hrrd/owners.sock", check=False).returncode == 0, "the socket")
    assert samples_in(json.loads(as_user("nobody", "report", "--json").stdout), "in-home", "hot") > 0
    assert "no process of yours" in as_user("daemon", "explain").stderr


def test_a_bad_configuration_fails_the_reload_and_changes_nothing(host):
    daemon, good = host.unit("MainPID"), host.path(CONFIG).read_text()
    host.path(CONFIG).write_text("frequncy = 5\n")
    assert host.run("systemctl", "reload", "hrrd", check=False).returncode != 0
    host.path(CONFIG).write_text(good)
    assert "frequncy" in host.journal() and host.unit("MainPID") == daemon and cpu_seconds(host, "in-home") > 0


def test_it_comes_back_after_sigkill_and_feeds_the_watchdog(host):
    daemon, before = host.unit("MainPID"), samples_in(report(host, "in-home"), "in-home", "hot")
    host.path(f"{UNIT}.d").mkdir(exist_ok=True)
    (quick := host.path(f"{UNIT}.d/quick.conf")).write_text("[Service]\nWatchdogSec=10\n")
    host.run("systemctl", "daemon-reload")
    host.run("systemctl", "kill", "--signal=KILL", "hrrd")
    wait_for(lambda: host.unit("MainPID") not in (daemon, "0") and host.unit("ActiveState") == "active", "the restart")
    fed, kept = host.unit("WatchdogTimestampMonotonic"), samples_in(report(host, "in-home"), "in-home", "hot")
    assert kept >= before > 0
    wait_for_names(host, "in-home", more_than=kept)
    wait_for(lambda: host.unit("WatchdogTimestampMonotonic") != fed, "the watchdog to be fed")
    assert host.unit("NRestarts") == "1"
    quick.unlink()


def test_an_upgrade_that_cannot_be_built_leaves_the_daemon_alone(host):
    daemon, releases = host.unit("MainPID"), host.out("ls", "/opt/hrrd/releases")
    done = host.run("env", "PIP_FIND_LINKS=/tmp", f"{CLONE}/systemd/install", "--all-users", check=False)
    assert done.returncode == 1 and "pip could not install hrrd" in done.stderr
    assert (host.unit("MainPID"), host.out("ls", "/opt/hrrd/releases")) == (daemon, releases)
    assert not host.path(DROP_IN).exists()


def test_an_upgrade_that_does_not_start_is_rolled_back(host):
    release, shipped = host.out("readlink", "/opt/hrrd/current"), host.path(f"{CLONE}/systemd/hrrd.service")
    good = shipped.read_text()
    shipped.write_text(good.replace("hrrd serve\n", "hrrd serve --no-such-flag\n"))
    done = host.install("--all-users", "--no-sysctl", check=False)
    shipped.write_text(good)
    assert done.returncode == 1 and "--no-such-flag" in done.stderr and "stays, and is active" in done.stderr
    assert host.out("sh", "-c", "echo /opt/hrrd/releases/*") == host.out("readlink", "/opt/hrrd/current") == release
    assert host.path(UNIT).read_text() == good and held(host) == {frozenset(PERFMON)}
    assert host.out("cat", PARANOID) == "2" and host.path(SYSCTL).exists()


def test_an_upgrade_keeps_the_choices_and_the_drop_in_opens_private_programs(host):
    configuration, version = host.path(CONFIG).read_text(), host.path(f"{CLONE}/hrrd/__init__.py")
    version.write_text(version.read_text().replace('__version__ = "', '__version__ = "9'))
    host.install("--all-users")
    assert host.out("hrrd", "--version").startswith("hrrd 9")
    assert host.path(CONFIG).read_text() == configuration and host.path(SYSCTL).exists()
    assert held(host) == {frozenset(ALL_USERS)}
    wait_for_names(host, "private")


def test_the_drop_in_opens_python_frames(host):
    host.run("ln", "-s", "/usr/bin/python3", "/usr/local/bin/script")
    host.run("systemd-run", "-u", "script", "-p", "User=nobody", "/usr/local/bin/script", "-c", PYTHON_JOB)
    configure(host, *PROGRAMS, "script")
    wait_for_names(host, "script")
    host.run("systemctl", "stop", "script")


def test_it_stops_with_whole_archives(host):
    host.run("systemctl", "stop", "hrrd")
    assert (host.unit("Result"), host.unit("ExecMainStatus")) == ("success", "0")
    assert "Traceback" not in host.journal()
    host.run("hrrd", "archive", "verify")
    assert not list(host.path("/var/lib/hrrd").glob("*/active"))
    assert all(process["complete"] for process in report(host, "in-home")["processes"])


def test_the_sandbox_leaves_what_nvml_needs(host):
    """A ctypes callback, a GPU's kind of device node, and numpy's threads, in the unit's own sandbox."""
    host.path("/probe.py").write_text(
        "import ctypes, numpy, pynvml\n"
        "assert ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 7)() == 7\n"
        "assert (numpy.ones((300, 300)) @ numpy.ones(300))[0] == 300\n"
        "open('/dev/gpu-stand-in', 'r+b').close()\n"
    )
    host.run("mknod", "-m", "666", "/dev/gpu-stand-in", "c", 1, 3)
    probe = "[Service]\nType=oneshot\nRestart=no\nExecStart=\nExecStart=/opt/hrrd/current/bin/python /probe.py\n"
    (drop_in := host.path(f"{UNIT}.d/probe.conf")).write_text(probe)
    host.run("systemctl", "daemon-reload")
    done = host.run("systemctl", "start", "hrrd", check=False)
    drop_in.unlink()
    host.run("systemctl", "daemon-reload")
    assert done.returncode == 0, host.journal()


def test_removal_keeps_only_the_archives_and_an_edited_configuration(host):
    host.run("systemctl", "start", "hrrd")
    for _ in range(2):
        done = host.install("--remove")
    assert f"Kept: /var/lib/hrrd\nKept: {CONFIG}\n" in done.stdout
    left = host.out("find", "/etc", "/opt", "/usr", "-name", "*hrrd*").split()
    assert sorted(left) == ["/etc/hrrd", CONFIG] and host.unit("LoadState") == "not-found"
    assert host.out("cat", PARANOID) == "3"
    assert list(host.path("/var/lib/hrrd").glob("pid-*/events.bin"))
