"""NVIDIA's driver, through NVML. It gives sampled percentages and no counters, so its busy times are estimates."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from hrrd.errors import HrrdError
from hrrd.gpu.counters import Usage
from hrrd.gpu.devices import Device
from hrrd.gpu.drivers.base import ASLEEP, WORKING, Driver, DriverSettings, DriverState
from hrrd.gpu.drivers.power import PowerGate
from hrrd.gpu.drivers.sensors import Sensor
from hrrd.gpu.engines import Engine
from hrrd.gpu.processes.clients import Client, ClientEngine
from hrrd.gpu.series import ENERGY, FREQUENCY, MEMORY_USED, POWER, SECOND_NS, THROTTLED
from hrrd.records import Reading, Series

_ENGINES = [Engine(name, name, sampled=True) for name in ("sm", "enc", "dec")]
_SHORTEST_PERIOD_NS = SECOND_NS // 20  # NVML renews its figures a few times a second at best
# nvmlClocksEventReasons, without those that mean idle or configured rather than held down.
_THROTTLE_REASONS = {
    "power_cap": 0x04,
    "hardware_slowdown": 0x08,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
}


class _NvmlError(HrrdError):
    """A call into NVML has failed.

    `code` is NVML's, without its NVML_ERROR_ prefix, for the few that are told apart.
    """

    def __init__(self, code: str | None, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Throttling(Sensor):
    """Reads why NVML says that a GPU's clocks are held down."""

    def __init__(self, pci_bdf: str, source: Callable[[], int]) -> None:
        super().__init__(THROTTLED.series(pci_bdf, reason="any"), source)
        self._reasons = {THROTTLED.series(pci_bdf, reason=name): bit for name, bit in _THROTTLE_REASONS.items()}
        self._seen = 0

    def read(self, now_ns: int, span_ns: int) -> list[Reading]:
        active = self._source() & sum(self._reasons.values())
        self._seen |= active
        levels = {self.series: active} | {s: active & bit for s, bit in self._reasons.items() if self._seen & bit}
        return [Reading(now_ns, span_ns, series, int(level > 0)) for series, level in levels.items()]


