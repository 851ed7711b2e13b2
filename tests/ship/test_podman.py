"""The shipped image and seccomp profile, under Podman."""

import json
import shutil
from pathlib import Path

import pytest

from tests.gpu import nvml
from tests.gpu.trees import Host
from tests.ship.checks import ALL_USERS, FETCH, METRICS, PERFMON, PYTHON_JOB, capabilities, samples_in, series
from tests.ship.engine import BASE, IMAGE, LOCKED_DOWN, SECCOMP, podman_with_image
from tests.ship.supplies import run
from tests.support import hrrd, report, require_program, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
PROFILED = (*LOCKED_DOWN, "--security-opt", f"seccomp={SECCOMP}")
USER = "4321:4321"  # in nobody's /etc/passwd


@pytest.fixture(scope="module")
def built(debian_tools, tmp_path_factory):
    for program in ("podman", "runc"):
        require_program(program)
    with podman_with_image(tmp_path_factory.mktemp("podman")) as podman:
        yield podman


@pytest.fixture
def podman(built):
    yield built
    built.remove_containers()


@pytest.fixture
def start_workload(podman, workload, shared_path):
    """Its program is at a path that only its own container has."""

    def start(user=USER):
        shutil.copy(workload, shared_path / "train")
        mount = f"{shared_path}/train:/app/train:ro"
        return podman.start("--user", user, "--volume", mount, BASE, "/app/train", "forever", 2000)

    return start


def serve_beside(podman, target, *options):
    sidecar = podman.start(
        *PROFILED, f"--pid=container:{target}", "--user", USER, *options, IMAGE, "serve", "--comm=train", "-F99"
    )

    def has_captured():
        assert podman.inspect(sidecar, ".State.Status") == "running", podman.logs(sidecar)
        scrape = podman("exec", sidecar, *FETCH, METRICS, check=False).stdout
        return any(s.value > 0.5 for s in series(scrape, "hrrd_process_cpu_seconds_total", pid=1, comm="train"))

    wait_for(has_captured, "the capture")
    return sidecar


def statuses(podman, container):
    """Of the container's first process and its children."""
    pid = podman.inspect(container, ".State.Pid")
    return [Path(f"/proc/{one}/status").read_text() for one in (pid, *run("pgrep", "-P", pid).stdout.split())]


def archive_of(podman, container):
    [volume] = [m for m in json.loads(podman.inspect(container, "json .Mounts")) if m["Destination"] == "/var/lib/hrrd"]
    return Path(volume["Source"])


def test_it_names_the_functions_of_another_container_with_only_perfmon(podman, start_workload, tmp_path):
    target = start_workload()
    sidecar = serve_beside(podman, target, "--cap-add=PERFMON")
    daemon, *workers = statuses(podman, sidecar)
    assert workers and all(capabilities(status) == PERFMON for status in (daemon, *workers))

    def packed_while_running():
        packed = tmp_path / "packed"
        packed.write_bytes(podman("exec", sidecar, "hrrd", "archive", "pack", text=False).stdout)
        return samples_in(report(packed), "train", "hot")

    wait_for(packed_while_running, "samples in the packed archive")
    podman("stop", "--time=30", sidecar)
    assert podman.inspect(sidecar, ".State.ExitCode") == "0", podman.logs(sidecar)
    hrrd("archive", "verify", archive := archive_of(podman, sidecar))
    [process] = (summary := report(archive))["processes"]
    assert process["complete"] and samples_in(summary, "train", "hot") > 0.5 * process["samples"] > 10
    assert podman.inspect(target, ".State.Status") == "running"


@pytest.mark.parametrize("added", [(), ("SYS_PTRACE", "DAC_READ_SEARCH")])
def test_another_users_functions_need_the_cross_user_rights(podman, start_workload, added):
    options = [f"--cap-add={name}" for name in ("PERFMON", *added)]
    sidecar = serve_beside(podman, start_workload("0:0"), *options)
    assert all(capabilities(status) == (ALL_USERS if added else PERFMON) for status in statuses(podman, sidecar))
    podman("stop", "--time=30", sidecar)
    summary = report(archive_of(podman, sidecar))
    assert summary["processes"][0]["samples"] > 10
    assert bool(samples_in(summary, "train", "hot")) == bool(added)
    assert added or "CAP_SYS_PTRACE" in json.dumps(summary)


