"""Users' names and numbers."""

from __future__ import annotations

import functools
import os
import pwd


def parse_user(text: str) -> int:
    try:
        return int(text) if text.strip().isdecimal() else pwd.getpwnam(text.strip()).pw_uid
    except (KeyError, ValueError):
        raise ValueError(f"there is no user {text!r}; give a name or a uid") from None


@functools.lru_cache(1024)
def user_name(uid: int) -> str:
    """On this host. One that has no name here is known by its number."""
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)


def describe_user(uid: int, host: str | None) -> str:
    """Another host's uid may be another user here, so it stays a number."""
    return user_name(uid) if host == os.uname().nodename else str(uid)
