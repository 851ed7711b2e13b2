"""GPU performance monitoring (GPM) on Hopper and later: counters that cover the caller's own interval."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from hrrd.gpu.drivers.nvidia.handle import NvmlHandle
from hrrd.gpu.drivers.sensors import Sensor
from hrrd.gpu.nvml import NvmlError, NvmlNotOfferedError
from hrrd.gpu_series import MEMORY_ACTIVE, PCIE_TRAFFIC, SECOND_NS, SM_ACTIVE, SM_OCCUPANCY, TENSOR_ACTIVE
from hrrd.records import Reading, Series

GRAPHICS_UTIL = 1
REFRESH_NS = SECOND_NS // 10
"""How often the driver renews the counters (nvml.h), and so how old a sample may be."""
SHORTEST_SPAN_NS = 19 * REFRESH_NS // 10


def has_gpm(gpu: NvmlHandle) -> bool:
    try:
        return bool(gpu.call("nvmlGpmQueryDeviceSupport", gpu.raw).isSupportedDevice)
    except NvmlError:
        return False


def activity_metrics(pci_bdf: str, instance: int | None) -> dict[int, Series]:
    """By nvmlGpmMetricId_t."""
    metrics = {
        2: SM_ACTIVE.series(pci_bdf, tile=instance),
        3: SM_OCCUPANCY.series(pci_bdf, tile=instance),
        5: TENSOR_ACTIVE.series(pci_bdf, tile=instance),
        10: MEMORY_ACTIVE.series(pci_bdf, measure="bandwidth", tile=instance),
    }
    traffic = {20: PCIE_TRAFFIC.series(pci_bdf, direction="tx"), 21: PCIE_TRAFFIC.series(pci_bdf, direction="rx")}
    return metrics | traffic if instance is None else metrics


class GpmSensor(Sensor):
    """Reads some of GPM's metrics of a GPU, or of one of its MIG instances, as counters of time or of bytes."""

    def __init__(self, gpu: NvmlHandle, instance: int | None, metrics: Mapping[int, Series]) -> None:
        super().__init__("gpm" if instance is None else f"gpm-{instance}")
        self._gpu, self._instance, self._metrics = gpu, instance, metrics
        self._samples: list[Any] = []
        self._sampled_ns = 0

    def read(self, now_ns: int, span_ns: int = 0) -> list[Reading]:
        if now_ns - self._sampled_ns < SHORTEST_SPAN_NS:
            return []
        gpu, last_ns, self._sampled_ns = self._gpu, self._sampled_ns, 0
        while len(self._samples) < 2:
            self._samples.append(gpu.call("nvmlGpmSampleAlloc"))
        self._samples.reverse()
        if self._instance is None:
            gpu.call("nvmlGpmSampleGet", gpu.raw, self._samples[1])
        else:
            gpu.call("nvmlGpmMigSampleGet", gpu.raw, self._instance, self._samples[1])
        self._sampled_ns = now_ns
        return self._between_samples(now_ns, now_ns - last_ns) if last_ns else []

    def _between_samples(self, now_ns: int, span_ns: int) -> list[Reading]:
        request = self._gpu.nvml.pynvml.c_nvmlGpmMetricsGet_t(1, len(self._metrics), *self._samples)
        for place, number in enumerate(self._metrics):
            request.metrics[place].metricId = number
        self._gpu.call("nvmlGpmMetricsGet", request)
        readings = []
        for series, metric in zip(self._metrics.values(), request.metrics, strict=False):
            if metric.nvmlReturn == 0 and math.isfinite(metric.value) and metric.value >= 0:
                per_ns = min(metric.value / 100, 1) if series.unit == "ns" else metric.value * 2**20 / SECOND_NS
                readings.append(Reading(now_ns, span_ns, series, round(per_ns * span_ns)))
        if not readings:
            raise NvmlNotOfferedError("nvmlGpmMetricsGet gave none of the metrics")
        return readings

    def close(self) -> None:
        while self._samples:
            with contextlib.suppress(NvmlError):
                self._gpu.call("nvmlGpmSampleFree", self._samples.pop())