def test_a_sidecar_that_is_given_nvml_finds_the_workloads_share(podman, start_workload, shared_path):
    """The library is mounted as NVIDIA's runtime would, and names the workload by its pid in the shared namespace."""
    nvml.require_no_real_driver()
    (folder := shared_path / "nvidia").mkdir()
    driver = nvml.NvidiaDriver(Host(folder), nvml.build(folder))
    driver.add_process(1, host_pid=4242)
    driver.run_kernel(4242, percent=60)
    run("chmod", "-R", "a+rwX", folder)
    state = (f"--volume={folder}:{folder}", f"--env=NVML_STAND_IN={driver.folder}")
    library = f"--volume={folder}/libnvidia-ml.so.1:/usr/lib/libnvidia-ml.so.1:ro"
    sidecar = serve_beside(podman, start_workload(), "--cap-add=PERFMON", library, *state)

    def own_time():
        scrape = podman("exec", sidecar, *FETCH, METRICS).stdout
        return any(s.value > 1 for s in series(scrape, "hrrd_gpu_process_busy_seconds_total", pid=1, engine_class="sm"))

    wait_for(own_time, "the workload's GPU time")


def test_python_frames_of_another_users_container_are_read_under_the_profile(podman):
    target = podman.start(
        "--entrypoint=sh",
        "--user=0:0",
        BASE,
        "-c",
        'ln -s "$(which python3)" /train; exec /train "$@"',
        "sh",
        "-c",
        PYTHON_JOB,
    )
    sidecar = serve_beside(podman, target, "--cap-add=PERFMON,SYS_PTRACE,DAC_READ_SEARCH")
    podman("stop", "--time=30", sidecar)
    assert samples_in(report(archive_of(podman, sidecar)), "train", "hot") > 10


def test_the_marked_interpreter_raises_what_docker_leaves_only_permitted(podman):
    """Podman makes capabilities ambient by itself, so setpriv takes that away, as Docker would have it."""
    like_docker = ("--entrypoint=setpriv", IMAGE, "--inh-caps=-all", "--ambient-caps=-all")
    options = (*PROFILED, "--cap-add=PERFMON", "--env=LD_LIBRARY_PATH=/nvidia")
    show = ("record", "-q", "-o", "/var/lib/hrrd", "--", "sh", "-c", "cat /proc/$PPID/status; env")
    direct = podman.run(*options, *like_docker, "hrrd", *show)
    assert capabilities(direct.stdout) == PERFMON and "LD_LIBRARY_PATH=/nvidia\n" in direct.stdout
    assert "CAP_PERFMON" not in direct.stderr
    through_shell = podman.run(*options, *like_docker, "sh", "-c", "hrrd doctor", check=False)
    assert "not through a shell" in through_shell.stderr


@pytest.mark.parametrize(
    ("options", "advice"),
    [(PROFILED, "add --cap-add PERFMON"), ((*LOCKED_DOWN, "--cap-add=PERFMON"), "a seccomp filter blocks")],
    ids=["no capability", "no profile"],
)
def test_what_is_missing_is_named_and_the_daemon_runs_on(podman, options, advice):
    container = podman.start(*options, IMAGE)
    wait_for(lambda: "Serving" in podman.logs(container), "the daemon to start")
    assert advice in podman.logs(container) and "Traceback" not in podman.logs(container)
    podman("stop", "--time=30", container)
    assert podman.inspect(container, ".State.ExitCode") == "0"


def test_the_sidecar_command_outlives_failures_and_passes_on_the_stop(podman, start_workload, shared_path):
    (archive := shared_path / "archive").mkdir(0o755)
    options = (f"--pid=container:{start_workload()}", "--user", USER, "--volume", f"{archive}:/var/lib/hrrd")
    sidecar = podman.start(
        *PROFILED, "--cap-add=PERFMON", *options, "--entrypoint=hrrd-sidecar", IMAGE, "serve", "--comm=train"
    )
    wait_for(lambda: "starting again" in podman.logs(sidecar), "hrrd to fail")
    assert "Permission denied" in podman.logs(sidecar)
    archive.chmod(0o777)
    wait_for((archive / "pid-1/active").exists, "the capture")
    assert all(capabilities(status, "CapPrm") == PERFMON for status in statuses(podman, sidecar))
    podman("stop", "--time=30", sidecar)
    assert podman.inspect(sidecar, ".State.ExitCode") == "0", podman.logs(sidecar)
    assert [process["complete"] for process in report(archive)["processes"]] == [True]


def test_the_profile_refuses_what_the_capabilities_could_be_misused_for(podman):
    script = """if True:
        import ctypes, errno, socket
        libc = ctypes.CDLL(None, use_errno=True)
        for call in ("ptrace", "process_vm_writev", "open_by_handle_at", "unshare", "setns", "mount"):
            print(getattr(libc, call)(0, 0, 0, 0, 0, 0), errno.errorcode.get(ctypes.get_errno()))
        print(libc.socket(socket.AF_ALG, socket.SOCK_SEQPACKET, 0), errno.errorcode.get(ctypes.get_errno()))
    """
    answers = podman.run(*PROFILED, "--entrypoint=python3", IMAGE, "-c", script).stdout.splitlines()
    assert answers == ["-1 ENOSYS"] * 7
