"""The interpreters to test with, which .ci/install-base installs."""

import functools
import shutil
import subprocess
import sys

import pytest

from tests.support import require

OWN = f"3.{sys.version_info.minor}"
VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14", "3.14t", "3.15")
each_version = pytest.mark.parametrize(
    "version", [pytest.param(each, marks=() if each == OWN else pytest.mark.slow) for each in VERSIONS]
)


def _runs(path):
    return path and subprocess.run([path, "-c", ""], capture_output=True).returncode == 0


@functools.cache
def python(version):
    """Debian's 3.11 is stripped and static, and the others are conda-forge's."""
    names = [f"/opt/hrrd-python{version}/bin/python3", f"/usr/bin/python{version}", f"python{version}"]
    path = next(filter(_runs, map(shutil.which, names)), sys.executable if version == OWN else None)
    require(path, f"needs python{version} on PATH")
    return path


def with_torch():
    path = shutil.which("/opt/hrrd-torch/bin/python3") or sys.executable
    probe = "import importlib.util as u; assert u.find_spec('torch') and u.find_spec('PIL')"
    require(subprocess.run([path, "-c", probe], capture_output=True).returncode == 0, "needs PyTorch and Pillow")
    return path


def config(version, name):
    """One of the variables of its build."""
    probe = f"import sysconfig; print(sysconfig.get_config_var({name!r}))"
    return subprocess.check_output([python(version), "-c", probe], text=True).strip()
