"""Derives a segment's Python samples from its samples: the same ones, with their Python frames alone."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hrrd.archive.format.segment import Ints, SampleRows, Segment
from hrrd.records import CPU_TIME


def with_python_samples(segment: Segment) -> Segment:
    """A segment that has py-spy's samples keeps those. Samples that say nothing of time give none."""
    rows, known, times = segment.samples, segment.definitions, sample_times(segment)
    if len(segment.python_samples.time_ns) or times is None or not (innermost := known.innermost_python).any():
        return segment
    # Each node with a Python frame gets a twin, whose caller is the twin of the next such node.
    nodes = np.flatnonzero(innermost == np.arange(len(innermost)))[1:]
    twins = np.zeros_like(innermost)
    twins[nodes] = len(innermost) + np.arange(len(nodes))
    definitions = replace(
        known,
        node_parent=np.concatenate((known.node_parent, twins[innermost[known.node_parent[nodes]]])),
        node_frame=np.concatenate((known.node_frame, known.node_frame[nodes])),
    )
    stacks = twins[innermost[rows.stack]]
    kept = stacks > 0
    python = SampleRows(rows.time_ns[kept], rows.thread[kept], stacks[kept], times[kept], [], rows.end[kept])
    return replace(segment, definitions=definitions, python_samples=python, python_is_derived=True)


def sample_times(segment: Segment) -> Ints | None:
    """The CPU time that each sample stands for, if that is known."""
    counters, rows = segment.head.capture.counters, segment.samples
    if counters[0].is_time:
        return rows.weight
    return next(
        (deltas for counter, deltas in zip(counters, rows.deltas, strict=False) if counter.name == CPU_TIME), None
    )
