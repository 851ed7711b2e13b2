"""The checks' only way to the cluster: kubectl, as a user would run it."""

import json
import time

from tests.lab.tools import LabError
from tests.ship.supplies import run

PATIENCE_S = 1200


class Kubectl:
    def __init__(self, programs, config, logs):
        self.config, self.logs = config, logs
        self.node_has_ended = lambda: False
        self._command = [programs / "kubectl", f"--kubeconfig={config}", f"--cache-dir={config.parent}/kubectl"]

    def __call__(self, *arguments, **options):
        return run(*self._command, *arguments, timeout=PATIENCE_S, **options)

    def get(self, *arguments):
        return json.loads(self("get", "--output=json", *arguments).stdout)

    def apply(self, *documents):
        self("apply", "--filename=-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": documents}))

    def wait_for(self, condition, what):
        """Asks seldom, since the guest needs the CPUs, and gives up as soon as the guest is gone."""
        deadline = time.monotonic() + PATIENCE_S
        while not (result := condition()):
            if self.node_has_ended():
                raise LabError(f"the guest ended before {what}")
            assert time.monotonic() < deadline, f"timed out waiting for {what}"
            time.sleep(3)
        return result
