"""Runs tests in a guest."""

import os
import subprocess
import sys
import tempfile

from tests import programs
from tests.lab.kernels import prepare
from tests.lab.machine import boot

GUEST_TIMEOUT_S = 840
_PYTEST = [sys.executable, "-m", "pytest", "-p", "timeout", "-v", "--color=no", "--tb=short", "--durations=12"]
_ENVIRONMENT = {"CI": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # or pytest would compile all of Hypothesis anew
_ALSO_ON_THE_HOST = ("capture/test_accuracy", "capture/test_lifecycle", "daemon/test_doctor", "daemon/test_endings")
_FILES = ["tests/lab/guest", *(f"tests/{name}.py" for name in _ALSO_ON_THE_HOST)]
# On 6.1 the strategy `auto` is the fallback, so the cases that force it would only repeat the others.
_SUITES = {
    "6.1": [*_FILES, "-m", "(guest_only or guest) and not one_kernel", "-k", "not fallback"],
    "6.12": [*_FILES, "-k", "not fallback", "-m", "guest_only or both_kernels"],
}


def run_tests(version):
    """The guest's output is passed on. CI is set there, so that a test which would skip fails."""
    arguments = _SUITES[version]
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        programs.build_for_guests(folder)
        options = {"environment": {**_ENVIRONMENT, "HRRD_TEST_PROGRAMS": folder}, "stdin": subprocess.DEVNULL}
        return boot(prepare(version), [*_PYTEST, *arguments], timeout_s=GUEST_TIMEOUT_S, **options)
