"""DEBUGINFOD_URLS may hold tags among its servers."""

import pytest

from hrrd.stacks.offline.debuginfod import Debuginfod
from tests.archive.helpers import command


@pytest.mark.parametrize(("tag", "warnings"), [("ima:enforcing", 1), ("ima:ignore", 0)])
def test_a_wish_for_signature_checks_is_answered(caplog, tag, warnings):
    Debuginfod([tag, "https://debuginfod.example", "ima:ignore"])
    assert caplog.text.count("checks no IMA signatures") == warnings


def test_tags_alone_are_no_server(job, monkeypatch):
    monkeypatch.setenv("DEBUGINFOD_URLS", "ima:enforcing ima:ignore")
    done = command("report", job, "--debuginfod")
    assert done.code == 2 and "needs a URL" in done.err
