"""The spellings of moments and durations."""

import time
from datetime import datetime

import pytest

from hrrd.archive.files.folder import Folder
from hrrd.archive.files.pins import read_pins
from hrrd.cli.times import parse_moment, parse_range_end
from hrrd.quantities import parse_duration
from tests.archive import synthetic
from tests.archive.helpers import command

NOW = "2026-03-29T12:00+02:00"  # summer time began at 02:00 that day


def at(text):
    return datetime.fromisoformat(text).astimezone()


@pytest.fixture(autouse=True)
def central_europe(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("texts", "seconds"),
    [
        (["300", "5m", "5mins", "5 Minutes", "300 sec", "5\xa0min"], 300),
        (["1h30m", "1H30M", "1.5 hours", "1 hour 30 minutes", "1 hr and 30 min"], 5400),
        (["14d", "14 days", "14D", "2 weeks"], 14 * 86400),
        (["3months", "3 mo"], 90 * 86400),
        ([".5s", "500ms", "0.5"], 0.5),
    ],
)
def test_durations(texts, seconds):
    assert [parse_duration(text) for text in texts] == [seconds] * len(texts)


@pytest.mark.parametrize("text", ["", "h", "1h30", "1,5h", "5 moons", "-5m", "1e3s", "3M", "1y6M", "1.2.3s"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="; write"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("texts", "moment"),
    [
        (["now", "NOW", "12:00", "10:00 UTC", "@1774778400"], NOW),
        (["-1h", "1h", "1h ago", "60 minutes ago", "now-1h", "now - 1 hour", "-3600"], "2026-03-29T11:00"),
        (["today", "2026-03-29", "0:00"], "2026-03-29T00:00+01:00"),
        (["yesterday", "Yesterday 0:00"], "2026-03-28T00:00+01:00"),
        (["12:01", "yesterday 12:01", "11:01Z", "yesterday 11:01 utc"], "2026-03-28T12:01+01:00"),
        (["23:30-11:00"], "2026-03-28T10:30+00:00"),
        (["2026-03-01 UTC"], "2026-03-01T00:00+00:00"),
        (
            [
                *("2026-03-01 3:12", "2026-03-01T03:12+0100", "2026-03-01T03:12:00+01", "2026-03-01 03:12 +01:00"),
                *("2026-03-01 02:12 UTC", "2026-03-01T02:12:00z", "Sun 2026-03-01 03:12:00 CET"),
                *("2026-03-01 04:12 CEST", "2026-03-01 02:12:00 +0000 UTC", "2026-03-01 03:12 UTC+01"),
            ],
            "2026-03-01T02:12+00:00",
        ),
        (["2026-03-01T02:12:04.123456789Z", "2026-03-01T03:12:04,1234567+0100"], "2026-03-01T03:12:04.123456"),
        (["2026-03-01T03:12:04.5"], "2026-03-01T03:12:04.500"),
    ],
)
def test_moments(texts, moment):
    assert {text: parse_moment(text, at(NOW)) for text in texts} == dict.fromkeys(texts, at(moment))


@pytest.mark.parametrize(
    "text", ["", "ago", "soon", "25:00", "01/02/2026", "03:12 IST", "3M", "-3M", "@nan", "@1e30", "-99999y", "today 3"]
)
def test_what_is_no_moment(text):
    with pytest.raises(ValueError, match="; write"):
        parse_moment(text, at(NOW))


@pytest.mark.parametrize(
    ("since", "until", "now", "end"),
    [
        ("03:00", "03:15", "01T03:10", "01T03:15"),
        ("03:00", "03:15", "01T12:00", "01T03:15"),
        ("03:00", "03:15", "02T02:00", "01T03:15"),
        ("-10m", "03:15", "01T03:10", "01T03:15"),
        ("08:00", "22:00", "01T10:00", "01T22:00"),
        ("23:50", "00:10", "01T23:55", "02T00:10"),
        ("23:50", "00:10", "02T00:05", "02T00:10"),
        ("-3d", "18:00", "05T12:00", "04T18:00"),
        ("03:15", "03:00", "01T12:00", "01T03:00"),  # which is then refused
    ],
)
def test_a_range_may_end_later_today(since, until, now, end):
    now = at(f"2026-03-{now}")
    assert parse_range_end(until, now).after(parse_moment(since, now)) == at(f"2026-03-{end}")


def test_a_dump_of_a_range_that_is_still_going_on_shows_the_latest(tmp_path):
    with synthetic.wall_clock(time.time_ns() - 60 * 10**9):
        path = synthetic.write(tmp_path / "base", synthetic.busy(3, 10))
    until = time.strftime("%T UTC", time.gmtime(time.time() + 3600))
    done = command("dump", path, "--since", "1h ago", "--until", until)
    assert done.code == 0 and done.out == command("dump", path).out


def test_a_pin_takes_a_range_that_is_still_going_on(tmp_path):
    now_s = int(time.time())
    with synthetic.wall_clock(now_s * 10**9):
        path = synthetic.write(tmp_path / "base", synthetic.busy(1, 10))
    since, until = (time.strftime("%T UTC", time.gmtime(now_s + offset_s)) for offset_s in (-3600, 3600))
    assert command("archive", "pin", path, "--since", since, "--until", until).code == 0
    folder = Folder.open(str(path))
    assert read_pins(folder) == [((now_s - 3600) * 10**9, (now_s + 3600) * 10**9)]
    folder.close()
