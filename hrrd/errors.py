"""The exceptions that hrrd raises. Each message is one line: what failed, why, and what to do."""

from __future__ import annotations


class HrrdError(Exception):
    """A failure that a user can act on."""

    exit_code = 1


class UsageError(HrrdError):
    """The request itself is wrong: an unknown event, a malformed time, a value out of range."""

    exit_code = 2


class PerfError(HrrdError):
    """The kernel refused a perf_event operation; `errno` is its answer."""

    def __init__(self, errno: int, message: str) -> None:
        super().__init__(message)
        self.errno = errno

    @property
    def reason(self) -> str:
        """The cause and the cure, without what was being attempted."""
        message = str(self)
        return message.partition(": ")[2] if message.startswith("cannot ") else message


class ArchiveError(HrrdError):
    """An archive cannot be read or changed."""


class NewerFormatError(ArchiveError):
    """The archive was written in a format version that this hrrd does not know."""

    @classmethod
    def for_version(cls, found: int, known: int) -> NewerFormatError:
        return cls(f"written in format version {found}, newer than this hrrd reads (up to {known}); upgrade hrrd")
