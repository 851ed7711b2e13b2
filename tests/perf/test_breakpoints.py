"""Breakpoints and sigtrap, beyond what the self-checks prove."""

import ctypes
import errno
import mmap
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from hrrd.errors import UsageError
from hrrd.perf import Event, EventType, Group, PerfError, SampleType, breakpoint_event, parse_event, take_trap
from hrrd.perf.explain import explain_open
from hrrd.perf.names import split_event_list
from tests.running import ask
from tests.support import ROOT, require, require_program

pytestmark = pytest.mark.usefixtures("may_count_kernel")
USER = {"exclude_kernel": 1, "exclude_hv": 1}
ON_X86 = os.uname().machine == "x86_64"


@pytest.fixture
def memory():
    page = mmap.mmap(-1, mmap.PAGESIZE)
    return page, ctypes.addressof(ctypes.c_char.from_buffer(page))


@pytest.mark.parametrize("name", ["mem:0x1000", "mem:4096/8:w", "mem:0x1000:x", "mem:0x1002/2:rw:u", "mem:0x1000:u"])
def test_names_mean_what_they_mean_to_perf(name):
    shown = subprocess.run([require_program("perf"), "stat", "-vv", "-e", name, "true"], capture_output=True, text=True)
    first = shown.stderr.split("perf_event_attr:")[1].split("-----")[0]
    theirs = {key: int(value, 0) for key, value in re.findall(r"(type|bp_\w+)(?:, \w+ })? +(0x\w+|\d+)", first)}
    ours = parse_event(name).attr()
    for field in ("bp_type", "bp_addr", "bp_len"):
        assert getattr(ours, field) == theirs[field]
    assert ours.type == EventType.BREAKPOINT and ours.exclude_kernel == name.endswith(":u")


def test_a_list_of_names_and_a_name_of_ones_own():
    names = split_event_list("mem:0x10/8:w, cs,mem:0x20/name=a,b/,mem:0x30/1,cpu/event=1,umask=2/")
    assert names == ["mem:0x10/8:w", "cs", "mem:0x20/name=a,b/", "mem:0x30/1", "cpu/event=1,umask=2/"]
    assert parse_event(names[2]).name == "a,b"


@pytest.mark.parametrize("name", ["mem:", "mem:counter", "mem:0x10/", "mem:0x10/0", "mem:0x10:wx", f"mem:{2**64}"])
def test_a_malformed_name_is_refused(name):
    with pytest.raises(UsageError):
        parse_event(name)


@pytest.mark.parametrize(("access", "count"), [("w", 7), ("rw", 10)])
def test_only_the_chosen_accesses_to_the_chosen_bytes_count(memory, access, count):
    page, address = memory
    with Group([f"mem:{address + 4}/4:{access}:u"]) as group:
        for offset in (3, 4, 4, 5, 6, 7, 7, 7, 8):
            page[offset] = 1
        assert page[4] + page[5] + page[7] + page[8] == 4
        assert group.read().values == [count]


def test_calls_of_a_function_count():
    getppid = ctypes.cast(ctypes.CDLL(None).getppid, ctypes.c_void_p).value
    with Event(breakpoint_event(getppid, access="x").attr(**USER)) as event:
        for _ in range(12):
            os.getppid()
        assert event.read().values == [12]


def test_modify_moves_enables_and_disables(memory):
    page, address = memory
    with Event(breakpoint_event(address, 1).attr(disabled=1, **USER)) as event:
        event.modify(bp_addr=address + 1)
        page[0], page[1], page[1] = 1, 1, 1
        with pytest.raises(PerfError, match="only bp_addr"):
            event.modify(sample_period=5)
        event.modify(disabled=1)
        page[1] = 1
        assert event.read().values == [2] and event.attr.bp_addr == address + 1
    with Event(parse_event("task-clock:u").attr()) as clock, pytest.raises(PerfError, match="only breakpoints"):
        clock.modify(sample_period=5)


@pytest.mark.parametrize(
    ("address", "length", "access", "fields", "message"),
    [
        (0x1001, 4, "w", {}, "not 4 at 0x1001"),
        (0x1000, 12, "w", {}, "1, 2, 4 or 8 bytes"),
        (0x1000, 4, "r", {}, "cannot watch reads alone"),
        (0x1000, 2, "x", {}, "must be 8"),
        (2**64 - 4096, 8, "w", {}, "not an address in user space"),
        (0x1000, 4, "w", {"sigtrap": 1}, "sigtrap needs remove_on_exec"),
        (0x1000, 4, "w", {"remove_on_exec": 1, "enable_on_exec": 1}, "exclude each other"),
    ],
)
def test_a_refusal_names_its_cause(address, length, access, fields, message):
    require(ON_X86, "these are x86-64's rules")
    with pytest.raises(PerfError, match=message):
        Event(breakpoint_event(address, length, access).attr(**USER, **fields))


def test_a_fifth_breakpoint_is_refused():
    require(ON_X86, "other CPUs have more")
    with ExitStack() as stack:
        for slot in range(4):
            stack.enter_context(Event(breakpoint_event(0x1000 + 8 * slot).attr(**USER)))
        with pytest.raises(PerfError, match="hardware breakpoints are taken") as refusal:
            Event(breakpoint_event(0x2000).attr(**USER))
        assert refusal.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"sample_type": SampleType.CALLCHAIN}, "set exclude_callchain_kernel"), ({}, "from ordinary users")],
)
def test_a_refusal_on_ourselves_does_not_blame_another_user(tmp_path, fields, message):
    (tmp_path / "sys/kernel").mkdir(parents=True)
    (tmp_path / "sys/kernel/perf_event_paranoid").write_text("2\n")
    assert message in explain_open(errno.EACCES, parse_event("task-clock:u").attr(**fields), 0, 0, tmp_path)


ASKS_FOR_TRAPS = """
import ctypes, signal
from hrrd.perf import take_trap
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTRAP])
byte = ctypes.c_char()
print(ctypes.addressof(byte), flush=True)
while input():
    byte.value = b"x"
    print(getattr(take_trap(), "sig_data", None), flush=True)
"""


def test_sigtrap_on_another_process_needs_its_consent(spawn):
    target = spawn(sys.executable, "-c", ASKS_FOR_TRAPS, cwd=ROOT)
    fields = {"sample_period": 1, "sigtrap": 1, "remove_on_exec": 1, "sig_data": 42}
    attr = breakpoint_event(int(target.stdout.readline()), 1).attr(**USER, **fields)
    for opener in (Event, lambda attr, pid: Group([attr], pid)):
        with pytest.raises(PerfError, match=f"would kill task {target.pid}"):
            opener(attr, target.pid)
    assert ask(target, "write") == "None\n"
    with Group([attr], target.pid, target_asked_for_sigtrap=True):
        assert ask(target, "write") == "42\n"


def test_a_sigtrap_that_no_event_sent_is_not_a_trap():
    def receive():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTRAP])
        signal.raise_signal(signal.SIGTRAP)
        return take_trap(), signal.sigpending()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(receive).result() == (None, set())
