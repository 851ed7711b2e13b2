"""hrrd as users get it: installed outside the checkout, with no extras."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT, require, require_program

pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_records_reports_and_exports(tmp_path, workload, source):
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT)
        [package] = tmp_path.glob("hrrd-*-py3-none-any.whl")
    else:
        require((ROOT / ".git").exists() and require_program("git"), "this is not a git clone")
        package = f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "-q", package)
    hrrd = tmp_path / "venv/bin/hrrd"
    run(hrrd, "record", "--", workload, "spin", cwd=tmp_path)
    [process] = json.loads(run(hrrd, "report", "--json", cwd=tmp_path))["processes"]
    assert process["functions"][0]["name"] == "hot" and process["stack_ends"]["complete"]
    assert "<canvas" in run(hrrd, "export", "--format", "html", cwd=tmp_path)
