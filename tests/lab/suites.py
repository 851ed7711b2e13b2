"""Runs tests in a guest."""

import os
import subprocess
import tempfile

from tests import programs
from tests.lab.kernels import prepare
from tests.lab.machine import PYTEST, boot

GUEST_TIMEOUT_S = 840


def run_tests(version, suite):
    """`own` is the tests that only a guest can run, and `shared` those that any machine runs too.

    The guest's output is passed on. CI is set there, so that a test which would skip fails.
    """
    own = "guest_only" if version == "6.12" else "guest_only and not one_kernel"
    arguments = ["tests/lab/guest", "tests/service", "-m", own]
    if suite == "shared":
        arguments = ["tests/capture", "-m", "guest"]
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        programs.build_for_guests(folder)
        options = {"environment": {"CI": "1", "HRRD_TEST_PROGRAMS": folder}, "stdin": subprocess.DEVNULL}
        return boot(prepare(version), [*PYTEST, *arguments], timeout_s=GUEST_TIMEOUT_S, **options)
