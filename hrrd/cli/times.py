"""Moments as people type them, and as other programs print them."""

from __future__ import annotations

import contextlib
import re
import time as clock
from datetime import datetime, time, timedelta, timezone, tzinfo
from typing import NamedTuple

from hrrd.quantities import parse_duration

_DAY = timedelta(days=1)
_NAMED_DAYS = {"yesterday": -_DAY, "today": timedelta(), "tomorrow": _DAY}
_AGO = re.compile(r"(?:now ?)?-(.+)|(.+?) ?ago|([0-9.]+ ?[a-z][0-9a-z. ]*(?<=[a-y])(?<![ap]m))", re.IGNORECASE)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)\s+(?=[0-9]{4}-)", re.IGNORECASE)
_OFFSET = re.compile(r"(.*:[0-9]{2}(?:[.,][0-9]+)?)\s*(?:UTC|GMT)?([+-][0-9]{2}):?([0-9]{2})?(?: [A-Z]+)?")
_ZONE_NAME = re.compile(r"(.*?(?:[0-9]|\s))([A-Za-z]+)")


class RangeEnd(NamedTuple):
    """The end of a range, whose day can depend on the start. For a time of day, `upcoming` is its next occurrence."""

    moment: datetime
    upcoming: datetime | None = None

    def after(self, since: datetime | None) -> datetime:
        """So that 03:00 to 03:15 can be asked for at 03:10, or 23:50 to 00:10 at 23:55; 03:15 to 03:00 stays wrong."""
        if not since or not self.upcoming or since < self.moment:
            return self.moment
        is_meant = self.upcoming.date() == since.date() or self.upcoming - since <= _DAY / 2
        return self.upcoming if is_meant else self.moment


def parse_moment(text: str, now: datetime | None = None) -> datetime:
    """`-10m`, `1h ago`, `yesterday`, a time of day (its last occurrence), an ISO date or time, or `@` and Unix time."""
    return parse_range_end(text, now).moment


def parse_range_end(text: str, now: datetime | None = None) -> RangeEnd:
    now, text = (now or datetime.now()).astimezone(), " ".join(text.split())
    ago = _AGO.fullmatch(text)
    seconds = parse_duration(next(filter(None, ago.groups()))) if ago else None
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return _on_the_calendar(text, now) if seconds is None else RangeEnd(now - timedelta(seconds=seconds))
    raise ValueError(f"{text!r} is not a time; write it as -10m, 03:12, yesterday or 2026-03-01T03:12")


def _on_the_calendar(text: str, now: datetime) -> RangeEnd:
    if text.lower() == "now":
        return RangeEnd(now)
    if text.startswith("@"):
        return RangeEnd(datetime.fromtimestamp(float(text[1:])).astimezone())
    text, zone = _split_zone(_WEEKDAY.sub("", text))
    # Before Python 3.11, fromisoformat takes only a fraction of three or six digits.
    text = re.sub(r"(?<=:[0-9]{2})[.,]([0-9]+)$", lambda fraction: f".{fraction[1]:0<6.6}", text)
    text = re.sub(r"(?<![0-9:])(?=[0-9]:)", "0", text)
    today, (word, _, rest) = now.astimezone(zone).date(), text.partition(" ")
    if word.lower() in _NAMED_DAYS:
        day = today + _NAMED_DAYS[word.lower()]
        return RangeEnd(datetime.combine(day, time.fromisoformat(rest or "00:00"), zone).astimezone())
    if text[2:3] == ":":
        moment = datetime.combine(today, time.fromisoformat(text), zone)
        last = moment if moment.astimezone() <= now else moment - _DAY
        return RangeEnd(last.astimezone(), (last + _DAY).astimezone())
    moment = datetime.fromisoformat(text)
    return RangeEnd(moment.replace(tzinfo=moment.tzinfo or zone).astimezone())


def _split_zone(text: str) -> tuple[str, tzinfo | None]:
    """Takes an offset, UTC or a name of this host's zone off the end. Other names are ambiguous, so they stay."""
    if offset := _OFFSET.fullmatch(text):
        return offset[1], datetime.strptime(offset[2] + (offset[3] or "00"), "%z").tzinfo
    west_s = {clock.tzname[1]: clock.altzone, clock.tzname[0]: clock.timezone, "UTC": 0, "GMT": 0, "Z": 0}
    if (named := _ZONE_NAME.fullmatch(text)) and named[2].upper() in west_s:
        return named[1].strip(), timezone(timedelta(seconds=-west_s[named[2].upper()]))
    return text, None
