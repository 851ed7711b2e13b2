"""No flag, setting, metric, JSON key or public Python name that has been released may go.

released.txt only ever grows. At a release, `HRRD_RELEASE=1 ./test tests/surface` adds the new names to it.
"""

import os
from pathlib import Path

from tests.surface import names

RELEASED = Path(__file__).with_name("released.txt")


def check(kind, present):
    released, present = set(RELEASED.read_text().splitlines()), set(present)
    if os.environ.get("HRRD_RELEASE"):
        released |= present
        RELEASED.write_text("".join(f"{line}\n" for line in sorted(released)))
    promised = {line for line in released if line.startswith(f"{kind}: ")}
    assert promised and sorted(promised - present) == []


def test_flags():
    check("flag", names.flags())


def test_settings_and_extras():
    check("setting", names.settings())


def test_python_names():
    check("python", names.python_names())


def test_metrics_and_routes(serve, named, tmp_path):
    target = named("forever", 3000)
    daemon = serve("--pid", target.pid, "-e", "task-clock,minor-faults")
    check("metric", names.metrics(daemon, target.pid, tmp_path))


def test_json_keys(tmp_path):
    check("json", names.json_keys(tmp_path))
