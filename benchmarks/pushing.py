"""`hrrd serve --push`, against the tests' stand-in for a store. Here sleeping is the measurement."""

import os
import signal
import time

from benchmarks.bench import resident_mb
from hrrd.host.procfs import process_cpu_ns
from tests.archive import synthetic
from tests.push.stores import StandInStore, archive_totals, pusher_of
from tests.support import HRRD, wait_for

OUTAGE_S, STEADY_S = 300, 60


def push_outage(bench):
    """the store is down for five minutes; the pusher is killed meanwhile, and again just before an answer"""

    def kill_before_the_answer():
        store.on_stored = lambda: None
        os.kill(pusher_of(daemon), signal.SIGKILL)

    store, target = bench.enter_context(StandInStore()), bench.start("naps", 10_000)
    daemon = bench.serve("--pid", target.pid, "--off-cpu", "--push", store.url)
    target.stdin.write("\n")
    wait_for(lambda: len(store.profiles) >= 4, "profiles")
    store.is_down = True
    time.sleep(OUTAGE_S / 2)
    os.kill(pusher_of(daemon), signal.SIGKILL)
    time.sleep(OUTAGE_S / 2)
    bench.note("lag at the end of the outage, s", daemon.value("hrrd_push_lag_seconds"))
    bench.note("failed requests", daemon.value("hrrd_push_failures_total"))
    store.on_stored, store.is_down, back_s = kill_before_the_answer, False, time.monotonic()
    wait_for(lambda: daemon.value("hrrd_push_lag_seconds") < 20, "the pusher to catch up", 300)
    bench.note("time to catch up, s", time.monotonic() - back_s)
    bench.note("restarts of the pusher", daemon.value("hrrd_push_restarts_total"))
    bench.note("samples that the capture lost", daemon.value("hrrd_lost_samples_total"))
    daemon.stop()
    sent, archived = store.totals(), archive_totals(daemon.out)
    repeated = len(store.profiles) - len(distinct := {(one.type, one.start_ns): one for one in store.profiles})
    for kind, sent_ns, archived_ns in zip(("CPU", "off-CPU"), sent, archived, strict=True):
        bench.note(f"{kind} time in the archive, s", archived_ns / 1e9)
        bench.note(f"{kind} time that the store has beyond that, s", (sent_ns - archived_ns) / 1e9)
    bench.note("profiles that came twice", repeated)
    assert sum(one.stacks.total() for one in distinct.values()) == sum(archived) and repeated <= 4


def push_cost(bench):
    """the pusher of one PyTorch process, of 20,000 finished processes, and of a backlog with stacks 100 deep"""

    def note_steady(name, pid):
        before_ns = process_cpu_ns(pid)
        time.sleep(STEADY_S)
        bench.note(f"{name}: % of one CPU", 100 * (process_cpu_ns(pid) - before_ns) / 1e9 / STEADY_S)
        bench.note(f"{name}: resident MB", resident_mb(pid))

    store, target = bench.enter_context(StandInStore()), bench.start("torch", 1000)
    daemon = bench.serve("--pid", target.pid, "--push", store.url)
    target.stdin.write("\n")
    wait_for(lambda: len(store.profiles) >= 4, "profiles", 120)
    before = daemon.value("hrrd_push_sent_bytes_total")
    note_steady("PyTorch", pusher_of(daemon))
    bench.note("PyTorch: kB sent a second", (daemon.value("hrrd_push_sent_bytes_total") - before) / 1e3 / STEADY_S)
    daemon.stop()
    target.kill()

    with synthetic.wall_clock(time.time_ns() - 1800 * 10**9):
        synthetic.write(bench.folder / "backlog", synthetic.busy(600, 99, stacks=4000, depth=100))
        batches = list(synthetic.busy(1, 5, stacks=4))
        for pid in range(1, 20_001):
            synthetic.write(bench.folder / "crowd", batches, synthetic.process(pid))
    for protocol in ("pyroscope", "otlp"):
        cost, _ = bench.hrrd("push", "backlog", "--to", store.url, "--protocol", protocol)
        bench.note(f"backlog, {protocol}: CPU time for a sample, µs", cost.cpu_s * 1e6 / (600 * 99))
    store.profiles.clear()
    pusher = bench.spawn(*HRRD, "push", "crowd", "--to", store.url, "--follow")
    wait_for(lambda: store.totals()[0] == 20_000 * 10**9, "all profiles", 300)
    time.sleep(5)
    note_steady("20,000 finished", pusher.pid)
    bench.note("20,000 finished: cursor, kB", os.stat(*bench.folder.glob("crowd/.push-*/*")).st_size / 1e3)


ALL = (push_outage, push_cost)
