"""Adds time up by function of the user's own code, on the CPU and asleep."""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np

from hrrd.analysis.call_paths import CallPaths
from hrrd.analysis.results import OwnFunction, TimedLine
from hrrd.analysis.telling_waits import telling_sleep_ns
from hrrd.archive.format.segment import Ints, Segment
from hrrd.archive.read.python_samples import sample_times

_FUNCTIONS_KEPT, _LINES_KEPT = 100, 5


class OwnFunctions:
    """A function's own time is that of its lines, with the library code that they call."""

    def __init__(self) -> None:
        self._paths = CallPaths()
        self._on_cpu_ns: Counter[int] = Counter()
        self._asleep_ns: Counter[int] = Counter()

    def add(self, segment: Segment) -> None:
        has_py_spy = len(segment.python_samples.stack) > 0 and not segment.python_is_derived
        samples = segment.python_samples if has_py_spy else segment.samples
        if len(samples.stack) and (times := samples.weight if has_py_spy else sample_times(segment)) is not None:
            self._add(self._on_cpu_ns, segment, samples.stack, times)
        if len(segment.waits.stack):
            self._add(self._asleep_ns, segment, segment.waits.stack, telling_sleep_ns(segment))

    def _add(self, sums: Counter[int], segment: Segment, stacks: Ints, times: Ints) -> None:
        used = np.flatnonzero(by_stack := np.bincount(stacks, times))
        paths = self._paths.paths_of(segment.definitions, used)
        by_path = np.bincount(np.array(self._paths.own)[paths], by_stack[used])
        sums.update({path: int(by_path[path]) for path in np.flatnonzero(by_path).tolist() if path})

    def results(self) -> list[OwnFunction]:
        """By total time."""
        totals: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
        lines: dict[tuple[str, str], Counter[int | None]] = defaultdict(Counter)
        for column, sums in enumerate((self._on_cpu_ns, self._asleep_ns)):
            for path, time_ns in sums.items():
                function, file, line = self._paths.places[path]
                lines[function, file][line] += time_ns
                frames = (frame for frame in self._paths.outermost_first(path) if self._paths.own[frame] == frame)
                for caller in {self._paths.places[frame][:2] for frame in frames}:
                    totals[caller][column] += time_ns
        return [
            OwnFunction(
                function=key[0],
                file=key[1],
                total_on_cpu_ns=totals[key][0],
                total_asleep_ns=totals[key][1],
                own_ns=lines[key].total(),
                lines=[TimedLine(line=line, time_ns=ns) for line, ns in lines[key].most_common(_LINES_KEPT) if line],
            )
            for key in sorted(totals, key=lambda key: (-sum(totals[key]), key))[:_FUNCTIONS_KEPT]
        ]
