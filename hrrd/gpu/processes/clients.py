"""What each client of one GPU has used, counted once however many descriptors and processes share it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hrrd.gpu.call_costs import CallCosts
from hrrd.gpu.counters import BusyCounter, Usage
from hrrd.gpu.devices import Device
from hrrd.gpu.engines import INTEL_CLASSES
from hrrd.gpu.processes.fdinfo import EngineTime, Fdinfo, parse_fdinfo
from hrrd.gpu.processes.scanner import DrmOpener, links_to_gpu, read_fdinfo
from hrrd.gpu_series import SECOND_NS

_YOUNG_NS = 10 * SECOND_NS
_LONGEST_REST_NS = 5 * SECOND_NS


class ClientEngine(NamedTuple):
    """A client's use of one class of engines; `name` is the driver's word for the class.

    `usage` is what hrrd has measured, and `latest` the part of it that the last reading added. `reported` holds
    the driver's own totals since the client was opened.
    """

    name: str
    capacity: int
    usage: Usage
    latest: Usage | None
    reported: EngineTime | None = None


@dataclass(frozen=True)
class Client:
    """An open DRM file or, where `client_id` is None, all that NVML or amdkfd knows of a process.

    `pid` is charged for it, and `shared_with` hold it too. `engines` goes by class; `memory` holds bytes by
    region and then by kind. `tile` is its MIG instance or partition. `measured_ns` is where its engines' `latest`
    usage ends, if the driver says so.
    """

    pid: int
    client_id: int | None
    engines: dict[str, ClientEngine]
    memory: dict[str, dict[str, int]]
    shared_with: list[int] = field(default_factory=list)
    tile: int | None = None
    measured_ns: int | None = None

    def unread(self) -> Client:
        """The same client at a step that did not read it."""
        if not any(engine.latest for engine in self.engines.values()):
            return self
        return replace(self, engines={name: engine._replace(latest=None) for name, engine in self.engines.items()})


class ClientAccount:
    """What one DRM client has used. The counters are the client's, so that a change of its owner causes no spike."""

    def __init__(self, now_ns: int, corrections: Counter[str]) -> None:
        self._corrections = corrections
        self._found_ns = self._read_ns = now_ns
        self._counters: dict[str, BusyCounter] = {}
        self._usage: dict[str, Usage] = {}
        self._engines: dict[str, ClientEngine] = {}
        self._memory: dict[str, dict[str, int]] = {}
        self._client_id: int | None = None

    def is_due(self, now_ns: int, *, slow: bool) -> bool:
        """A read of fdinfo locks the client's buffers, so one that has no engine time is read seldom."""
        is_young = now_ns - self._found_ns < _YOUNG_NS
        if any(counter.highest or is_young for counter in self._counters.values()):
            return True
        rest_ns = 0 if self._counters else min((self._read_ns - self._found_ns) // 4, _LONGEST_REST_NS)
        return slow and now_ns - self._read_ns >= rest_ns

    def update(self, now_ns: int, pid: int, info: Fdinfo) -> Client:
        engines = {}
        for name, time in info.engines.items():
            counter = self._counters.get(name)
            if counter is None:
                counter = self._counters[name] = BusyCounter(self._corrections, is_client=True)
                if info.driver == "amdgpu" and self._read_ns < now_ns:
                    counter.update(self._read_ns, 0, self._read_ns)
            if time.busy_ns is not None:
                latest = counter.update(now_ns, time.busy_ns, now_ns, time.capacity)
                reported = time._replace(busy_ns=counter.highest)
            else:
                latest = counter.update(now_ns, time.cycles or 0, time.total_cycles or 0, time.capacity)
                reported = time._replace(cycles=counter.highest)
            usage = self._usage[name] = self._usage.get(name, Usage()).plus(*(latest or Usage()))
            engine_class = INTEL_CLASSES.get(name, name) if info.driver == "xe" else name
            settled = usage.plus(0, -counter.pending_ns)
            engines[engine_class] = ClientEngine(name, time.capacity, settled, latest, reported)
        self._read_ns, self._client_id, self._engines, self._memory = now_ns, info.client_id, engines, info.memory
        return Client(pid, info.client_id, engines, info.memory)

    def as_last_read(self, pid: int) -> Client:
        return Client(pid, self._client_id, self._engines, self._memory).unread()


class ClientTable:
    """Reads the fdinfo of one GPU's DRM clients."""

    def __init__(self, device: Device, corrections: Counter[str], costs: CallCosts) -> None:
        self._device = device
        self._corrections = corrections
        self._costs = costs
        self._accounts: dict[int | str, ClientAccount] = {}
        self._keys: dict[DrmOpener, int | str] = {}
        self.found_silent_client = False

    def read(self, now_ns: int, openers: Sequence[DrmOpener], *, slow: bool, forced: bool) -> list[Client]:
        """The first opener of a client is charged. Its other descriptors are read only at a `slow` step."""
        clients: dict[int | str, Client] = {}
        keys: dict[DrmOpener, int | str] = {}
        resting = {key for key, account in self._accounts.items() if not (forced or account.is_due(now_ns, slow=slow))}
        for opener in openers:
            pid, key = opener.watch.pid, self._keys.get(opener)
            if key in resting:
                if key not in clients:
                    clients[key] = self._accounts[key].as_last_read(pid)
            elif slow or key not in clients:
                info = self._read_fdinfo(opener)
                if info is None:
                    continue
                key = opener.fdinfo_path if info.client_id is None else info.client_id
                if key not in self._accounts:
                    self._accounts[key] = ClientAccount(now_ns, self._corrections)
                if key not in clients:
                    clients[key] = self._accounts[key].update(now_ns, pid, info)
            assert key is not None
            keys[opener] = key
            if pid != clients[key].pid and pid not in clients[key].shared_with:
                clients[key].shared_with.append(pid)
        self._keys = keys
        self._accounts = {key: self._accounts[key] for key in clients}
        return list(clients.values())

    def _read_fdinfo(self, opener: DrmOpener) -> Fdinfo | None:
        with self._costs.timed("fdinfo"):
            text = read_fdinfo(opener.fdinfo_path)
        info = parse_fdinfo(text)
        if info and info.pci_bdf in (None, self._device.pci_bdf):
            # amdgpu leaves out the engines that a client has not used yet.
            if info.engines or info.driver != "amdgpu":
                self.found_silent_client = not info.engines
            return info
        if text and info is None and links_to_gpu(opener.fdinfo_path):
            self.found_silent_client = True
        else:  # closed, or its number now stands for another file
            opener.watch.descriptors.pop(opener.fdinfo_path, None)
        return None
