"""The library against the running kernel."""

import errno
import mmap
import os
import struct
import threading
import time

import pytest

from hrrd import perf
from hrrd.perf import Decoder, Event, Group, PerfError, ReadFormat, Ring, SampleType, Scaler, ordering, parse_event
from hrrd.perf.explain import explain_open
from tests.support import require

pytestmark = pytest.mark.usefixtures("may_count_kernel")


def touch_pages(count):
    """Take one fault in each of some new pages."""
    with mmap.mmap(-1, count * mmap.PAGESIZE) as memory:
        for page in range(count):
            memory[page * mmap.PAGESIZE] = 1


def fault_sampler(sample_type, **fields):
    return Event(parse_event("page-faults:u").attr(sample_period=1, sample_type=sample_type, disabled=1, **fields))


@pytest.mark.parametrize("read_format", range(32))
def test_every_read_format(read_format):
    try:
        group = Group(["page-faults:u", "minor-faults:u"], read_format=read_format)
    except PerfError:
        require(not read_format & ReadFormat.LOST, "this kernel does not count lost records")
        raise
    with group:
        touch_pages(100)
        result = group.read()
        events = group.events if read_format & ReadFormat.GROUP else [group.leader]
        assert len(result.counts) == len(events)
        for count, event in zip(result.counts, events, strict=True):
            assert 100 <= count.value < 200
            assert count.id == (event.id if read_format & ReadFormat.ID else None)
            assert count.lost == (0 if read_format & ReadFormat.LOST else None)
        assert bool(result.time_enabled) == bool(read_format & ReadFormat.TOTAL_TIME_ENABLED)
        assert bool(result.time_running) == bool(read_format & ReadFormat.TOTAL_TIME_RUNNING)


def test_a_member_of_another_pmu_counts_at_once_and_obeys_the_group():
    with Group(["task-clock:u", "page-faults:u"]) as group:
        touch_pages(50)
        group.disable()
        stopped = group.read().values
        touch_pages(50)
        assert stopped[1] >= 50
        assert group.read().values == stopped
        group.leader.reset(group=True)
        assert group.read().values == [0, 0]


@pytest.mark.parametrize("access", [ordering.PlainAccess, ordering.AtomicAccess, ordering.FencedAccess])
def test_records_survive_wrapping_round(access, monkeypatch):
    try:
        chosen = access()
    except OSError:
        require(False, "libatomic is not installed")
    monkeypatch.setattr("hrrd.perf.ring.ordered_access", lambda: chosen)
    # 24-byte records do not divide a page, so some lie across the ring's end.
    with fault_sampler(SampleType.TID | SampleType.ADDR) as event, Ring(event, pages=1) as ring:
        addresses = []
        with mmap.mmap(-1, 1000 * mmap.PAGESIZE) as memory:
            for page in range(1000):
                event.enable()
                memory[page * mmap.PAGESIZE] = 1
                event.disable()
                records = list(ring.records()) if page % 40 == 39 else []
                assert all(record.tid == threading.get_native_id() for record in records)
                addresses += [record.addr for record in records]
    assert any({first + page * mmap.PAGESIZE for page in range(1000)} <= set(addresses) for first in addresses[:20])


def test_arm64_never_gets_plain_access():
    assert type(ordering.ordered_access("aarch64")) is not ordering.PlainAccess


def test_a_full_ring_says_how_much_was_lost():
    with fault_sampler(SampleType.ADDR) as event, Ring(event, pages=1) as ring:
        records = []
        for pages in (1000, 10):
            event.enable()
            touch_pages(pages)
            event.disable()
            records += ring.records()
        lost = sum(record.lost for record in records if isinstance(record, perf.Lost))
        assert lost > 500
        assert lost + sum(isinstance(record, perf.Sample) for record in records) == event.read().values[0]
    with pytest.raises(ValueError, match="closed"):
        ring.read()


def test_a_new_period_takes_effect():
    with fault_sampler(SampleType.ADDR) as event, Ring(event) as ring:
        event.set_period(10)
        event.enable()
        touch_pages(1000)
        event.disable()
        assert len(list(ring.records())) == pytest.approx(event.read().values[0] / 10, abs=2)


def test_every_field_of_a_sample_is_where_the_kernel_puts_it():
    kinds = SampleType(2**24 - 1) & ~(
        SampleType.BRANCH_STACK | SampleType.PHYS_ADDR | SampleType.AUX | SampleType.CGROUP
    )
    registers = {"sample_regs_user": 0b11, "sample_regs_intr": 0b111, "sample_stack_user": 256}
    clock = {"use_clockid": 1, "clockid": time.CLOCK_MONOTONIC}
    fields = {"read_format": ReadFormat.ID, "exclude_callchain_kernel": 1, **registers, **clock}
    with fault_sampler(kinds, **fields) as event, Ring(event) as ring:
        before = time.monotonic_ns()
        event.enable()
        touch_pages(3)
        event.disable()
        sample = list(ring.records())[-1]
        assert sample.id == sample.stream_id == sample.read.counts[0].id == event.id
    assert (sample.pid, sample.period) == (os.getpid(), 1)
    assert before < sample.time < time.monotonic_ns()
    assert sample.cpu in os.sched_getaffinity(0)
    assert sample.callchain[:2] == (perf.abi.Context.USER, sample.ip)
    assert (len(sample.regs_user), len(sample.regs_intr), len(sample.stack_user)) == (2, 3, 256)
    assert sample.code_page_size >= mmap.PAGESIZE


