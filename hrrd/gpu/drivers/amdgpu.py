"""AMD's driver. Graphics clients are in fdinfo; ROCm's work goes through amdkfd, which shows no compute time."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from hrrd.gpu.counters import BusyCounter, Usage
from hrrd.gpu.devices import Device, list_folder
from hrrd.gpu.drivers.base import ASLEEP, WORKING, Driver, DriverSettings, DriverState
from hrrd.gpu.drivers.power import PowerGate
from hrrd.gpu.drivers.sensors import Sensor, file_sensor, hwmon_energy, hwmon_folders
from hrrd.gpu.engines import Engine
from hrrd.gpu.processes.clients import Client, ClientEngine
from hrrd.gpu.series import FREQUENCY, MEMORY_USED, POWER
from hrrd.host.files import read_bytes, read_int, read_text
from hrrd.records import Reading

_ENGINE = Engine("gpu", "gpu", sampled=True)  # the firmware's one figure, for graphics and compute together


class Amdgpu(Driver):
    """Reads one AMD GPU."""

    def __init__(self, device: Device, settings: DriverSettings) -> None:
        super().__init__(device, settings)
        self.engines = [_ENGINE]
        self.health = ASLEEP
        self._kfd = settings.sys_root / "class/kfd/kfd"
        self._gpu_ids: list[int] = []
        self._may_suspend = True
        self._copy_time: dict[int, tuple[BusyCounter, Usage]] = {}

    def refresh(self, gate: PowerGate) -> None:
        super().refresh(gate)
        self._may_suspend = gate.may_suspend
        self._gpu_ids = self._find_gpu_ids()
        self.process_health = (self._gpu_ids and self.host_pid_problem("amdkfd")) or WORKING

    def _find_gpu_ids(self) -> list[int]:
        """amdkfd's names for this card: one, or one for each partition, which differ in the PCI function."""
        exact, partitions = [], []
        for name in list_folder(self._kfd / "topology/nodes"):
            node = self._kfd / "topology/nodes" / name
            lines = (line.partition(" ") for line in (read_text(node / "properties") or "").split("\n"))
            facts = {key: int(value) for key, _, value in lines if value.isdecimal()}
            place = facts.get("location_id", 0)
            slot = f"{facts.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}"
            if gpu_id := read_int(node / "gpu_id"):  # a CPU's node has 0
                if self.device.pci_bdf == f"{slot}.{place & 7}":
                    exact.append(gpu_id)
                elif self.device.pci_bdf == f"{slot}.0" and not self.device.physical_function:
                    partitions.append(gpu_id)
        return exact + partitions

    def find_sensors(self) -> Iterator[Sensor]:
        pci_bdf = self.device.pci_bdf
        for region in ("vram", "gtt"):
            used = self.device.path / f"mem_info_{region}_used"
            yield from file_sensor(MEMORY_USED.series(pci_bdf, region=region), used)
        for folder in hwmon_folders(self.device):
            yield from file_sensor(FREQUENCY.series(pci_bdf, kind="actual"), folder / "freq1_input", scale=1e-6)
            yield from file_sensor(POWER.series(pci_bdf), folder / "power1_average", folder / "power1_input")
        yield from hwmon_energy(self.device)

    def read_engines(self, now_ns: int, gate: PowerGate) -> list[Reading]:
        if not gate.may_touch and self._may_suspend:
            self.pause = ASLEEP.reason if gate.suspended else "the device is unused, and is left alone to let it sleep"
            return []
        self.pause = None
        try:
            percent = int(read_bytes(self.device.path / "gpu_busy_percent"))
        except (OSError, ValueError) as error:
            reason = f"cannot read gpu_busy_percent: {error}"
            self.health = DriverState("absent" if isinstance(error, FileNotFoundError) else "failed", reason)
            return []
        self.health = WORKING
        return self.sampled_busy(_ENGINE, now_ns, percent)

    def read_processes(self, now_ns: int, pids: Collection[int], gate: PowerGate) -> list[Client]:
        if not self._gpu_ids or self.process_health != WORKING:
            return []
        clients, copy_time = [], {}
        self.named_pids = {int(name) for name in list_folder(self._kfd / "proc") if name.isdecimal()}
        for pid in sorted(self.named_pids):
            # A ROCm process has these files for every GPU that it can see, used or not.
            vram = self._sum(pid, "vram") if pid in pids else None
            if vram is None or not (vram or pid in self._copy_time):
                continue
            counter, usage = self._copy_time.get(pid) or (BusyCounter(self.corrections, may_restart=False), Usage())
            engines = {}
            if (copy_us := self._sum(pid, "sdma")) is not None:
                latest = counter.update(now_ns, copy_us * 1000, now_ns)
                usage = usage.plus(*(latest or Usage()))
                engines["kfd-sdma"] = ClientEngine("sdma", 1, usage, latest)
            copy_time[pid] = (counter, usage)
            clients.append(Client(pid, None, engines, {"kfd-vram": {"resident": vram}}))
        self._copy_time = copy_time
        return clients

    def _sum(self, pid: int, name: str) -> int | None:
        values = [read_int(self._kfd / f"proc/{pid}/{name}_{gpu_id}") for gpu_id in self._gpu_ids]
        known = [value for value in values if value is not None]
        return sum(known) if known else None
