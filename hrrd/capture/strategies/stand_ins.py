"""A stand-in process for a whole cgroup, whose folder holds the short-lived processes that have no parent in it."""

from __future__ import annotations

import os
import time

from hrrd.capture.events.event_set import Attachment
from hrrd.capture.output.metadata import Describer
from hrrd.capture.output.router import Filing
from hrrd.capture.strategies.cgroup import CgroupAttachment
from hrrd.capture.strategies.unattributed import SHORT_LIVED
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.host.cgroups import UNIFIED
from hrrd.records import Note
from hrrd.stacks.client.maps import AddressSpace, MappedFiles

_FIRST_CGROUP_PID = 1 << 22  # above every real pid


def _has_content(host: CapturedProcess) -> bool:
    """Until a stand-in has something to hold, it gets no folder."""
    return bool(host.outlet or host.batch)


class StandIns:
    def __init__(self, files: MappedFiles, describer: Describer, filing: Filing) -> None:
        self._files, self._describer, self._filing = files, describer, filing

    def add_to(self, attachment: CgroupAttachment) -> None:
        cgroup = attachment.cgroup
        pid, name = _FIRST_CGROUP_PID + cgroup.inode % (1 << 26), f"[{os.path.basename(cgroup.path)[:64]}]"
        maps = AddressSpace(self._files, pid)
        host = CapturedProcess(pid, 0, cgroup.inode, name, attachment, maps, time.monotonic_ns())
        del attachment.members[host]
        host.labels, host.cgroups = self._describer.labels_of(cgroup.path), {UNIFIED: cgroup.path}
        attachment.host = host

    def file(self, attachment: Attachment, now_ns: int, *, is_over: bool, with_remainder: bool) -> None:
        """File the attachment's stand-in, if it has one."""
        if not (isinstance(attachment, CgroupAttachment) and (host := attachment.host)):
            return
        if (is_over or with_remainder) and not attachment.is_closed:
            counts = attachment.take_remainder(now_ns, last=is_over)
            # It also holds the noise between two clocks, which alone is not worth a folder.
            if counts and _has_content(host):
                host.rollups.setdefault(SHORT_LIVED, counts.thread)
                host.batch.counts.append(counts)
        if is_over:
            host.end = Note(now_ns, "end", {"reason": "detached" if attachment.cgroup.exists() else "exited"})
            attachment.host = None
        if _has_content(host):
            self._filing.file(host, now_ns)

    def hand_over(self, host: CapturedProcess, new: CgroupAttachment) -> None:
        """Go on in the same folder, with the events that replace the old ones."""
        if _has_content(host):
            self._filing.file(host, time.monotonic_ns(), must=True)
        host.join(new)
        del new.members[host]
        new.host = host
