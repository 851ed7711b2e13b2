"""The lab's quick way to start hrrd gives it no right that the usual way does not."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.lab.preloaded import options_for
from tests.support import NOBODY, as_user


@pytest.mark.parametrize("capabilities", [(), ("perfmon",), ("perfmon", "net_admin", "sys_ptrace")])
def test_a_forked_hrrd_has_the_rights_that_setpriv_gives(capabilities):
    def show(_):
        print(Path("/proc/self/status").read_text(), "Owner:", Path("/proc/self/fd").stat().st_uid, sep="")
        return 0

    prefix = as_user(NOBODY, *capabilities)
    command = [*prefix, "sh", "-c", "cat /proc/self/status; stat -Lc Owner:%u /proc/self/fd"]
    usual, forked = (
        re.findall(r"(?m)^(?:Uid|Gid|Groups|Cap\w+|Owner):.*", subprocess.check_output(command, text=True, **options))
        for options in ({}, options_for(prefix, (), run=show))
    )
    assert forked == usual and len(usual) == 9
