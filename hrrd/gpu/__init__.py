"""GPU engines, sysman groups and each process's share of them. docs/gpu.md shows how to use it."""

from hrrd.gpu.counters import Usage
from hrrd.gpu.engines import EngineGroup
from hrrd.gpu.monitor import GpuMonitor
from hrrd.gpu.routing import GpuUpdate
from hrrd.gpu.snapshot import Gpu

__all__ = ["EngineGroup", "Gpu", "GpuMonitor", "GpuUpdate", "Usage"]
