"""What the checks do with pods: find them, wait for them, and get archives out of them as the manual says."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.lab.kubernetes.kubectl import Kubectl
from tests.support import hrrd, report


def _containers(status):
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


class Pack(NamedTuple):
    """A file that `hrrd archive pack` wrote, and its report."""

    path: Path
    report: dict

    def processes(self, comm):
        return [process for process in self.report["processes"] if process["comm"] == comm and process["pid"]]

    def verify(self):
        done = hrrd("archive", "verify", self.path, check=False)
        assert done.returncode == 0, done.stdout + done.stderr


class Pod(NamedTuple):
    kubectl: Kubectl
    namespace: str
    name: str

    def state(self):
        return self.kubectl.get("pod", "-n", self.namespace, self.name)

    def containers(self):
        """Their statuses, by name."""
        return {one["name"]: one for one in _containers(self.state()["status"])}

    def container_id(self, name):
        return self.containers()[name]["containerID"].removeprefix("containerd://")

    def wait_until_ready(self):
        def is_ready():
            status = self.state()["status"]
            assert status["phase"] in ("Pending", "Running"), status
            assert not any(one["restartCount"] for one in _containers(status)), status
            return any((one["type"], one["status"]) == ("Ready", "True") for one in status.get("conditions", ()))

        self.kubectl.wait_for(is_ready, f"the readiness of {self.name}")
        return self

    def log(self):
        return self.kubectl("logs", "-n", self.namespace, self.name, "-c", "hrrd", check=False).stdout

    def wait_until_serving(self):
        self.kubectl.wait_for(lambda: "Serving" in self.wait_until_ready().log(), f"hrrd's start in {self.name}")
        return self

    def exec(self, container, *command, **options):
        return self.kubectl("exec", "-n", self.namespace, self.name, "-c", container, "--", *command, **options)

    def pack(self, *arguments):
        """Gives None while the archive holds none of what is asked for."""
        done = self.exec("hrrd", "hrrd", "archive", "pack", *arguments, text=False, check=False)
        if done.returncode:
            assert b"hrrd archive ls" in done.stderr or b"holds no" in done.stderr, done.stderr.decode()
            return None
        with tempfile.NamedTemporaryFile(
            dir=self.kubectl.logs, prefix=f"{self.name}-", suffix=".hrrd", delete=False
        ) as file:
            file.write(done.stdout)
        return Pack(Path(file.name), report(file.name))


def pods_of(kubectl, label, count=1, namespace="default"):
    """The pods that have this label, by name, once there are so many."""

    def names():
        found = sorted(pod["metadata"]["name"] for pod in kubectl.get("pods", "-n", namespace, "-l", label)["items"])
        return len(found) == count and found

    return [Pod(kubectl, namespace, name) for name in kubectl.wait_for(names, f"the pods with {label}")]


def start_job(kubectl, job):
    kubectl.apply(job)
    return pods_of(kubectl, f"job-name={job['metadata']['name']}", job["spec"].get("completions", 1))
