"""The clients of Intel's out-of-tree i915, which has no fdinfo and lists them in sysfs (i915_drm_client.c)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from hrrd.gpu.devices import list_folder
from hrrd.gpu.engines import INTEL_CLASSES, Engine
from hrrd.gpu.processes.clients import Client, ClientAccount
from hrrd.gpu.processes.fdinfo import EngineTime, Fdinfo
from hrrd.host.files import read_int

_MEMORY_FILES = {"total": "created_bytes", "resident": "prelim_resident_created_bytes"}


class SysfsClients:
    """Follows the folders in a card's `clients`. Anyone may read them, and their pids are the host's."""

    def __init__(self, folder: Path, corrections: Counter[str]) -> None:
        self._folder, self._corrections = folder, corrections
        self._accounts: dict[tuple[int, int], ClientAccount] = {}
        self._memory: dict[int, dict[str, dict[str, int]]] = {}
        self.pids: dict[int, int] = {}
        """By client id."""

    def read(self, now_ns: int, pids: Collection[int], engines: Sequence[Engine], *, slow: bool) -> list[Client]:
        if slow:
            # The pid of a client that has been closed is printed as <42>.
            owners = {name: read_int(self._folder / name / "pid") for name in list_folder(self._folder)}
            self.pids = {int(name): pid for name, pid in owners.items() if pid and name.isdecimal()}
            self._memory = {client_id: self._read_memory(client_id) for client_id, p in self.pids.items() if p in pids}
        capacities = Counter(engine.engine_class for engine in engines)
        clients, earlier, self._accounts = [], self._accounts, {}
        for client_id, memory in self._memory.items():
            pid, times = self.pids[client_id], {}
            for number, name in enumerate(INTEL_CLASSES.values()):
                if (busy_ns := read_int(self._folder / f"{client_id}/busy/{number}")) is not None:
                    times[name] = EngineTime(capacities[name] or 1, busy_ns, None, None)
            account = earlier.get((client_id, pid)) or ClientAccount(now_ns, self._corrections)
            self._accounts[client_id, pid] = account
            clients.append(account.update(now_ns, pid, Fdinfo("i915", None, client_id, times, memory)))
        return clients

    def _read_memory(self, client_id: int) -> dict[str, dict[str, int]]:
        folder = self._folder / f"{client_id}/total_device_memory_buffer_objects"
        sizes = {kind: size for kind, name in _MEMORY_FILES.items() if (size := read_int(folder / name)) is not None}
        return {"local": sizes} if sizes else {}
