"""A made-up training job, written with the real writer."""

from hrrd.records import Batch, Counts, Reading, Series, StackSample, Thread, Wait
from tests.archive import synthetic
from tests.archive.synthetic import RESIDENT, SECOND, START_NS, Stacks

PERIOD = SECOND // 99
WALL_NS = 1_772_334_720 * SECOND  # 2026-03-01T03:12:00Z
HOSTILE = [
    "</script><script>document.body.dataset.hacked=1</script>",
    "\x1b[2J\x1b]0;title\x07",
    "semi;colon 7",
    "two\nlines",
    "bytes\\xff\\xfe",
    "<img src=x onerror=document.body.dataset.hacked=1>",
]
PYTHON_SCRIPT = """\
import sys, time, zlib
def squeeze(data):
    while time.process_time() < float(sys.argv[1]):
        zlib.compress(data)
squeeze(str(list(range(50_000))).encode())
"""


def write_rank(
    base, *, rank=0, idle_tenths=6, seconds=20, own=True, loader="decode", comm="train", sampled_s=None, engine="ccs0"
):
    """In each second the loader works and the GPU idles for `idle_tenths`; then the trainer launches kernels."""
    pid, bdf, stacks = 100 + 10 * rank, f"0000:0{rank + 1}:00.0", Stacks()
    trainer, child = Thread(pid, comm), Thread(pid + 1, comm)
    series = [Series("gpu_engine_busy", "counter", "ns", (("pci_bdf", bdf), ("engine", engine)))]
    series += [Series("gpu_process_busy", "counter", "ns", (("pci_bdf", bdf), ("engine_class", "compute")))] * own
    ours, theirs, idle_ns = [], [], idle_tenths * SECOND // 10
    for start in range(START_NS, START_NS + seconds * SECOND, SECOND):
        batches = Batch(), Batch()
        for n in range(99):
            is_idle = n * PERIOD + 1 < idle_ns
            stack, thread = (stacks(loader, "load", "main"), child) if is_idle else (stacks("launch", "main"), trainer)
            batches[is_idle].samples.append(
                StackSample(start + n * PERIOD + 1, thread, stack, PERIOD, (PERIOD, 5 * is_idle, 0))
            )
        for batch, thread in zip(batches, (trainer, child), strict=True):
            totals = [sum(sample.deltas[at] for sample in batch.samples) for at in range(3)]
            batch.counts.append(Counts(start + SECOND, SECOND, thread, 0, 0, totals))
        batches[0].waits.append(Wait(start + idle_ns, idle_ns, trainer, stacks("next_batch", "main"), idle_ns, False))
        batches[0].readings.append(Reading(start + SECOND, SECOND, RESIDENT, 1 << 30))
        for tenth in range(10):
            value = (tenth >= idle_tenths) * SECOND // 10
            batches[0].readings += [Reading(start + (tenth + 1) * SECOND // 10, SECOND // 10, s, value) for s in series]
        for batch in batches if sampled_s and start >= START_NS + sampled_s * SECOND else ():
            batch.samples.clear()
        ours.append(batches[0])
        theirs.append(batches[1])
    labels = {"slurm_job": "7", "rank": str(rank)}
    with synthetic.wall_clock(WALL_NS):
        synthetic.write(base, ours, synthetic.process(pid, comm, labels=labels))
        synthetic.write(
            base, theirs, synthetic.process(pid + 1, "loader", parent_pid=pid, start_ticks=101, labels=labels)
        )
    return base
