"""The real recorder, and the daemon's real policies, on a made-up host."""

from dataclasses import dataclass, field

from hrrd.capture.interfaces import Policy, Sink, UnitCosts
from hrrd.capture.planner import Planner
from hrrd.capture.recorder import Recorder
from hrrd.config.capture import CaptureOptions
from hrrd.config.settings import load_settings
from hrrd.daemon.main import STEP_S, recorder_settings
from hrrd.daemon.metrics.process import ProcessCollector
from hrrd.daemon.metrics.totals import MetricTotals
from hrrd.gpu import GpuMonitor
from hrrd.gpu.processes.users import GpuUsers
from hrrd.host.children import UnchargedChildren
from hrrd.policy.rules import RulePolicy
from hrrd.policy.runner import PolicyRunner
from hrrd.records import Note, ProcessInfo
from tests.fakes.perf import Records, ReplayRings, fake_plan
from tests.fakes.system import SECOND
from tests.support import wait_for

UNIT_COSTS = UnitCosts(switch_ns=1000, wait_ns=3000, sample_ns=10_000, inherited_event_ns=2000)


@dataclass
class Kept:
    """What the sinks were given for one process, from the opening of its folder to its end."""

    info: ProcessInfo
    batches: list = field(default_factory=list)
    end: Note | None = None

    def rows(self, kind):
        return [row for batch in self.batches for row in getattr(batch, kind)]

    def notes(self, kind):
        return [note.details for note in self.rows("notes") if note.kind == kind]

    def cpu_ns(self, thread_name=None):
        return sum(row.deltas[0] for row in self.rows("counts") if thread_name in (None, row.thread.name))

    def modules(self):
        """Of each sample's innermost frame."""
        return [sample.stack.frames[0].module.path for sample in self.rows("samples")]

    def reason(self, source):
        return next((status.reason for status in self.info.sources if status.source == source), None)


class MemorySink(Sink):
    def __init__(self):
        self.kept, self._open = [], {}

    def describe(self, process, info, *, is_alive):
        if process not in self._open:
            self._open[process] = Kept(info)
            self.kept.append(self._open[process])
        self._open[process].info = info

    def write(self, process, batch):
        self._open[process].batches.append(batch)

    def end(self, process, end):
        self._open.pop(process).end = end


class RecorderRig:
    """As `hrrd record` uses the engine."""

    def __init__(self, system, kernel, policy=None, sinks=()):
        self.system, self.procfs, self.kernel = system, system.procfs, kernel
        self.rings, self.sink = ReplayRings(system.clock), MemorySink()
        self.recorder = Recorder(system, self.rings, GpuMonitor(), [*sinks, self.sink], policy or Policy())
        self._is_closed = False

    def attach(self, process, support=None, **options):
        plan = fake_plan(CaptureOptions(**{"stacks": "fp", **options}), **support or {})
        self.recorder.open_folder(self.recorder.attach(self.procfs.stat(process.pid), self.recorder.new_strategy(plan)))
        self.run(1)

    def records(self, process):
        return Records(self.kernel, self.system.clock, process)

    def replay(self, *records):
        self.rings.records += records
        self.recorder.drain()

    def fork(self, parent, **fields):
        child = self.procfs.spawn(parent.comm, parent, **fields)
        self.replay(self.records(child).fork())
        return child

    def exec(self, process, comm):
        process.comm = comm
        self.replay(self.records(process).exec(comm))

    def exit(self, process):
        records = self.records(process)
        self.replay(records.exit_counts(process.main.cpu_ns), records.exit())
        self.procfs.kill(process)

    def run(self, seconds):
        until_ns = self.system.clock.ns + seconds * SECOND
        while self.system.clock.ns < until_ns:
            self.procfs.pass_time(int(STEP_S * SECOND))
            self.step()

    def step(self):
        self.recorder.step()

    def kept(self, process):
        """Its latest folder, or None."""
        return next((kept for kept in reversed(self.sink.kept) if kept.info.id.pid == process.pid), None)

    def is_capturing(self, process):
        return (kept := self.kept(process)) is not None and kept.end is None

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            self.recorder.close()


class DaemonRig(RecorderRig):
    """As `hrrd serve` uses it. `gpu_pids` are the processes that a driver names as its users."""

    def __init__(self, system, kernel, config_path, config, sinks=(), make_plan=fake_plan):
        self._config_path, self.gpu_pids = config_path, set()
        settings, planner = self._load(config), Planner(make_plan, lambda _: UNIT_COSTS)
        wait_for(planner.unit_costs, "the calibration")
        self.totals, rules = (
            MetricTotals(system.clock, settings.max_series, settings.series_grace),
            RulePolicy(system, settings),
        )
        super().__init__(system, kernel, rules, [*sinks, self.totals])
        self._gpu_users = GpuUsers(system.procfs, lambda: True, lambda: self.gpu_pids, lambda pid: b"")
        self.uncharged = UnchargedChildren()
        self.policies = PolicyRunner(system, self.recorder, rules, planner, self._gpu_users, settings, self.uncharged)
        self.reload(config)
        self.step()

    def _load(self, config):
        self._config_path.write_text(f'stacks = "fp"\n{config}')
        return load_settings(str(self._config_path))

    def reload(self, config):
        settings = self._load(config)
        self.recorder.configure(recorder_settings(settings, self.system))
        self.policies.configure(settings, filter(None, map(self.procfs.stat, settings.pids)))
        self.policies.strategies.review(now=True)

    def step(self):
        super().step()
        if self.gpu_pids:
            self._gpu_users.step(forced=True)
        if self.policies.turn():
            self.totals.sweep()

    def plan(self, process):
        return self.recorder.processes[process.pid].plan

    def series(self, name, **labels):
        samples = (sample for family in ProcessCollector(self.totals).collect() for sample in family.samples)
        return [s for s in samples if s.name == name and all(s.labels.get(k) == str(v) for k, v in labels.items())]

    def value(self, name, **labels):
        return sum(sample.value for sample in found) if (found := self.series(name, **labels)) else None
