"""Opening, controlling and reading events and groups."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterable

from hrrd.errors import PerfError
from hrrd.perf.abi import IOC_FLAG_GROUP, SYSCALL_NUMBERS, Attr, EventType, Ioctl, OpenFlag, ReadFormat
from hrrd.perf.counts import GroupCount, ReadLayout
from hrrd.perf.explain import explain_modify, explain_open, is_own_thread
from hrrd.perf.names import EventSpec, parse_event

_MAX_READ_BYTES = 16384  # the kernel refuses a group whose read would be larger
_SYSCALL_NUMBER = SYSCALL_NUMBERS.get(os.uname().machine) if ctypes.sizeof(ctypes.c_void_p) == 8 else None
_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = (ctypes.c_long, ctypes.POINTER(Attr), *[ctypes.c_long] * 4)


def _perf_event_open(attr: Attr, pid: int, cpu: int, group_fd: int, flags: int) -> int:
    """The system call: a descriptor, or a negative errno."""
    if _SYSCALL_NUMBER is None:
        raise PerfError(errno.ENOSYS, "perf events need a 64-bit Python on x86-64 or arm64")
    fd: int = _syscall(_SYSCALL_NUMBER, attr, pid, cpu, group_fd, flags)
    return fd if fd >= 0 else -ctypes.get_errno()


def _default_name(attr: Attr) -> str:
    if attr.type == EventType.BREAKPOINT:
        return f"the breakpoint at {attr.bp_addr:#x}"
    return f"event {attr.type}:{attr.config:#x}"


class Event:
    """One open event.

    `pid` is a thread id, 0 for the calling thread or -1 for all; `cpu` is a CPU or -1 for any.
    `name` is used in error messages. SIGTRAP kills a process that does not expect it, so `sigtrap` on
    another process is refused unless `target_asked_for_sigtrap` is set.
    """

    def __init__(
        self,
        attr: Attr,
        pid: int = 0,
        cpu: int = -1,
        *,
        leader: Event | None = None,
        flags: int = 0,
        name: str | None = None,
        target_asked_for_sigtrap: bool = False,
    ) -> None:
        self.attr = attr
        self.name = name or _default_name(attr)
        if attr.sigtrap and not target_asked_for_sigtrap and not is_own_thread(pid):
            why = f"sigtrap would kill task {pid}; pass target_asked_for_sigtrap=True only if it handles SIGTRAP"
            raise PerfError(errno.EPERM, f"cannot open {self.name}: {why}")
        group_fd = leader.fileno() if leader else -1
        self._fd = _perf_event_open(attr, pid, cpu, group_fd, flags | OpenFlag.FD_CLOEXEC.value)
        if self._fd < 0:
            code = -self._fd
            raise PerfError(code, f"cannot open {self.name}: {explain_open(code, attr, pid, cpu)}")
        self._layout: ReadLayout | None = None

    def fileno(self) -> int:
        if self._fd < 0:
            raise ValueError(f"{self.name} is closed")
        return self._fd

    @property
    def id(self) -> int:
        """The id that the kernel puts in this event's records, and in those of its inherited copies."""
        buffer = bytearray(8)
        self._ioctl(Ioctl.ID, buffer)
        return int.from_bytes(buffer, "little")

    def enable(self, *, group: bool = False) -> None:
        self._ioctl(Ioctl.ENABLE, IOC_FLAG_GROUP if group else 0)

    def disable(self, *, group: bool = False) -> None:
        self._ioctl(Ioctl.DISABLE, IOC_FLAG_GROUP if group else 0)

    def refresh(self, samples: int) -> None:
        """Enable a sampling event that is not inherited, until it has taken so many more samples."""
        self._ioctl(Ioctl.REFRESH, samples)

    def reset(self, *, group: bool = False) -> None:
        self._ioctl(Ioctl.RESET, IOC_FLAG_GROUP if group else 0)

    def set_period(self, period: int) -> None:
        """Change the period or frequency. Threads that already inherited the event keep the old one."""
        self._ioctl(Ioctl.PERIOD, bytearray(struct.pack("Q", period)))

    def set_filter(self, expression: str) -> None:
        """Have a tracepoint count only where its fields fit an expression, such as `sig == 11`. It works once."""
        self._ioctl(Ioctl.SET_FILTER, bytearray(expression.encode() + b"\0"))

    def modify(self, **fields: int) -> None:
        """Change a breakpoint's `bp_addr`, `bp_len`, `bp_type` or `sig_data`, here and in every inherited copy.

        The breakpoint is enabled afterwards, unless `disabled=1` is given.
        """
        attr = self.attr.replace(**{"disabled": 0, **fields})
        try:
            fcntl.ioctl(self.fileno(), Ioctl.MODIFY_ATTRIBUTES, bytearray(attr))
        except OSError as error:
            code = error.errno or errno.EIO
            raise PerfError(code, f"cannot modify {self.name}: {explain_modify(code, attr)}") from None
        self.attr = attr

    def redirect(self, owner: Event) -> None:
        """Send records to the ring of `owner`, which must be mapped and share this event's CPU and clock."""
        self._ioctl(Ioctl.SET_OUTPUT, owner.fileno())

    def read(self) -> GroupCount:
        """The current values, with those of live and dead inherited copies added."""
        self._layout = self._layout or ReadLayout(self.attr.read_format)
        try:
            return self._layout.unpack(os.read(self.fileno(), _MAX_READ_BYTES))[0]
        except struct.error:
            why = "it was pushed off the PMU or its device is gone; open it again"
            raise PerfError(errno.ENODATA, f"cannot read {self.name}: {why}") from None
        except ChildProcessError:
            why = "a thread inherited the group while it was incomplete; open it again"
            raise PerfError(errno.ECHILD, f"cannot read {self.name}: {why}") from None
        except OSError as error:
            raise self._failure("read", error) from None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def __enter__(self) -> Event:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ioctl(self, request: Ioctl, argument: int | bytearray) -> None:
        try:
            fcntl.ioctl(self.fileno(), request, argument)
        except OSError as error:
            raise self._failure(f"apply {request.name} to", error) from None

    def _failure(self, action: str, error: OSError) -> PerfError:
        advice = {
            errno.ENODEV: "its device is gone; open it again",
            errno.EINVAL: "that does not suit the event; a shared ring must be mapped and match in CPU and clock",
        }
        code = error.errno or errno.EIO
        return PerfError(code, f"cannot {action} {self.name}: {advice.get(code, error.strerror)}")


