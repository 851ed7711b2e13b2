"""Runs the shipped image under Docker in the lab, beside a container that uses the test driver's GPU.

It takes some minutes, so it is not among the tests. As root: python -m tests.ship.docker
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import programs
from tests.lab.guest.cards import FIRST, Card
from tests.lab.kernels import prepare
from tests.lab.machine import boot
from tests.ship import supplies
from tests.ship.checks import PERFMON, capabilities, samples_in
from tests.ship.engine import BASE, IMAGE, LOCKED_DOWN, Engine, podman_with_image
from tests.support import IN_GUEST, wait_for

# The engines get Debian 13 as their root. runc cannot work inside a chroot.
START_ENGINES = """
mkdir /run/engines; mount --bind "$1" /run/engines; cd /run/engines
for folder in proc sys dev; do mount --rbind /$folder $folder; done
mkdir -p var/lib/docker var/lib/containerd shared old
for folder in run var/lib/docker var/lib/containerd; do mount -t tmpfs -o size=3g tmpfs $folder; done
mount --bind "$2" shared
pivot_root . old
containerd > /run/log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
exec dockerd --iptables=false --ip6tables=false --bridge=none >> /run/log 2>&1
"""


def prepare_and_boot():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        folder.chmod(0o755)
        programs.build_for_guests(folder)
        with podman_with_image(folder) as podman:
            podman("save", "--multi-image-archive", "-o", folder / "images.tar", IMAGE, BASE)
        command = [sys.executable, "-m", "tests.ship.docker", supplies.engines_root(), folder]
        return boot(prepare("6.12"), command, memory_mib=6144, timeout_s=1500, stdin=subprocess.DEVNULL)


def check_in_guest(root, folder):
    node = Card(FIRST).bind("xe").node()
    Path(node).chmod(0o666)
    engines = subprocess.Popen(["unshare", "--mount", "sh", "-ec", START_ENGINES, "sh", root, folder])
    docker = Engine(["nsenter", "--mount", f"--target={engines.pid}", "docker"], ("--network=none", "--user=4321:4321"))
    wait_for(lambda: Path(f"/proc/{engines.pid}/comm").read_text() == "dockerd\n", "containerd", 200)
    wait_for(lambda: docker("info", check=False).returncode == 0, "Docker", 200)
    docker("load", "-i", "/shared/images.tar", timeout=900)
    mounts = (f"--device={node}", "--volume=/shared/train:/app/train:ro")
    target = docker.start(*mounts, BASE, "sh", "-c", f"exec /app/train 5 100000 5>{node}")
    unhurried = "--env=HRRD_MAX_CPU=200%"  # or under emulation hrrd would stop sampling to keep within its budget
    sidecar = docker.start(*LOCKED_DOWN, "--cap-add=PERFMON", f"--pid=container:{target}", unhurried, IMAGE)

    def explained():
        report = json.loads(
            docker("exec", sidecar, "hrrd", "report", "--gpu-idle", "--json", check=False).stdout or "{}"
        )
        return report.get("jobs") and samples_in(report, "loader", "decode_images") > 150 and report

    try:
        [gpu] = wait_for(explained, "samples and GPU readings", 150)["jobs"][0]["gpus"]
    finally:
        shown = docker("exec", sidecar, "hrrd", "report", "--gpu-idle", check=False)
        print(docker.logs(target), docker.logs(sidecar), shown.stdout, shown.stderr, sep="\n")
    assert capabilities(Path(f"/proc/{docker.inspect(sidecar, '.State.Pid')}/status").read_text()) == PERFMON
    assert (gpu["figure"], gpu["functions"][0]["name"]) == ("process", "decode_images"), gpu
    assert 0.55 < gpu["idle_share"] < 0.7, gpu["idle_share"]
    docker("stop", "--time=60", sidecar)
    assert docker.inspect(sidecar, ".State.ExitCode") == "0", docker.logs(sidecar)
    print(f"Passed: the container's own GPU time shows it {gpu['idle_share']:.1%} idle, in decode_images.")


if __name__ == "__main__":
    sys.exit(check_in_guest(*sys.argv[1:]) if IN_GUEST else prepare_and_boot())
