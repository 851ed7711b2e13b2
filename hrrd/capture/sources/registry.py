"""The sources that a recorder has."""

from __future__ import annotations

from hrrd.capture.events.plan import Plan, WatchpointPlan
from hrrd.capture.sources.base import Source
from hrrd.capture.sources.crashes import CrashSource
from hrrd.capture.sources.exit_status import ExitStatusSource
from hrrd.capture.sources.gpu import GpuSource
from hrrd.capture.sources.launches import LaunchSource
from hrrd.capture.sources.memory import MemorySource
from hrrd.capture.sources.off_cpu import OffCpuSource
from hrrd.capture.sources.perf_maps import PerfMapSource
from hrrd.capture.sources.py_spy import PySpySource
from hrrd.capture.sources.python import PythonSource
from hrrd.capture.sources.run_queue import RunQueueSource
from hrrd.capture.sources.samples import SampleDecoder
from hrrd.capture.sources.sleeping_threads import SleepingThreadSource
from hrrd.capture.sources.stacks import StackSource
from hrrd.capture.sources.watchpoints import WatchpointDecoder
from hrrd.capture.strategies.base import StrategyContext
from hrrd.capture.strategies.table import StrategyTable
from hrrd.discovery.netlink import Netlink
from hrrd.gpu.monitor import GpuMonitor
from hrrd.stacks.client.maps import MappedFiles


class Sources:
    """Makes every source. Those that are fed with the kernel's records, or asked about an end, have a name."""

    def __init__(
        self,
        context: StrategyContext,
        strategies: StrategyTable,
        files: MappedFiles,
        gpu: GpuMonitor,
        netlink: Netlink | None,
    ) -> None:
        table, system = context.table, context.system
        memory = MemorySource(system)
        self.python = python = PythonSource(table)
        self.stacks = StackSource(table, files, python, context.costs)
        self.off_cpu = OffCpuSource(table, strategies, system, self.stacks)
        self.sleeping_threads = SleepingThreadSource(table, self.stacks, self.off_cpu, python)
        self.exit_status = ExitStatusSource(table, strategies, system.procfs, context.registry.fds, memory, netlink)
        self.crashes = CrashSource(table, strategies, self.stacks, self.exit_status)
        self.launches = LaunchSource(table, system.procfs, context.costs)
        self.all: tuple[Source, ...] = (
            GpuSource(table, gpu),
            python,
            PySpySource(context, strategies, python),
            self.stacks,
            PerfMapSource(table, self.stacks.namer),
            self.sleeping_threads,
            self.off_cpu,
            self.launches,  # after those that add stacks
            memory,
            RunQueueSource(system.procfs),
            self.crashes,
            self.exit_status,
        )
        self.decoders = {
            Plan.sample_kind: SampleDecoder(table, self.stacks),
            WatchpointPlan.sample_kind: WatchpointDecoder(table, self.stacks),
        }