class Group:
    """Events that are scheduled and read together; the first leads. All open, or none.

    A member is an `Attr`, used as it is, or a name or `EventSpec`. Those get `fields`, and by
    default a read format with every member's value and both times. `name` stands for an `Attr` in errors.
    """

    def __init__(
        self,
        members: Iterable[Attr | EventSpec | str],
        pid: int = 0,
        cpu: int = -1,
        *,
        name: str | None = None,
        target_asked_for_sigtrap: bool = False,
        **fields: int,
    ) -> None:
        times = ReadFormat.TOTAL_TIME_ENABLED | ReadFormat.TOTAL_TIME_RUNNING
        fields.setdefault("read_format", ReadFormat.GROUP | times)
        self.events: list[Event] = []
        start = False
        try:
            for member in members:
                spec = parse_event(member, cpu=cpu) if isinstance(member, str) else member
                attr, label = (spec, name) if isinstance(spec, Attr) else (spec.attr(**fields), spec.name)
                if not self.events:
                    # A member that joins a running leader may count nothing until the thread is next
                    # scheduled in, so the leader waits until the group is whole.
                    start, attr = not attr.disabled, attr.replace(disabled=1)
                leader, asked = self.leader if self.events else None, target_asked_for_sigtrap
                self.events.append(Event(attr, pid, cpu, leader=leader, name=label, target_asked_for_sigtrap=asked))
            if start:
                self.leader.enable()
        except BaseException:
            self.close()
            raise

    @property
    def leader(self) -> Event:
        return self.events[0]

    def enable(self) -> None:
        self.leader.enable(group=True)

    def disable(self) -> None:
        self.leader.disable(group=True)

    def read(self) -> GroupCount:
        return self.leader.read()

    def close(self) -> None:
        for event in self.events:
            event.close()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
