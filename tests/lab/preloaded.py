"""Starts hrrd in a guest by forking the test process, which has imported it already.

Emulated, importing hrrd takes about 20 s, which was most of the lab's time. The child takes the user and the
capabilities that `setpriv` would give it, and a guest test checks that it does.
"""

import ctypes
import gc
import importlib
import logging
import os
import struct
import sys
import traceback

from hrrd.cli import main
from hrrd.host.privileges import Capability

_MODULES = ("hrrd.cli.record", "hrrd.cli.serve", "hrrd.cli.engines", "hrrd.cli.doctor", "hrrd.daemon.main")
_SET_DUMPABLE, _SET_KEEPCAPS, _CAPBSET_DROP, _CAP_AMBIENT, _AMBIENT_RAISE = 4, 8, 24, 47, 2
_CAPABILITY_VERSION_3 = 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


def options_for(prefix, arguments, pass_fds=(), run=main):
    """What to add to Popen's options, so that its child becomes hrrd instead of calling exec.

    Empty if the prefix is anything but that of `as_user`: that one must really be run.
    """
    flags = dict(word.partition("=")[::2] for word in map(str, prefix[1:]))
    if prefix and (os.path.basename(prefix[0]) != "setpriv" or not all(flag.startswith("--") for flag in flags)):
        return {}
    for name in _MODULES:
        importlib.import_module(name)

    def become_hrrd():
        code = 70
        try:
            _forget_the_tests(pass_fds)
            if prefix:
                _become(int(flags["--reuid"]), flags["--ambient-caps"].split(",")[1:])
            code = run([os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in arguments])
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(code)

    return {"preexec_fn": become_hrrd}


def _forget_the_tests(pass_fds):
    gc.freeze()  # so that nothing of theirs is finalised, which would close a descriptor that is hrrd's by then
    sys.kept_from_the_tests = (sys.stdin, sys.stdout, sys.stderr)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *pass_fds}:
        os.closerange(fd, fd + 1)  # among them the pipe on which Popen waits for the exec
    for fd in pass_fds:
        os.set_inheritable(fd, True)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (open(fd, "w", buffering=1, closefd=False) for fd in (1, 2))  # noqa: SIM115
    logging.getLogger().handlers, logging.getLogger("hrrd").handlers = [], []


def _become(uid, names):
    numbers = [Capability[name.removeprefix("+").upper()].value for name in names]
    with open("/proc/sys/kernel/cap_last_cap") as last:
        for number in set(range(int(last.read()) + 1)) - set(numbers):
            _prctl(_CAPBSET_DROP, number)
    _prctl(_SET_KEEPCAPS, 1)
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    high, low = divmod(sum(1 << number for number in numbers), 1 << 32)
    assert _libc.capset(struct.pack("Ii", _CAPABILITY_VERSION_3, 0), struct.pack("6I", *[low] * 3, *[high] * 3)) == 0
    for number in numbers:
        _prctl(_CAP_AMBIENT, _AMBIENT_RAISE, number)
    _prctl(_SET_KEEPCAPS, 0)
    _prctl(_SET_DUMPABLE, 1)  # as an exec would


def _prctl(*arguments):
    assert _libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:5])) == 0, os.strerror(ctypes.get_errno())
