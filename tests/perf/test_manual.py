"""docs/perf-library.md is true: its examples run, and it names the whole API."""

import re
import subprocess
import sys

import pytest

from hrrd import perf
from hrrd.doctor.selftest import CHECKS
from tests.support import NOBODY, ROOT, as_user

PAGE = (ROOT / "docs/perf-library.md").read_text()


def test_the_examples_run_without_privilege(may_count_kernel):
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert len(examples) >= 5
    script = f"for example in {examples!r}: exec(example, {{}})"
    subprocess.run([*(as_user(NOBODY) if may_count_kernel else ()), sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize(("heading", "names"), [("## Public names", perf.__all__), ("## Checking a kernel", CHECKS)])
def test_every_name_is_listed(heading, names):
    assert set(names) <= set(re.findall(r"`([\w.]+)", PAGE.partition(heading)[2]))
