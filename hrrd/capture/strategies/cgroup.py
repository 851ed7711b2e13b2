"""Events on a cgroup: one group for each CPU, however many threads and processes come and go."""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING

from hrrd.capture.events.event_set import Attachment, Wiring
from hrrd.capture.events.plan import Plan
from hrrd.errors import PerfError
from hrrd.host.cgroups import Cgroup
from hrrd.perf.abi import OpenFlag

if TYPE_CHECKING:
    from hrrd.capture.tasks.process import CapturedProcess

_NO_CONTROLLER = (
    "it is being removed, or lacks the perf_event controller, which cgroup v2 hands down only once "
    "the root's cgroup.subtree_control enables some controller"
)


class CgroupAttachment(Attachment):
    """With a `host`, all that runs in the cgroup is captured, and what has no other place is filed under it.

    Without one, only the processes that were attached and their descendants are.
    """

    def __init__(self, plan: Plan, wiring: Wiring, cgroup: Cgroup) -> None:
        super().__init__(plan, wiring)
        self.cgroup = cgroup
        self.host: CapturedProcess | None = None
        try:
            folder = os.open(cgroup.folder, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
        except OSError as error:
            raise PerfError(error.errno or errno.EIO, f"cannot open {cgroup.folder}: {error.strerror}") from None
        what = f"events on the cgroup {cgroup.path}"
        try:
            self._open(folder, what, flags=OpenFlag.PID_CGROUP)
        except PerfError as error:
            if error.errno != errno.ENOENT:
                raise
            raise PerfError(errno.ENOENT, f"cannot open {what}: {_NO_CONTROLLER}") from None
        finally:
            os.close(folder)

    @property
    def is_over(self) -> bool:
        return not self.members and not (self.host and not self.is_closed and self.cgroup.exists())

    def cover(self, tid: int, *, on_exec: bool = False) -> None:
        """The cgroup's events already do."""

    def release_finished(self) -> None:
        """They last as long as the cgroup."""
