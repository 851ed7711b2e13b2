"""What a GPU did between two snapshots, as plain data: the JSON of `hrrd engines` and `hrrd doctor`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hrrd.gpu.counters import Usage
from hrrd.gpu.drivers.intel import pmu_name
from hrrd.gpu.processes.clients import Client
from hrrd.gpu.snapshot import Gpu, Total
from hrrd.gpu_series import DETAILS, ENGINE_BUSY, GROUP_ACTIVE, SECOND_NS
from hrrd.records import Series


def summarise(
    gpus: Sequence[Gpu], earlier: Sequence[Gpu], comm_of: Callable[[int], str | None]
) -> list[dict[str, Any]]:
    """Times are totals, and shares and rates cover the time since `earlier`. What is unknown is None."""
    before = {gpu.device: gpu for gpu in earlier}
    return [_device(gpu, before.get(gpu.device) or Gpu(gpu.device, gpu.status), comm_of) for gpu in gpus]


def _share(usage: Usage | None, earlier: Usage | None, capacity: int = 1, latest: Usage | None = None) -> float | None:
    """`latest` stands in where no period has ended since. A lump of earlier work can take a share past 1."""
    share = usage.share_since(earlier) if usage else None
    if share is None and latest:
        share = latest.share_since()
    return None if share is None else round(min(share / capacity, 1), 6)


def _device(gpu: Gpu, earlier: Gpu, comm_of: Callable[[int], str | None]) -> dict[str, Any]:
    engines_before = {stats.engine: stats.usage for stats in earlier.engines}
    groups_before = dict(earlier.groups)
    clients_before = {_identity(client): client for client in earlier.clients}
    engines = [
        {
            "name": engine.name,
            "engine_class": engine.engine_class,
            "gt": engine.gt,
            "tile": engine.tile,
            "sampled": engine.sampled,
            "busy_ns": usage.busy_ns if usage else None,
            "observed_ns": usage.observed_ns if usage else None,
            "busy_share": _share(usage, engines_before.get(engine), latest=gpu.latest.get(engine)),
            "reason": reason,
        }
        for engine, usage, reason in gpu.engines
    ]
    groups = [
        {
            "type": f"ZES_ENGINE_GROUP_{handle.group.name}",
            "value": handle.group.value,
            "engines": list(handle.engines),
            "subdevice": handle.tile,
            "active_ns": usage.busy_ns if usage else None,
            "timestamp_ns": usage.observed_ns if usage else None,
            "busy_share": _share(usage, groups_before.get(handle), latest=gpu.latest.get(handle)),
        }
        for handle, usage in gpu.groups
    ]
    return {
        **gpu.device.describe(),
        "pmu": pmu_name(gpu.device) if gpu.device.driver in ("i915", "xe") else None,
        "state": gpu.status.state,
        "reason": gpu.status.reason or None,
        "busy_share": groups[0]["busy_share"] if groups else None,
        "engines": engines,
        "groups": groups,
        "series": [
            _series(series, total, earlier.totals.get(series, Total(0, 0)))
            for series, total in gpu.totals.items()
            if series.name not in (ENGINE_BUSY.name, GROUP_ACTIVE.name)
        ],
        "without_readings": _without_readings(gpu),
        "clients": [_client(client, clients_before.get(_identity(client)), comm_of) for client in gpu.clients],
    }


def _without_readings(gpu: Gpu) -> list[str]:
    """The details of which the GPU has given no reading. Those of trouble may begin only when there is some."""
    present = {series.name for series in gpu.totals}
    return [name for name, quantity in DETAILS.items() if name not in present and not quantity.is_trouble]


def _series(series: Series, total: Total, earlier: Total) -> dict[str, Any]:
    entry = {"name": series.name, "labels": dict(series.labels[1:]), "unit": series.unit, "value": total.value}
    if series.kind == "gauge":
        return entry
    observed_ns = total.observed_ns - earlier.observed_ns
    return entry | {"per_second": (total.value - earlier.value) * SECOND_NS // observed_ns if observed_ns > 0 else None}


def _identity(client: Client) -> tuple[int | None, ...]:
    return client.client_id, client.pid if client.client_id is None else None, client.tile


def _client(client: Client, earlier: Client | None, comm_of: Callable[[int], str | None]) -> dict[str, Any]:
    engines = []
    for engine_class, (name, capacity, usage, _, reported) in client.engines.items():
        before = earlier.engines.get(engine_class) if earlier else None
        engines.append(
            {
                "name": name,
                "engine_class": engine_class,
                "capacity": capacity,
                "busy_share": _share(usage, before.usage if before else None, capacity),
                "measured_ns": usage.busy_ns if usage.observed_ns else None,
                "busy_ns": reported.busy_ns if reported else None,
                "cycles": reported.cycles if reported else None,
                "total_cycles": reported.total_cycles if reported else None,
            }
        )
    return {
        "pid": client.pid,
        "comm": comm_of(client.pid),
        "client_id": client.client_id,
        "tile": client.tile,
        "shared_with": client.shared_with,
        "engines": engines,
        "memory_bytes": client.memory,
    }
