"""`hrrd explain` on a long job, and how soon the daemon notices a hang."""

import random
import time

from benchmarks.reading import timed
from hrrd.analysis.query import Query
from hrrd.analysis.selection import Selection
from hrrd.gpu_series import ENERGY, ENGINE_BUSY, FREQUENCY, PROCESS_BUSY, SM_ACTIVE
from hrrd.records import RESIDENT, Batch, Counts, Frame, Reading, Stack, StackSample, Thread, Wait
from tests.archive import synthetic
from tests.archive.synthetic import SECOND, START_NS
from tests.prometheus import Prometheus
from tests.support import ROOT, explain, wait_for
from tests.zoo.cases import CASES, RECORDINGS
from tests.zoo.running import Run

_REPEATED_S, _WORKERS = 8, 4


def _last_seconds(segments, end_ns):
    """A real process's rows, each with its time from the start of the stretch that is repeated."""
    start_ns, rows = end_ns - _REPEATED_S * SECOND, []
    for segment in segments:
        known = segment.definitions
        for table in (segment.samples, segment.waits):
            for at, time_ns in enumerate(table.time_ns.tolist()):
                if start_ns < time_ns <= end_ns:
                    thread, stack = known.thread(table.thread[at]), known.stack(table.stack[at], table.end[at])
                    wait = table is segment.waits and (table.span_ns[at], table.weight_ns[at], table.preempted[at])
                    rows.append((time_ns - start_ns, thread, stack, wait and tuple(map(int, wait))))
    return sorted(rows, key=lambda row: row[0])


def _readings(end_ns, own_gpu, rng):
    """A second's. A process has its own GPU's ten times as often as those of the seven others."""
    yield Reading(end_ns, SECOND, RESIDENT, 1 << 30)
    for gpu in range(8):
        bdf, count = f"0000:0{gpu + 1}:00.0", 10 if gpu == own_gpu else 1
        series = [ENGINE_BUSY.series(bdf, engine="sm"), SM_ACTIVE.series(bdf), ENERGY.series(bdf)]
        series += [FREQUENCY.series(bdf, kind="actual"), *[PROCESS_BUSY.series(bdf, engine_class="sm")] * (count > 1)]
        for span_ns, time_ns in ((SECOND // count, end_ns - number * SECOND // count) for number in range(count)):
            yield from (Reading(time_ns, span_ns, each, span_ns - rng.randrange(1000)) for each in series)


def _an_hour_of(rows, old_pid, pid, own_gpu=None):
    """Each sample's innermost address is one of 50, so that stacks are as varied as a real hour's."""
    rng, varied, period = random.Random(pid), {}, SECOND // 19
    threads = {row[1].tid: Thread(row[1].tid - old_pid + pid, row[1].name) for row in rows}
    for start_ns in range(START_NS, START_NS + 3600 * SECOND, _REPEATED_S * SECOND):
        batches = [Batch() for _ in range(_REPEATED_S)]
        for after_ns, thread, stack, wait in rows:
            batch, time_ns, thread = batches[(after_ns - 1) // SECOND], start_ns + after_ns, threads[thread.tid]
            if wait:
                batch.waits.append(Wait(time_ns, wait[0], thread, stack, wait[1], bool(wait[2])))
                continue
            if (key := (stack, rng.randrange(50))) not in varied:
                leaf = [
                    Frame(f.module, f.offset + key[1] * (f.module.path[0] == "/"), f.function) for f in stack.frames[:1]
                ]
                varied[key] = Stack((*leaf, *stack.frames[1:]), stack.end)
            batch.samples.append(StackSample(time_ns, thread, varied[key], period, (period, 0, 0)))
        for second, batch in enumerate(batches, 1):
            batch.readings += _readings(start_ns + second * SECOND, own_gpu, rng)
            for thread in threads.values():
                cpu_ns = period * sum(sample.thread is thread for sample in batch.samples)
                batch.counts.append(Counts(start_ns + second * SECOND, SECOND, thread, 0, 0, (cpu_ns, 0, 0)))
        yield from batches


def _rows_of(name, **filters):
    with Selection([str(RECORDINGS / f"{name}.hrrd")], **filters).open() as selected:
        entry = selected.entries[0]
        return _last_seconds(
            Query(selected).narrowed([entry]).segments(), entry.summary.last_ns - 2 * SECOND
        ), entry.pid


def explain_an_hour(bench):
    """of 8 ranks with 4 busy loader workers each and a GPU: 8 s of the zoo's recordings, repeated"""
    worker = _rows_of("vision-data-loader", comm="pt_data_worker")
    for rank in range(8):
        pid, labels = 10_000 * (rank + 1), {"rank": str(rank)}
        own = _rows_of("vision-straggler", comm="python", labels={"rank": str(int(rank == 5))})
        synthetic.write(
            bench.folder / "hour", _an_hour_of(*own, pid, rank), synthetic.process(pid, "python", labels=labels)
        )
        for child in range(pid + 1000, pid + 1000 * (_WORKERS + 1), 1000):
            info = synthetic.process(child, "pt_data_worker", parent_pid=pid, start_ticks=200, labels=labels)
            synthetic.write(bench.folder / "hour", _an_hour_of(*worker, child), info)
    first = explain(bench.folder / "hour")["findings"][0]
    assert (first["kind"], first["ranks"], first["function"]) == ("straggler", [5], "sort_boxes"), first
    bench.note("MB of archive", sum(path.stat().st_size for path in bench.folder.rglob("*.bin")) / 1e6)
    timed(bench, "explain", "explain", "hour")
    timed(bench, "report", "report", "hour")


def noticing(bench):
    """seconds from the start of a fault to its series, or for a hang to the firing of its alert in Prometheus"""
    queries = {"hang": 'ALERTS{alertname="JobHung", alertstate="firing"}', "straggler": "hrrd_finding_active"}
    for number in bench.rounds:
        for name in ("vision-hang", "language-hang", "vision-straggler", "language-straggler"):
            case = CASES[name]._replace(seconds=3600)
            (folder := bench.folder / f"{name}-{number}").mkdir()
            with Run(case, folder, bench.torch) as run:
                daemon, _ = run.start_under_serve()
                prometheus = Prometheus(run.spawn, folder, daemon.url, ROOT / "monitoring/alerts.yaml", interval="15s")
                wait_for(lambda: time.sleep(0.5) or prometheus.query(queries[case.kind]), "the finding", 200)  # noqa: B023
                now_ns = time.monotonic_ns()
                run.kill_job()
                daemon.stop()
            bench.note(name, (now_ns - explain(daemon.out)["findings"][0]["start_ns"]) / 1e9)


ALL = (explain_an_hour, noticing)
