"""Keeps the cost of following waits within bounds, and says in each archive what that leaves out."""

from __future__ import annotations

from hrrd.capture.events.event_set import Attachment
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.host.procfs import Procfs
from hrrd.records import SourceStatus

# Switches a second that one family may make, and the rest that follows a second with more.
_LIMITS = {"sampled": (5000, 10 * 10**9), "exact": (50_000, 10**9)}
_SOURCE = "waits"
_ESTIMATED = "stacks came too fast, so some waits have that of a similar wait of their thread"


def police(attachment: Attachment, now_ns: int) -> None:
    """Call it after each drain."""
    rate, rest_ns = _LIMITS[attachment.plan.options.waits]
    if attachment.is_resting:
        if now_ns >= attachment.switches_since_ns + rest_ns:
            attachment.follow_waits(now_ns)
    elif attachment.switch_records > 2 * rate:
        attachment.rest_from_waits(now_ns)
        reason = f"it switches more than {rate:,} times a second, so its waits are recorded only part of the time"
        for process in attachment.members:
            process.set_source(now_ns, SourceStatus(_SOURCE, "failed", reason))
            if process.waits:
                process.waits.forget()
    elif now_ns - attachment.switches_since_ns > 10**9:
        attachment.switch_records, attachment.switches_since_ns = 0, now_ns


def gather(process: CapturedProcess, procfs: Procfs, now_ns: int, *, last: bool) -> None:
    """Move a process's waits into its batch."""
    if process.plan.waits_problem:
        process.set_source(now_ns, SourceStatus(_SOURCE, "absent", process.plan.waits_problem))
    if (waits := process.waits) is None:
        return
    for tid, ledger in process.threads.items():
        if not waits.knows(ledger) and not ledger.exit_ns and not process.attachment.is_resting:
            stat = procfs.stat(process.pid, tid)  # it has not switched since it was attached
            waits.start(ledger, ledger.start_ns if stat and stat.state in "SDT" else 0)
    process.batch.waits += waits.take(now_ns, last=last)
    if waits.estimated * 20 > waits.seen and _SOURCE not in process.sources:
        process.set_source(now_ns, SourceStatus(_SOURCE, "absent", _ESTIMATED))
