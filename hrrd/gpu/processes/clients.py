"""What each client of one GPU has used, counted once however many descriptors and processes share it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hrrd.gpu.counters import BusyCounter, Usage
from hrrd.gpu.devices import Device
from hrrd.gpu.engines import INTEL_CLASSES
from hrrd.gpu.processes.fdinfo import EngineTime, Fdinfo, parse_fdinfo
from hrrd.gpu.processes.scanner import DrmOpener, links_to_gpu, read_fdinfo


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
    region and then by kind.
    """

    pid: int
    client_id: int | None
    engines: dict[str, ClientEngine]
    memory: dict[str, dict[str, int]]
    shared_with: list[int] = field(default_factory=list)


@dataclass
class _ClientCounters:
    """One DRM client's counters when they were last read."""

    read_ns: int
    counters: dict[str, BusyCounter] = field(default_factory=dict)
    usage: dict[str, Usage] = field(default_factory=dict)


class ClientTable:
    """Keeps what each DRM client of one GPU has used.

    The counters belong to the client, not to a process, so that a change of owner causes no spike.
    """

    def __init__(self, device: Device, corrections: Counter[str]) -> None:
        self._device = device
        self._corrections = corrections
        self._accounts: dict[int | str, _ClientCounters] = {}
        self._keys: dict[DrmOpener, int | str] = {}
        self.found_silent_client = False

    def read(self, now_ns: int, openers: Sequence[DrmOpener], *, verify: bool) -> list[Client]:
        """The first opener of a client is charged. Its other descriptors are read again only to `verify` them."""
        clients: dict[int | str, Client] = {}
        keys: dict[DrmOpener, int | str] = {}
        for opener in openers:
            pid, key = opener.watch.pid, self._keys.get(opener)
            if verify or key not in clients:
                info = self._read_fdinfo(opener)
                if info is None:
                    continue
                key = opener.fdinfo_path if info.client_id is None else info.client_id
                if key not in clients:
                    clients[key] = Client(pid, info.client_id, self._account(now_ns, key, info), info.memory)
            assert key is not None
            keys[opener] = key
            if pid != clients[key].pid and pid not in clients[key].shared_with:
                clients[key].shared_with.append(pid)
        self._keys = keys
        self._accounts = {key: self._accounts[key] for key in clients}
        return list(clients.values())

    def _read_fdinfo(self, opener: DrmOpener) -> Fdinfo | None:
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

    def _account(self, now_ns: int, key: int | str, info: Fdinfo) -> dict[str, ClientEngine]:
        account = self._accounts.setdefault(key, _ClientCounters(now_ns))
        engines = {}
        for name, time in info.engines.items():
            counter = account.counters.get(name)
            if counter is None:
                counter = account.counters[name] = BusyCounter(self._corrections, may_restart=False)
                if info.driver == "amdgpu" and account.read_ns < now_ns:
                    counter.update(account.read_ns, 0, account.read_ns)
            if time.busy_ns is not None:
                latest = counter.update(now_ns, time.busy_ns, now_ns, time.capacity)
                reported = time._replace(busy_ns=counter.highest)
            else:
                latest = counter.update(now_ns, time.cycles or 0, time.total_cycles or 0, time.capacity)
                reported = time._replace(cycles=counter.highest)
            usage = account.usage[name] = account.usage.get(name, Usage()).plus(*(latest or Usage()))
            engine_class = INTEL_CLASSES.get(name, name) if info.driver == "xe" else name
            engines[engine_class] = ClientEngine(name, time.capacity, usage, latest, reported)
        account.read_ns = now_ns
        return engines
