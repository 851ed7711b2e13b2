"""Sizes, durations and addresses as people type them. Each parser raises ValueError with an example."""

from __future__ import annotations

import re

_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]+)?) ?(?:([kmgt])(i)?)?(b)?", re.IGNORECASE)
_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) ?(ms|min|s|m|h|d|w)", re.IGNORECASE)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_size(text: str) -> int:
    """Bytes. `10G` and `10GiB` are powers of 1024, and `10GB` of 1000."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it as 500M, 10GiB or a number of bytes")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1000 if match[4] and not match[3] else 1024) ** power)


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `10m` or `1h30m`."""
    text = text.strip()
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?|\.[0-9]+", text):
        return float(text)
    if not text or _DURATION.sub("", text).strip():
        raise ValueError(f"{text!r} is not a duration; write it as 90s, 10m, 12h or 14d")
    return sum(float(number) * _SECONDS[unit.lower()] for number, unit in _DURATION.findall(text))


def parse_address(text: str) -> tuple[str, int]:
    """A host and a port. A port alone means loopback."""
    host, _, port = text.strip().rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError(f"{text!r} is not an address; write it as 127.0.0.1:9713 or [::1]:9713")
    return host.strip("[]") or "127.0.0.1", int(port)
