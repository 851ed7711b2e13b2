"""A GPU's running totals at one moment, as the Python API, `hrrd engines` and Prometheus see them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from hrrd.gpu.call_costs import CallCost
from hrrd.gpu.counters import Usage
from hrrd.gpu.devices import Device
from hrrd.gpu.engines import Engine, Handle
from hrrd.gpu.processes.clients import Client
from hrrd.records import Series, SourceStatus


class EngineStats(NamedTuple):
    """One engine's running totals.

    `usage` is None until the engine has been measured. `reason` says why it is not being measured now.
    """

    engine: Engine
    usage: Usage | None
    reason: str | None


class GroupStats(NamedTuple):
    """The running totals of one sysman group of engines.

    `usage` is zes_engine_stats_t in nanoseconds: `busy_ns` is activeTime, and `observed_ns` the timestamp.
    """

    handle: Handle
    usage: Usage | None


class Total(NamedTuple):
    """A counter's sum, or a gauge's latest level, and how much time all its readings cover."""

    value: int
    observed_ns: int


@dataclass(frozen=True)
class Gpu:
    """One GPU. While it is blocked, it has no figures at all, so that it cannot pass for idle.

    `status` is that of its engines. `totals` holds the device-wide series and `process_totals` those of each pid.
    `latest` has the last reading of each sampled engine and of its groups, whose period may outlast an update.
    """

    device: Device
    status: SourceStatus
    engines: list[EngineStats] = field(default_factory=list)
    groups: list[GroupStats] = field(default_factory=list)
    clients: list[Client] = field(default_factory=list)
    totals: dict[Series, Total] = field(default_factory=dict)
    process_totals: dict[int, dict[Series, Total]] = field(default_factory=dict)
    latest: dict[Engine | Handle, Usage] = field(default_factory=dict)
    call_costs: dict[str, CallCost] = field(default_factory=dict)
