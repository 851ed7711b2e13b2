"""hrrd blocks the signals that it reads from a signalfd, and a child inherits that mask."""

import os
import signal

from hrrd.host.children import HelperProcess
from hrrd.host.procfs import Procfs


def test_a_child_gets_the_signals_that_hrrd_blocks():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        child = HelperProcess(["/bin/sleep", "300"], {})
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        assert int(Procfs().status(child.pid)["SigBlk"], 16) == 0
        assert os.getpgid(child.pid) != os.getpgid(0) and not child.has_ended()
        child.send_signal(signal.SIGTERM)
        assert child.wait(60)
    finally:
        child.kill()