def test_side_band_records(spawn):
    child = spawn("sh", "-c", "echo ready; read line; /bin/true; exit 0", ready=True)
    cpu = min(os.sched_getaffinity(0))
    os.sched_setaffinity(child.pid, {cpu})
    kinds = dict.fromkeys(
        ["task", "comm", "mmap", "mmap2", "inherit", "inherit_stat", "sample_id_all", "context_switch"], 1
    )
    attr = parse_event("page-faults:u").attr(sample_type=SampleType.TID | SampleType.TIME | SampleType.CPU, **kinds)
    # When all of a task's events are inherited, the kernel may swap them with its child's, and the exit
    # record then comes from the wrong one of the two. An event that is not inherited prevents that.
    unshared = Event(parse_event("dummy:u").attr(), child.pid)
    with unshared, Event(attr, child.pid, cpu) as event, Ring(event) as ring:
        child.communicate("\n")
        records = list(ring.records())

    def of(kind):
        return [record for record in records if isinstance(record, kind)]

    [fork], [comm], [final] = of(perf.Fork), of(perf.Comm), of(perf.Read)
    assert fork.parent_pid == child.pid
    assert (comm.pid, comm.comm, comm.is_exec) == (fork.pid, b"true", True)
    assert final.pid == fork.pid and final.read.values[0] > 10
    assert os.stat("/bin/true").st_ino in [mapping.inode for mapping in of(perf.Mmap)]
    assert {record.pid for record in of(perf.Exit)} == {child.pid, fork.pid}
    assert {switch.out for switch in of(perf.Switch)} == {True, False}
    assert all(record.cpu == cpu and record.time for record in records)


def test_records_that_software_events_do_not_give():
    attr = perf.Attr(sample_type=SampleType.BRANCH_STACK | SampleType.WEIGHT, branch_sample_type=1 << 17)
    data = struct.pack("IHH6Q", 9, 0, 56, 1, 99, 10, 20, 0, 7) + struct.pack("IHHQ", 77, 0, 16, 5)
    sample, other = Decoder(attr).records(data)
    assert (sample.branch_stack, sample.weight) == ([(10, 20, 0)], 7)
    assert (other.type, other.body) == (77, struct.pack("Q", 5))
    with pytest.raises(ValueError, match="cut short"):
        list(Decoder(attr).records(data[:-1]))


def test_a_scaled_count_is_absent_until_it_runs_and_never_falls():
    scaler = Scaler()
    assert [scaler.update(*read) for read in [(0, 10, 0), (100, 20, 5), (110, 30, 15), (110, 40, 15)]] == [
        None,
        400,
        410,
        410,
    ]


@pytest.mark.parametrize(
    ("fields", "pid", "code", "message"),
    [
        ({}, 2**22 + 1, errno.ESRCH, "does not exist"),
        ({"freq": 1, "sample_freq": 10**9}, 0, errno.EINVAL, "perf_event_max_sample_rate"),
        ({"inherit": 1, "sample_type": SampleType.READ, "sample_period": 10**6}, 0, errno.EINVAL, "SampleType.TID"),
        ({"inherit_thread": 1}, 0, errno.EINVAL, "needs inherit"),
        ({"config": 999}, 0, errno.ENOENT, "does not offer"),
    ],
)
def test_a_refusal_names_its_cause(fields, pid, code, message):
    with pytest.raises(PerfError, match=message) as refusal:
        Event(parse_event("task-clock:u").attr(**fields), pid)
    assert refusal.value.errno == code


@pytest.mark.parametrize(
    ("code", "status", "paranoid", "uid_map", "message"),
    [
        (errno.EACCES, f"CapEff:\t{1 << 38:x}", 3, "0 0 4294967295", "sysctl kernel.perf_event_paranoid=2"),
        (errno.EPERM, "Seccomp:\t2", 2, "0 0 4294967295", "seccomp"),
        (errno.EACCES, f"CapEff:\t{2**41 - 1:x}", 2, "0 1000 1", "user namespace"),
        (errno.EACCES, "CapEff:\t0", 2, "0 0 4294967295", "grant CAP_PERFMON"),
        (errno.EACCES, f"CapEff:\t{1 << 38:x}", 2, "0 0 4294967295", "security module"),
    ],
)
def test_one_errno_has_many_causes(tmp_path, code, status, paranoid, uid_map, message):
    for name, text in {
        "self/status": status,
        "self/uid_map": uid_map,
        "sys/kernel/perf_event_paranoid": paranoid,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert message in explain_open(code, perf.Attr(), 41, 0, tmp_path)
