"""Tells the waits that hold a job up from those of threads that only have nothing to do."""

from __future__ import annotations

import numpy as np

from hrrd.analysis.call_paths import CallPaths
from hrrd.analysis.marks import Mark
from hrrd.analysis.tree import sum_by
from hrrd.archive.format.segment import Ints, Segment
from hrrd.records import CPU_TIME

IDLE_SHARE = 0.01
"""A thread other than the main one is an idle helper if it uses less than this share of a CPU."""
_IDLE_IN_A_LIBRARY_SHARE = 0.25  # as the threads that carry a collective or feed a queue are


def telling_sleep_ns(segment: Segment) -> Ints:
    """Each wait's weight if it was a sleep, but 0 for an idle helper, an idle loader worker and a launcher."""
    waits, counts, pid = segment.waits, segment.counts, segment.head.process.id.pid
    threads, thread_at = np.unique(np.concatenate((waits.thread, counts.thread)), return_inverse=True)
    of_waits, of_counts = np.split(thread_at, [len(waits.thread)])
    is_helper = np.array([segment.definitions.thread(number).tid != pid for number in threads.tolist()], bool)
    cpu_share = np.ones(len(threads))
    for counter, deltas in zip(segment.head.capture.counters, counts.deltas, strict=True):
        if counter.name == CPU_TIME:
            waited_ns = sum_by(of_waits, waits.weight_ns, len(threads))
            cpu_share = sum_by(of_counts, deltas, len(threads)) / np.maximum(1, waited_ns)
    paths = CallPaths()
    path, marks = paths.classify(segment.definitions, waits.stack)
    is_own = np.array(paths.own)[path] > 0
    is_idle = is_helper[of_waits] & (cpu_share[of_waits] < np.where(is_own, IDLE_SHARE, _IDLE_IN_A_LIBRARY_SHARE))
    is_launcher = (marks & Mark.JOIN > 0) & ~is_own
    is_idle_worker = (marks & Mark.LOADER_WORKER > 0) & (marks & Mark.INPUT > 0)
    return np.where(waits.preempted | is_idle | is_launcher | is_idle_worker, 0, waits.weight_ns)
