"""hrrd's own resource limits."""

from __future__ import annotations

import contextlib
import resource
from pathlib import Path

_MAX_OPEN_FILES = 1 << 20


def raise_open_file_limit() -> None:
    """Take the soft limit up to the hard one. Do it after forking a workload, which should keep its own."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def offer_to_oom_killer() -> None:
    """For a helper process whose death loses nothing: when memory runs out, it goes before the recorder or a job."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