class Nvidia(Driver):
    """Reads one NVIDIA GPU."""

    def __init__(self, device: Device, settings: DriverSettings) -> None:
        super().__init__(device, settings)
        self.health = self.process_health = ASLEEP
        self._nvml: Any = None
        self._handle: Any = None
        self._engines_ns = self._processes_ns = self._busy_ns = self._newest_sample_us = 0
        self._usage: dict[tuple[int, str], Usage] = {}

    def _call(self, function: str, *arguments: object) -> Any:
        try:
            return getattr(self._nvml, function)(*arguments)
        except self._nvml.NVMLError as error:
            codes = ("NOT_SUPPORTED", "NOT_FOUND", "LIBRARY_NOT_FOUND", "FUNCTION_NOT_FOUND")
            code = next((code for code in codes if error.value == getattr(self._nvml, f"NVML_ERROR_{code}")), None)
            raise _NvmlError(code, f"{function} answered: {error}") from None

    def _ask(self, what: str, *arguments: object) -> Any:
        return self._call(f"nvmlDeviceGet{what}", self._handle, *arguments)

    def refresh(self, gate: PowerGate) -> None:
        if self._handle is None and not gate.suspended:
            self.health = self.process_health = self._connect()
        if self._handle is not None and not gate.suspended:
            super().refresh(gate)

    def _connect(self) -> DriverState:
        try:
            import pynvml
        except ImportError:
            return DriverState(
                "absent", "NVIDIA GPUs are read through NVML; install it with: pip install 'hrrd[nvidia]'"
            )
        self._nvml = pynvml
        try:
            self._call("nvmlInit")
        except _NvmlError as error:
            if error.code == "LIBRARY_NOT_FOUND":
                advice = "install the driver's utilities (containers: NVIDIA_DRIVER_CAPABILITIES=utility)"
                return DriverState("absent", f"libnvidia-ml.so.1 was not found; {advice}")
            return DriverState("failed", f"{error}; check that nvidia-smi works for this user")
        try:
            self._handle = self._call("nvmlDeviceGetHandleByPciBusId", self.device.pci_bdf)
        except _NvmlError as error:
            self._shut_down()
            advice = "a container sees only the GPUs that it was given"
            return DriverState("absent" if error.code == "NOT_FOUND" else "failed", f"{error}; {advice}")
        self.engines = _ENGINES
        return WORKING

    def find_sensors(self) -> Iterator[Sensor]:
        pci_bdf = self.device.pci_bdf
        energy = ENERGY.series(pci_bdf, domain="card")
        sources: dict[Series, Callable[[], int]] = {
            MEMORY_USED.series(pci_bdf, region="vram"): lambda: self._ask("MemoryInfo").used,
            FREQUENCY.series(pci_bdf, kind="actual"): lambda: self._ask("ClockInfo", self._nvml.NVML_CLOCK_SM),
        }
        if energy in self._sensors or self._supports("TotalEnergyConsumption"):
            sources[energy] = lambda: self._ask("TotalEnergyConsumption") * 1000
        else:
            sources[POWER.series(pci_bdf)] = lambda: self._ask("PowerUsage") * 1000
        yield from (Sensor(series, source) for series, source in sources.items())
        yield _Throttling(pci_bdf, lambda: self._ask("CurrentClocksThrottleReasons"))

    def _supports(self, what: str) -> bool:
        try:
            self._ask(what)
        except _NvmlError as error:
            return error.code not in ("NOT_SUPPORTED", "FUNCTION_NOT_FOUND")
        return True

    def read_engines(self, now_ns: int, gate: PowerGate) -> list[Reading]:
        self.pause = ASLEEP.reason if gate.suspended else None
        if self._handle is None or gate.suspended or now_ns - self._engines_ns < _SHORTEST_PERIOD_NS:
            return []
        self._engines_ns = now_ns
        readings, errors = [], []
        questions = ("UtilizationRates", "EncoderUtilization", "DecoderUtilization")
        for engine, what in zip(_ENGINES, questions, strict=True):
            try:
                answer = self._ask(what)
            except _NvmlError as error:
                errors.append(error)
                self.problems[engine.name] = str(error)
                self._sampled_ns.pop(self.busy_series(engine), None)
                continue
            self.problems.pop(engine.name, None)
            readings += self.sampled_busy(engine, now_ns, answer.gpu if engine.name == "sm" else answer[0])
        if len(errors) < len(_ENGINES):
            self.health = WORKING
        elif errors[0].code == "NOT_SUPPORTED":
            self.health = DriverState("absent", f"{errors[0]}, as it does in MIG mode")
        else:
            self.health = DriverState("failed", str(errors[0]))
        if any(reading.value for reading in readings):
            self._busy_ns = now_ns
        return readings

    def read_processes(self, now_ns: int, pids: Collection[int], gate: PowerGate) -> list[Client]:
        if self._handle is None or gate.suspended:
            return []
        self.process_health = self.host_pid_problem("NVML") or WORKING
        if self.process_health != WORKING:
            return []
        last_ns, self._processes_ns = self._processes_ns, now_ns
        try:
            # A process that both computes and draws is in both lists, with the same memory.
            listed = self._ask("ComputeRunningProcesses") + self._ask("GraphicsRunningProcesses")
        except _NvmlError as error:
            self.process_health = DriverState("failed", f"{error}. Only device-wide figures are kept")
            return []
        self.named_pids = {process.pid for process in listed}
        memory = {process.pid: process.usedGpuMemory for process in listed if process.pid in pids}
        samples = self._samples(was_idle=self._busy_ns <= last_ns)
        span_ns = now_ns - last_ns
        clients, usage = [], {}
        for pid, used in memory.items():
            engines = {}
            for name in (engine.name for engine in _ENGINES):
                latest = None
                if samples is not None and (pid, name) in self._usage:
                    percents = [min(getattr(one, f"{name}Util"), 100) for one in samples if one.pid == pid] or [0]
                    latest = Usage(span_ns * sum(percents) // (100 * len(percents)), span_ns)
                usage[pid, name] = self._usage.get((pid, name), Usage()).plus(*(latest or Usage()))
                engines[name] = ClientEngine(name, 1, usage[pid, name], latest)
            clients.append(Client(pid, None, engines, {} if used is None else {"vram": {"resident": used}}))
        self._usage = usage
        return clients

    def _samples(self, *, was_idle: bool) -> list[Any] | None:
        """The new samples, which leave out idle processes; None where the processes' shares are unknown."""
        self.problems.pop("process-utilization", None)
        try:
            samples: list[Any] = self._ask("ProcessUtilization", self._newest_sample_us)
        except _NvmlError as error:
            if error.code == "NOT_FOUND":  # nothing new, which on a busy device only means not yet
                return [] if was_idle and self.health == WORKING else None
            self.problems["process-utilization"] = str(error)
            return None
        self._newest_sample_us = max([self._newest_sample_us, *(sample.timeStamp for sample in samples)])
        return samples

    def _shut_down(self) -> None:
        with contextlib.suppress(_NvmlError):
            self._call("nvmlShutdown")

    def close(self) -> None:
        if self._handle is not None:
            self._shut_down()
        super().close()
