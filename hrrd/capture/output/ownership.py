"""Follows whose each process is, so that a user can later be given their own rows and no others."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.table import ProcessTable
from hrrd.host.procfs import Credentials, Procfs
from hrrd.records import Ownership

_UNKNOWN = Credentials(None, may_change=True)
_MAX_ANCESTORS = 64


@dataclass
class _UserHistory:
    """What was last read of a process, and with which of its programs."""

    credentials: Credentials
    ownership: Ownership
    program: tuple[int, int]


class OwnershipLedger:
    """No record tells of a change of user. So a process that could make one is read again before each of its batches.

    One that cannot has its user from its birth, as do its children, up to the exec of a set-uid program.
    """

    def __init__(self, table: ProcessTable, procfs: Procfs) -> None:
        self._table, self._procfs = table, procfs
        self._histories: weakref.WeakKeyDictionary[CapturedProcess, _UserHistory] = weakref.WeakKeyDictionary()

    def of(self, process: CapturedProcess) -> Ownership:
        """A process that is asked for before any of its batches has just been attached, and has no past."""
        if process not in self._histories:
            credentials = self._read(process) or _UNKNOWN
            self._histories[process] = _UserHistory(credentials, Ownership(credentials.uid, 0), _program(process))
        return self._histories[process].ownership

    def check(self, process: CapturedProcess, now_ns: int) -> bool:
        """Call it before handing a batch over. Gives whether the process's ownership has changed."""
        history = self._histories.get(process)
        if history and not history.credentials.may_change and history.program == _program(process):
            return False
        if history is None:
            history = self._histories[process] = self._inherited(process)
        before, credentials = history.ownership, self._read(process)
        has_new_rights = process.privileged_exec_ns > history.program[0]
        if credentials is None:
            credentials = _UNKNOWN if has_new_rights else history.credentials
        if credentials.uid != before.uid or has_new_rights:
            history.ownership = before._replace(uid=credentials.uid, since_ns=now_ns)
        history.credentials, history.program = credentials, _program(process)
        return history.ownership != before

    def note_rolled_up(self, child: CapturedProcess, into: CapturedProcess) -> bool:
        """After a `check` of the child. Gives whether that changes the ancestor's ownership."""
        own, theirs = self.of(into), self.of(child)
        is_own = theirs.uid is not None and theirs.uid == own.uid and theirs.since_ns <= own.since_ns
        if is_own or own.has_foreign_children:
            return False
        self._histories[into].ownership = own._replace(has_foreign_children=True)
        return True

    def _inherited(self, process: CapturedProcess) -> _UserHistory:
        credentials = self._fixed_at_birth(process) or _UNKNOWN
        return _UserHistory(credentials, Ownership(credentials.uid, 0), (0, -1))

    def _fixed_at_birth(self, process: CapturedProcess) -> Credentials | None:
        """Children have their turn first, so the nearest ancestor that has been read may be several steps up."""
        for _ in range(_MAX_ANCESTORS):
            if (parent := process.parent) is None:
                break
            history = self._histories.get(parent)
            if parent.privileged_exec_ns > (history.program[0] if history else 0):
                break
            if history:
                is_fixed = not history.credentials.may_change and history.ownership.since_ns <= process.start_ns
                return history.credentials if is_fixed else None
            process = parent
        return None

    def _read(self, process: CapturedProcess) -> Credentials | None:
        """The pid is checked afterwards, since it may have a new owner."""
        credentials = self._procfs.credentials(process.pid) if process.threads else None
        return credentials if credentials and self._table.is_still_there(process) else None


def _program(process: CapturedProcess) -> tuple[int, int]:
    """Under a strategy without records, an exec shows only as a new name, which changes the revision."""
    return process.privileged_exec_ns, process.revision
