"""On a kernel without exit records, keeps what threads used that ended before they had a meter.

A family's inherited events still add up to all that it used, so that is the whole less its members' totals.
"""

from __future__ import annotations

from hrrd.capture.events.event_set import Attachment
from hrrd.capture.events.exit_records import WITHOUT_EXIT_RECORDS
from hrrd.capture.strategies.unattributed import SHORT_LIVED, SHORT_LIVED_THREADS
from hrrd.records import Thread

_THREADS = Thread(-1, SHORT_LIVED_THREADS)


def charge_unmetered(attachment: Attachment, now_ns: int) -> None:
    """It goes to the process whose threads they were, or, if there are several, is rolled up under the eldest."""
    members = list(attachment.members)
    attachment.counts_others |= any(process.is_ignored or process.detached_ns for process in members)
    if not (members and attachment.unmetered_in) or attachment.counts_others:
        return
    if counts := attachment.take_remainder(now_ns, last=all(process.end for process in members)):
        owners = [process for process in members if attachment.unmetered_in == {process.pid}]
        process = (owners or members)[0]
        thread = _THREADS if owners else process.rollups.setdefault(SHORT_LIVED, counts.thread)
        process.set_source(now_ns, WITHOUT_EXIT_RECORDS)
        process.batch.counts.append(counts._replace(thread=thread))
