"""hrrd's own resource limits."""

from __future__ import annotations

import resource

_MAX_OPEN_FILES = 1 << 20


def raise_open_file_limit() -> None:
    """Take the soft limit up to the hard one. Do it after forking a workload, which should keep its own."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
