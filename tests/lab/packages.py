"""Finds and unpacks Debian's packages, without installing any."""

import re
import tempfile
import time
from pathlib import Path

from tests.lab.tools import LabError, run

_LISTS_LAST_S = 24 * 3600
_FOREIGN_CONFIG = """
APT::Architecture "{architecture}";
#clear APT::Architectures;
APT::Architectures {{ "{architecture}"; }};
#clear APT::Update;
Dir::State "{folder}";
Dir::State::status "{folder}/status";
Dir::Cache "{folder}";
Dir::Cache::pkgcache "pkgcache.bin";
"""


class Apt:
    """The packages that this machine's sources offer."""

    def __init__(self, *options):
        self._options = options

    @classmethod
    def foreign(cls, architecture, folder):
        """For another architecture. Its lists are kept in `folder`, so this machine's own apt stays as it is."""
        config, updated = folder / "apt.conf", folder / "updated"
        (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
        (folder / "status").touch()
        config.write_text(_FOREIGN_CONFIG.format(architecture=architecture, folder=folder))
        if not updated.exists() or time.time() - updated.stat().st_mtime > _LISTS_LAST_S:
            run("apt-get", "-c", config, "update")
            updated.touch()
        return cls("-c", config)

    def dependencies(self, package, *prefixes):
        """The direct ones whose names start in one of these ways."""
        try:
            listing = run("apt-cache", *self._options, "depends", package)
        except LabError:
            listing = ""
        names = [name for name in re.findall(r"Depends: (\S+)", listing) if name.startswith(prefixes)]
        if not names:
            raise LabError(f"apt does not know {package}; the lab needs Debian 12's sources, and apt-get update")
        return names

    def with_dependencies(self, packages):
        """All that installing these would add, each as NAME=VERSION."""
        plan = run("apt-get", *self._options, "install", "--simulate", "--no-install-recommends", *packages)
        return sorted(f"{name}={version}" for name, version in re.findall(r"^Inst (\S+) \((\S+)", plan, re.M))

    def unpack(self, packages, root):
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            run("apt-get", *self._options, "download", *packages, cwd=scratch)
            for package in Path(scratch).glob("*.deb"):
                run("dpkg-deb", "-x", package, root)
