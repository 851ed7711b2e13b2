"""What this process is allowed to do."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from pathlib import Path

from hrrd.host.files import PROC_ROOT, read_int, read_text
from hrrd.host.procfs import parse_status


class Capability(enum.IntEnum):
    """The capabilities that matter to hrrd, numbered as in linux/capability.h."""

    DAC_READ_SEARCH = 2
    NET_ADMIN = 12
    SYS_PTRACE = 19
    SYS_ADMIN = 21
    PERFMON = 38


@dataclass(frozen=True)
class Privileges:
    """The facts that decide whether perf_event_open is refused. `paranoid` is None without perf events."""

    effective: int
    seccomp_filtered: bool
    in_user_namespace: bool
    paranoid: int | None

    @classmethod
    def read(cls, proc_root: Path = PROC_ROOT) -> Privileges:
        status = parse_status(read_text(proc_root / "self/status") or "")
        uid_map = read_text(proc_root / "self/uid_map")
        return cls(
            effective=int(status.get("CapEff", "0"), 16),
            seccomp_filtered=status.get("Seccomp", "0") != "0",
            in_user_namespace=uid_map is not None and uid_map.split() != ["0", "0", "4294967295"],
            paranoid=read_int(proc_root / "sys/kernel/perf_event_paranoid"),
        )

    def has(self, capability: Capability) -> bool:
        return bool(self.effective >> capability & 1)

    @property
    def may_monitor(self) -> bool:
        """Whether perf_event honours our capabilities, which it does only in the initial user namespace."""
        return not self.in_user_namespace and (self.has(Capability.PERFMON) or self.has(Capability.SYS_ADMIN))
