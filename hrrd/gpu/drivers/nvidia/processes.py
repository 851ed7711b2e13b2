"""The processes on one NVIDIA GPU: their memory from NVML's lists, and their shares from its samples."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from hrrd.gpu.counters import Usage
from hrrd.gpu.drivers.nvidia.handle import NvmlHandle
from hrrd.gpu.drivers.nvidia.utilization import StampClock
from hrrd.gpu.nvml import NvmlError, NvmlNotOfferedError
from hrrd.gpu.processes.clients import Client, ClientEngine
from hrrd.gpu_series import SECOND_NS
from hrrd.records import Reading

_LIST_EVERY_NS = 10 * SECOND_NS
_LIST_SOONEST_NS = 19 * SECOND_NS // 10
_MEMORY_CHANGE = 64 << 20  # less than any CUDA context takes
_MAX_STRANGERS = 4096
_CLASSES = ("sm", "enc", "dec")


class NvidiaProcesses:
    """Follows the processes on a GPU or, in MIG mode, on its instances.

    A list takes the locks of all GPUs (GPU_GET_PIDS), and so holds up every job on the host. It is asked for seldom,
    and sooner only when the used memory has changed or a sample names a new process.
    """

    def __init__(self, devices: Sequence[NvmlHandle], corrections: Counter[str], *, has_samples: bool) -> None:
        self._devices, self._corrections, self._has_samples = devices, corrections, has_samples
        self._memory: dict[tuple[int, int | None], int | None] = {}
        self._listed_ns = self._listed_at_bytes = self._measured_ns = self._cursor_us = 0
        self._list_wait_ns = 0
        self._strangers: set[int] = set()
        self._has_new_pid = False
        self._usage: dict[tuple[int, str], Usage] = {}
        self._busy_ns: Counter[str] = Counter()
        self._covered_ns = 0
        self.list_error: NvmlError | None = None
        self.samples_error: NvmlError | None = None

    @property
    def pids(self) -> set[int]:
        return {pid for pid, _ in self._memory}

    def note_engines(self, readings: list[Reading]) -> None:
        """The processes' samples cover the same periods as these, and cannot add up to more."""
        for time_ns, span_ns, series, busy_ns in readings:
            name = dict(series.labels)["engine"]
            self._busy_ns[name] += busy_ns
            if name == "sm":
                self._measured_ns, self._covered_ns = self._measured_ns or time_ns - span_ns, time_ns

    def read(self, now_ns: int, pids: Collection[int], used_bytes: int, newest_stamp_us: int) -> list[Client]:
        span_ns, self._measured_ns = self._covered_ns - self._measured_ns, self._covered_ns
        busy_ns, self._busy_ns = self._busy_ns, Counter()
        is_in_step = newest_stamp_us > 0  # without a ring, the engines' readings are of other periods
        samples = self._samples(was_idle=not +busy_ns, newest_stamp_us=newest_stamp_us) if span_ns else None
        sampled = set(samples or ())
        self._has_new_pid |= bool(sampled - self.pids - self._strangers)
        has_changed = self._has_new_pid or abs(used_bytes - self._listed_at_bytes) >= _MEMORY_CHANGE
        wait_ns = _LIST_SOONEST_NS if has_changed else self._list_wait_ns
        if not self._listed_ns or now_ns - self._listed_ns >= wait_ns:
            self._listed_ns, self._listed_at_bytes, self._has_new_pid = now_ns, used_bytes, False
            self._list_wait_ns = min(max(2 * self._list_wait_ns, _LIST_SOONEST_NS), _LIST_EVERY_NS)
            self._list(sampled)
        clients, usage = [], {}
        for (pid, instance), size in self._memory.items():
            if pid not in pids:
                continue
            engines = {}
            for name in _CLASSES:
                latest = None
                if samples is not None and (pid, name) in self._usage:
                    percents = [getattr(sample, f"{name}Util") for sample in samples.get(pid, ())] or [0]
                    own_ns = span_ns * sum(percents) // (100 * len(percents))
                    latest = Usage(min(own_ns, busy_ns[name]) if name == "sm" and is_in_step else own_ns, span_ns)
                usage[pid, name] = self._usage.get((pid, name), Usage()).plus(*(latest or Usage()))
                engines[name] = ClientEngine(name, 1, usage[pid, name], latest)
            memory = {} if size is None else {"vram": {"resident": size}}
            clients.append(Client(pid, None, engines, memory, tile=instance, measured_ns=self._measured_ns))
        self._usage = usage
        return clients

    def _list(self, sampled: set[int]) -> None:
        self._memory, self.list_error = {}, None
        for device in self._devices:
            try:
                listed = device.ask("ComputeRunningProcesses")
            except NvmlError as error:
                self.list_error = error
                continue
            if listed:  # MPS has a server among these, and its clients in a list of their own
                with contextlib.suppress(NvmlError):
                    listed += device.ask("MPSComputeRunningProcesses")
            if device.instance is None:
                with contextlib.suppress(NvmlError):
                    listed += device.ask("GraphicsRunningProcesses")
            # A process that is in several lists has the same memory in each.
            self._memory |= {(process.pid, device.instance): process.usedGpuMemory for process in listed}
        # A process outside our pid namespace is in the samples, under its pid on the host, and in no list.
        self._strangers = (sampled | self._strangers if len(self._strangers) < _MAX_STRANGERS else sampled) - self.pids

    def _samples(self, *, was_idle: bool, newest_stamp_us: int) -> dict[int, list[Any]] | None:
        """The new samples by pid, which leave out idle processes; None where the processes' shares are unknown."""
        if not self._has_samples or isinstance(self.samples_error, NvmlNotOfferedError):
            return None
        since_us = self._cursor_us if StampClock().monotonic_ns(self._cursor_us) else 0  # or the clock was set back
        self._cursor_us = newest_stamp_us or since_us
        if was_idle and newest_stamp_us:
            return {}
        try:
            samples = self._devices[0].ask("ProcessUtilization", since_us)
        except NvmlError as error:
            self.samples_error = None if error.code == "NOT_FOUND" else error
            return {} if was_idle and self.samples_error is None else None
        self.samples_error, clock, by_pid = None, StampClock(), defaultdict(list)
        for sample in samples:
            # The driver also returns entries that it never filled in (Syllo/nvtop#110).
            if clock.monotonic_ns(sample.timeStamp) and max(sample.smUtil, sample.encUtil, sample.decUtil) <= 100:
                by_pid[sample.pid].append(sample)
                self._cursor_us = max(self._cursor_us, sample.timeStamp)
            else:
                self._corrections["rubbish"] += 1
        return by_pid or None
