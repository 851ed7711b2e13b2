"""Runs the shipped sidecar and DaemonSet under a real kubelet and containerd in the lab, and checks what they record.

It is too slow to be among the tests. Run it as root, from the top of the clone.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.lab import kernels
from tests.lab.kubernetes import supplies
from tests.lab.kubernetes.cluster import cluster
from tests.lab.kubernetes.results import Results
from tests.lab.kubernetes.scenarios import SCENARIOS, run_scenario
from tests.lab.tools import SEARCH_PATH, LabError


def missing_requirement():
    if os.geteuid() != 0:
        return "building the images and the node's root filesystem needs root"
    if missing := [name for name in supplies.PROGRAMS if not shutil.which(name, path=SEARCH_PATH)]:
        return f"the cluster needs {', '.join(missing)}; docs/lab.md says where they come from"
    return kernels.missing_requirement()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab.kubernetes", description=__doc__)
    parser.add_argument("--only", choices=SCENARIOS, help="default: all")
    parser.add_argument("--keep", action="store_true", help="keep the logs and the packs even if all checks pass")
    args = parser.parse_args()
    if problem := missing_requirement():
        sys.exit(problem)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cluster is stopped then too
    results, logs = Results(), Path(tempfile.mkdtemp(prefix="hrrd-kubernetes-logs-"))
    results.say(f"Building the images and starting the cluster. Logs and packs go to {logs}")
    try:
        with tempfile.TemporaryDirectory(prefix="hrrd-") as scratch, cluster(Path(scratch), logs) as kubectl:
            versions = kubectl.get("nodes")["items"][0]["status"]["nodeInfo"]
            results.say(
                "Kubernetes {kubeletVersion}, {containerRuntimeVersion}, Linux {kernelVersion}".format(**versions)
            )
            for name in [args.only] if args.only else SCENARIOS:
                run_scenario(name, kubectl, results)
    except LabError as error:
        sys.exit(str(error))
    results.say(f"{results.passed} passed, {results.failed} failed")
    if not (results.failed or args.keep):
        shutil.rmtree(logs)
    return int(results.failed > 0)


if __name__ == "__main__":
    sys.exit(main())
