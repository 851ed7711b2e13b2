"""One GPU, or one MIG device, as NVML knows it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from hrrd.gpu.call_costs import CallCosts
from hrrd.gpu.nvml import Nvml, NvmlError, NvmlNotOfferedError

_ALL_LINKS = 2**32 - 1
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by nvmlValueType_t
_LINK_FIELDS = (138, 139)


class NvmlHandle:
    """Makes and times the calls about one device. `loss` is set once NVML says that the GPU is gone.

    `instance` is the GPU instance of a MIG device.
    """

    def __init__(self, nvml: Nvml, costs: CallCosts, raw: Any, instance: int | None = None) -> None:
        self.nvml, self.raw, self.instance = nvml, raw, instance
        self.loss: NvmlError | None = None
        self._costs = costs

    def call(self, function: str, *arguments: object) -> Any:
        try:
            with self._costs.timed(function):
                return self.nvml.call(function, *arguments)
        except NvmlError as error:
            if error.code in ("GPU_IS_LOST", "RESET_REQUIRED"):
                self.loss = error
            raise

    def ask(self, what: str, *arguments: object) -> Any:
        return self.call(f"nvmlDeviceGet{what}", self.raw, *arguments)

    def fields(self, numbers: Collection[int]) -> dict[int, int]:
        """Those of these NVML_FI_DEV_ fields that the GPU has, in one call."""
        answers = self.ask("FieldValues", [(number, _ALL_LINKS * (number in _LINK_FIELDS)) for number in numbers])
        return {
            answer.fieldId: int(getattr(answer.value, _VALUE_MEMBERS[answer.valueType]))
            for answer in answers
            if answer.nvmlReturn == 0 and answer.valueType < len(_VALUE_MEMBERS)
        }

    def mig_devices(self) -> list[NvmlHandle] | None:
        """None unless the GPU is in MIG mode. A container sees only those that it was given."""
        try:
            if not self.ask("MigMode")[0]:
                return None
        except NvmlNotOfferedError:
            return None
        found = []
        for index in range(self.ask("MaxMigDeviceCount")):
            try:
                raw = self.ask("MigDeviceHandleByIndex", index)
            except NvmlError as error:
                if error.code not in ("NOT_FOUND", "NO_PERMISSION"):
                    raise
            else:
                found.append(NvmlHandle(self.nvml, self._costs, raw, self.call("nvmlDeviceGetGpuInstanceId", raw)))
        return found
