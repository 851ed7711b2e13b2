"""Values that would delete the history, or that do not mean what they seem to."""

import json
import operator
import re
import signal

import pytest

from hrrd.archive.files.folder import Folder
from hrrd.archive.files.space import Reserve
from hrrd.config.doubts import doubts_about
from hrrd.config.settings import load_settings
from hrrd.errors import UsageError
from tests.archive import synthetic
from tests.archive.helpers import command
from tests.support import hrrd


@pytest.fixture
def load(tmp_path):
    def from_file(text):
        (tmp_path / "hrrd.toml").write_text(text)
        return load_settings(str(tmp_path / "hrrd.toml"))

    return from_file


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("max_age", 30, "would be seconds; write 30d"),
        ("max_age", 3650, "write 3650d"),
        ("max_age", 0.5, "write 0.5d"),
        ("max_age", "3M", "months or minutes; write 3months or 3min"),
        ("max_age", 0, "for no limit, write none"),
        ("max_age", "0d", "would delete data as it is written"),
        ("max_age", -1, "for no limit, write none"),
        ("max_size", 50, "would be bytes; write 50GiB"),
        ("max_size", 50000, "give at least 128KiB"),
        ("max_size", "50B", "give at least 128KiB"),
        ("max_size", 0, "for no limit, write none"),
        ("max_processes", 0, "for no limit, write none"),
        ("max_locked_memory", 64, "or 64MiB"),
        ("max_locked_memory", 0, "for no limit, write none"),
        ("max_memory", 2, "write 2GiB"),
        ("reserve", 5, "write 5GiB or 5MiB, or a share such as 5%"),
        ("reserve", "100%", "no room to write in"),
        ("series_grace", "1M", "months or minutes"),
        ("listen", "http://127.0.0.1:9713", "is a URL; write only the host and the port, as 127.0.0.1:9713"),
        ("listen", "https://[::1]/metrics", "as [::1]:9713"),
        ("listen", "::1", "is not an address"),
        ("listen", "127.0.0.1/8:9713", "is not an address"),
    ],
)
def test_a_trap_is_refused_in_the_file_the_environment_and_the_flags(load, monkeypatch, key, value, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load(f"{key} = {json.dumps(value)}")
    done = command("serve", "--check-config", f"--{key.replace('_', '-')}={value}")
    assert done.code == 2 and message in done.err
    monkeypatch.setenv(f"HRRD_{key.upper()}", str(value))
    with pytest.raises(UsageError, match=re.escape(message)):
        load("")


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ("max_age = 86400", "budget.max_age_ns", 86400 * 10**9),
        ("max_age = 3600", "budget.max_age_ns", 3600 * 10**9),
        ('max_age = "1s"', "budget.max_age_ns", 10**9),
        ('max_age = "14 days"', "budget.max_age_ns", 14 * 86400 * 10**9),
        ('max_age = "None"', "budget.max_age_ns", None),
        ('max_size = "1M"', "budget.max_bytes", 1 << 20),
        ("max_size = 1000000", "budget.max_bytes", 10**6),
        ('max_locked_memory = "64K"', "max_locked_memory", 64 << 10),
        ('max_cpu = "200m"', "max_cpu", 0.2),
        ("series_grace = 0", "series_grace", 0),
        ("reserve = 0", "reserve", Reserve.of(0)),
        ('reserve = "2.5 %"', "reserve", Reserve(2.5, None)),
        ("listen = 9000", "listen", ("127.0.0.1", 9000)),
        ('listen = "[::]:9000"', "listen", ("::", 9000)),
        ('listen = "gpu-7.example:9000"', "listen", ("gpu-7.example", 9000)),
    ],
)
def test_values_that_make_sense(load, text, field, value):
    assert operator.attrgetter(field)(load(text)) == value


def test_a_reserve_in_percent_is_of_the_filesystem(load, small_disk):
    folder = Folder.open(str(small_disk))
    assert load('reserve = "25%"').reserve.measure(folder)[1] == pytest.approx(512 << 10, abs=100)
    folder.close()


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("max_cpu = 20", 'write "20%"'),
        ('max_age = "3m"', "only 180 s"),
        ('[[exclude]]\ncomm = ""', "[[exclude]] 1: comm = '' matches every process"),
        ('[[exclude]]\ngpu = false\n[[exclude]]\ncmdline = ["a", "sshd|"]', "[[exclude]] 2: cmdline = 'sshd|'"),
    ],
)
def test_a_doubtful_value_gets_a_warning(load, text, warning):
    assert [warning in doubt for doubt in doubts_about(load(text))] == [True]


def test_ordinary_values_get_none(load):
    assert not list(doubts_about(load('max_cpu = 2\nmax_age = "1h"\n[[exclude]]\ncomm = ["^sshd", "^$"]')))


def test_the_warning_comes_at_the_check_the_start_and_each_reload(serve, named):
    flags = ("--comm", named.name, "--max-cpu", 20)
    assert "20 whole CPUs" in hrrd("serve", "--check-config", *flags).stderr
    daemon = serve(*flags)
    daemon.signal(signal.SIGHUP, "Reloaded")
    assert daemon.log.count("20 whole CPUs") == 2


def test_prune_empties_an_archive_only_when_told_to(tmp_path):
    with synthetic.wall_clock(10**18):
        folder = synthetic.write(tmp_path / "base", synthetic.busy(1, 10))
    for flag, cure in (("--max-age=14", "14d"), ("--max-age=3M", "3months"), ("--max-size=10", "10GiB")):
        done = command("archive", "prune", folder.parent, flag)
        assert done.code == 2 and cure in done.err and folder.exists()
    assert command("archive", "prune", folder.parent, "--max-age", 0).code == 0 and not folder.exists()
