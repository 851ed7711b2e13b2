"""When a device may be touched, so that watching it neither wakes it nor keeps it awake."""

from __future__ import annotations

from hrrd.gpu.devices import Device
from hrrd.gpu_series import SECOND_NS
from hrrd.host.files import read_int, read_text

LINGER_NS = 10 * SECOND_NS


class PowerGate:
    """Decides when a GPU may be read without keeping it awake.

    Most sysfs files of a GPU, and Xe's fdinfo, resume the device and restart its autosuspend timer.

    Skipping them while it is suspended is not enough: read once a second, they never let it get there. So
    when a device has not been used for `LINGER_NS`, it is left alone for longer than its autosuspend delay.
    """

    def __init__(self, device: Device, now_ns: int) -> None:
        self._folder = device.path / "power"
        self._status_path = str(self._folder / "runtime_status")
        self._used_ns = self._touched_ns = now_ns
        self._linger_ns: int | None = None
        self.suspended: bool | None = None
        self.in_use = True
        self.may_touch = False

    def note_use(self, now_ns: int) -> None:
        self._used_ns = now_ns

    def set_linger(self, linger_ns: int | None) -> None:
        """Keep reading an unused device for this long, or with None for `LINGER_NS`."""
        self._linger_ns = linger_ns

    def update(self, now_ns: int, *, slow: bool, forced: bool) -> None:
        """Decide for one reading. `slow` marks the once-a-second one, and `forced` one that was asked for."""
        status = read_text(self._status_path)
        was_suspended = self.suspended
        self.suspended = None if status in (None, "unsupported") else status in ("suspended", "suspending")
        if was_suspended and not self.suspended:
            self.note_use(now_ns)
        self.in_use = not self.suspended and now_ns - self._used_ns < (self._linger_ns or LINGER_NS)
        rested = slow and not self.in_use and now_ns - self._touched_ns >= self._rest_ns()
        self.may_touch = not self.suspended and (self.in_use or forced or rested)
        if self.may_touch:
            self._touched_ns = now_ns

    @property
    def may_suspend(self) -> bool:
        return read_text(self._folder / "control") == "auto"

    def _rest_ns(self) -> int:
        if not self.may_suspend:
            return 0
        return max(read_int(self._folder / "autosuspend_delay_ms") or 0, 1000) * 1_000_000 + 3 * SECOND_NS // 2
