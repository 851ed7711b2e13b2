"""What an owner's command and the daemon say over the owners' socket.

Each sends one line of JSON. Unless the daemon's line has an error, a pack follows it, up to the end of the stream.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from hrrd.archive.format.body import MalformedError, checked, checked_pairs, parse_json

MAX_LINE_BYTES = 64 << 10
MAX_DATA_BYTES = 512 << 20
MAX_ANSWER_BYTES = 2 * MAX_DATA_BYTES
REQUEST_PATIENCE_S, ANSWER_PATIENCE_S = 5, 120


class OwnerRequest(NamedTuple):
    """The filters of a reading command. Times are since the epoch. It does not say who asks: the kernel does."""

    pids: list[int]
    comm: str | None
    labels: dict[str, str]
    descendants: bool
    since_ns: int | None
    until_ns: int | None
    last_ns: int | None
    with_rows: bool

    def line(self) -> bytes:
        return _line(self._asdict() | {"labels": list(self.labels.items())})

    @classmethod
    def parse(cls, line: bytes) -> OwnerRequest:
        """Raises MalformedError."""
        document = _document(line)
        since_ns, until_ns, last_ns = (
            checked(document.get(f"{key}_ns"), int, None) for key in ("since", "until", "last")
        )
        return cls(
            [checked(pid, int) for pid in checked(document.get("pids"), list)],
            checked(document.get("comm"), str, None),
            checked_pairs(checked(document.get("labels"), list)),
            checked(document.get("descendants"), bool),
            since_ns,
            until_ns,
            last_ns,
            checked(document.get("with_rows"), bool),
        )


class OwnerReply(NamedTuple):
    """The daemon's line. `is_busy` says that the same request may well succeed in a moment."""

    remarks: list[str]
    error: str | None = None
    is_busy: bool = False

    def line(self) -> bytes:
        return _line(self._asdict())

    @classmethod
    def parse(cls, line: bytes) -> OwnerReply:
        """Raises MalformedError."""
        document = _document(line)
        remarks = [checked(remark, str) for remark in checked(document.get("remarks"), list)]
        return cls(remarks, checked(document.get("error"), str, None), document.get("is_busy") is True)


def _line(document: dict[str, Any]) -> bytes:
    return json.dumps(document).encode() + b"\n"


def _document(line: bytes) -> dict[str, Any]:
    if not line.endswith(b"\n"):
        raise MalformedError(f"its line is cut short, or longer than {MAX_LINE_BYTES >> 10} KiB")
    return parse_json(line)
