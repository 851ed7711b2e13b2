"""Prints each check with its result, and counts those that fail."""

import contextlib
import subprocess
import time
import traceback


class Results:
    def __init__(self):
        self.passed = self.failed = 0
        self._started_s = time.monotonic()

    def say(self, text):
        print(f"{time.monotonic() - self._started_s:5.0f} s  {text}", flush=True)

    @contextlib.contextmanager
    def failing_as(self, name):
        """For steps that later checks depend on. If one fails, the rest of the block is not run."""
        try:
            yield
        except (AssertionError, LookupError, ValueError, subprocess.TimeoutExpired):
            self.failed += 1
            self.say(f"FAILED  {name}\n{traceback.format_exc(limit=-2)[-4000:]}")

    def check(self, name, function, *arguments):
        """The function asserts, and may give a remark on what it saw."""
        with self.failing_as(name):
            remark = function(*arguments)
            self.passed += 1
            self.say(f"passed  {name}{f': {remark}' if remark else ''}")
