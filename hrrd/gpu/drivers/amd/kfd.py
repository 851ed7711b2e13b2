"""ROCm's processes on one GPU, from amdkfd. It shows their memory and their copies, and no compute time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from hrrd.gpu.counters import BusyCounter, Usage
from hrrd.gpu.devices import Device, list_folder
from hrrd.gpu.processes.clients import Client, ClientEngine
from hrrd.host.files import read_bytes, read_int, to_text

_REGION = "kfd-vram"


class Kfd:
    """Follows the ROCm processes of one card. `gpu_ids` are amdkfd's names for it, each with its partition if any."""

    def __init__(self, device: Device, sys_root: Path, corrections: Counter[str]) -> None:
        self._device, self._folder, self._corrections = device, sys_root / "class/kfd/kfd", corrections
        self._copy_time: dict[tuple[int, int], tuple[BusyCounter, Usage]] = {}
        self.gpu_ids: dict[int, int | None] = {}
        self.is_refused = False

    def find_gpu_ids(self) -> None:
        """Partitions differ in the PCI function. The topology answers EPERM to a cgroup without the render node."""
        found, was_refused, device = {}, False, self._device
        for name in list_folder(self._folder / "topology/nodes"):
            node = self._folder / "topology/nodes" / name
            try:
                lines = (line.partition(" ") for line in to_text(read_bytes(node / "properties")).split("\n"))
            except OSError as error:
                was_refused |= isinstance(error, PermissionError)
                continue
            facts = {key: int(value) for key, _, value in lines if value.isdecimal()}
            place = facts.get("location_id", 0)
            slot, function = f"{facts.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}", place & 7
            is_partition = device.pci_bdf == f"{slot}.0" and not device.physical_function
            if (is_partition or device.pci_bdf == f"{slot}.{function}") and (gpu_id := read_int(node / "gpu_id")):
                found[function] = gpu_id  # a CPU's node has 0
        is_split = any(not device.pci_bdf.endswith(f".{function}") for function in found)
        self.gpu_ids = {found[function]: function if is_split else None for function in sorted(found)}
        self.is_refused = was_refused and not found

    def pids(self) -> set[int]:
        """The host's pids of all ROCm processes. Anyone may list them."""
        return {int(name) for name in list_folder(self._folder / "proc") if name.isdecimal()}

    def read(self, now_ns: int, pids: Collection[int]) -> list[Client]:
        earlier, self._copy_time = self._copy_time, {}
        return [client for pid in sorted(pids) for client in self._clients_of(pid, now_ns, earlier)]

    def _clients_of(
        self, pid: int, now_ns: int, earlier: dict[tuple[int, int], tuple[BusyCounter, Usage]]
    ) -> Iterator[Client]:
        for gpu_id, partition in self.gpu_ids.items():
            # A ROCm process has these files for every GPU that it can see, used or not.
            vram = read_int(self._folder / f"proc/{pid}/vram_{gpu_id}")
            if vram is None or not (vram or (pid, gpu_id) in earlier):
                continue
            counter, usage = earlier.get((pid, gpu_id)) or (BusyCounter(self._corrections, is_client=True), Usage())
            engines = {}
            if (copy_us := read_int(self._folder / f"proc/{pid}/sdma_{gpu_id}")) is not None:
                latest = counter.update(now_ns, copy_us * 1000, now_ns)
                usage = usage.plus(*(latest or Usage()))
                engines["kfd-sdma"] = ClientEngine("sdma", 1, usage, latest)
            self._copy_time[pid, gpu_id] = (counter, usage)
            yield Client(pid, None, engines, {_REGION: {"resident": vram}}, tile=partition)


def without_rocm_memory(from_fdinfo: list[Client], of_rocm: list[Client]) -> list[Client]:
    """fdinfo counts ROCm's VRAM too. With that taken out, a process's regions add up."""
    counted: Counter[int] = Counter()
    for client in of_rocm:
        counted[client.pid] += client.memory[_REGION]["resident"]
    clients = []
    for client in from_fdinfo:
        vram = client.memory.get("vram", {})
        repeated = min(counted[client.pid], vram.get("resident", vram.get("total", 0)))
        if repeated:
            counted[client.pid] -= repeated
            rest = {kind: max(size - repeated, 0) for kind, size in vram.items()}
            client = replace(client, memory=client.memory | {"vram": rest})
        clients.append(client)
    return clients
