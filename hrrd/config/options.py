"""Every setting, once: its flag, its key in the file, its variable, how it is read and what it is for."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from hrrd.config import budgets
from hrrd.config.capture import STACKS, STRATEGIES, WAITS, CaptureOptions
from hrrd.config.push import ROUTES, store_url, tenant_id
from hrrd.host.users import parse_user
from hrrd.quantities import parse_address, parse_duration, parse_size

_MAX_PATTERN_LENGTH = 4096
DEFAULT_OWNER_SOCKET = "/run/hrrd/owners.sock"

_MAX_HOST_NAME_LENGTH = 253


class Option(NamedTuple):
    """One setting of the daemon.

    `kind` is what a file may give: text, a number, either (`10GiB` or bytes), or true and false.
    """

    name: str
    kind: Literal["text", "number", "amount", "switch"]
    parse: Callable[[str], Any]
    metavar: str
    help: str
    short: str = ""
    repeats: bool = False


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text[:20]) < 2**62:
        raise ValueError(f"{text!r} is not a whole number above 0")
    return int(text)


def pattern(text: str) -> re.Pattern[str]:
    try:
        if len(text) > _MAX_PATTERN_LENGTH:
            raise ValueError(f"a pattern may have at most {_MAX_PATTERN_LENGTH} characters")
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None


def label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", key) or len(value) > 256:
        raise ValueError(f"{text!r} is not a label; write it as name=value, with a value of at most 256 characters")
    return key, os.fsencode(value).decode("utf-8", "backslashreplace")


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "yes", "on", "1")


def _path(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text!r} is not a path")
    return os.path.expanduser(text)


def _host_name(text: str) -> str:
    if not 0 < len(name := text.strip()) <= _MAX_HOST_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"{text!r} is not a host's name; give 1 to {_MAX_HOST_NAME_LENGTH} printable characters")
    return name


def _glob(text: str) -> str:
    path = re.sub(r"^/sys/fs/cgroup(/unified)?(?=/)", "", _path(text.strip()))
    return path if path.startswith(("/", "*")) else f"/{path}"


def _socket_path(text: str) -> str | None:
    if text.strip().lower() in ("none", ""):
        return None
    if not os.path.isabs(path := _path(text.strip())):
        raise ValueError(f"{text!r} is not a whole path; give one such as {DEFAULT_OWNER_SOCKET}, or none")
    return os.path.normpath(path)


def _events(text: str) -> list[str]:
    from hrrd.perf.names import split_event_list  # reading an archive, which shares the budgets, needs no perf

    if not (names := split_event_list(text)):
        raise ValueError("no event is named; try task-clock or page-faults")
    return names


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (word := text.strip().lower()) not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return word

    return parse


def _between(parse: Callable[[str], Any], low: str, high: str) -> Callable[[str], Any]:
    def bounded(text: str) -> Any:
        if not parse(low) <= (value := parse(text)) <= parse(high):
            raise ValueError(f"{text!r} is not between {low} and {high}")
        return value

    return bounded


def _or_none(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def optional(text: str) -> Any:
        try:
            return None if text.strip().lower() == "none" else parse(text)
        except ValueError as error:
            raise ValueError(f"{error}; for no limit, write none") from None

    return optional


def _sendable_age_ns(text: str) -> int:
    if (age_ns := budgets.age_ns(text)) < 600 * 10**9:
        raise ValueError(f"{text!r} would leave data out while it waits for its turn; give at least 10m")
    return age_ns


def _flag(name: str, text: str) -> Option:
    return Option(name, "switch", _switch, "", text)


def _count(name: str, text: str) -> Option:
    return Option(name, "number", positive, "N", text)


CAPTURE = (
    Option("frequency", "number", positive, "HZ", "samples a second (record: 99; serve: 19)", "-F"),
    Option("period", "number", positive, "N", "sample every Nth event instead", "-c"),
    Option(
        "events",
        "text",
        _events,
        "EVENT,...",
        "perf's event names; the first triggers the samples (task-clock, page-faults, context-switches, "
        "and cycles and instructions where they count)",
        "-e",
        repeats=True,
    ),
    Option("stacks", "text", _one_of(*STACKS), "full|fp|none", "unwound, by frame pointers, or none (full)"),
    Option("stack_size", "amount", _between(parse_size, "1K", "64K"), "SIZE", "copied for each full stack (32K)"),
    _flag("off_cpu", "record where threads wait, too (record: for Python; serve: for GPU jobs, ranks and PyTorch)"),
    Option(
        "waits", "text", _one_of(*WAITS), "exact|sampled", "how that is done (record --off-cpu: exact; else sampled)"
    ),
    _flag("python", "name Python functions (on); if given, also use py-spy where hrrd cannot"),
    _flag("until_exec", "stop capturing a process when it starts another program"),
    Option("strategy", "text", _one_of(*STRATEGIES), "NAME", "which events are opened; see docs/serve.md (auto)"),
    _flag("command_line", "store command lines, which may hold secrets"),
)
RECORDING = (
    Option("gpu_interval", "amount", _between(parse_duration, "10ms", "1s"), "TIME", "between GPU readings (100ms)"),
    Option("label", "text", label, "NAME=VALUE", "label every process", repeats=True),
    Option("host_name", "text", _host_name, "NAME", "this machine's name in the archive (its hostname)"),
    Option("reserve", "amount", budgets.disk_reserve, "SIZE|N%", "disk space to leave free (5%, at most 1GiB)"),
    Option("hrr_base", "text", lambda t: os.path.abspath(_path(t)), "DIR", "join the HRR captures there", repeats=True),
)
MATCHERS = (
    Option("comm", "text", pattern, "REGEX", "by name", repeats=True),
    Option("cmdline", "text", pattern, "REGEX", "by command line", repeats=True),
    Option("user", "amount", parse_user, "USER", "by user name or uid", "--uid", repeats=True),
    Option("cgroup", "text", _glob, "GLOB", "by cgroup, with those below it", repeats=True),
    _flag("gpu", "by whether they use a GPU"),
)
PIDS = Option("pid", "number", positive, "N", "this process, whatever the rest says", repeats=True)
RETENTION = (
    Option("max_size", "amount", _or_none(budgets.standing_size), "SIZE", "of all data (10GiB)"),
    Option("max_age", "amount", _or_none(budgets.standing_age_ns), "AGE", "of any data (14d)"),
    Option("max_processes", "amount", _or_none(positive), "N", "folders (20000)"),
    Option("max_pinned_size", "amount", budgets.byte_count, "SIZE", "pinned automatically (a tenth of max_size)"),
    Option("max_pinned_age", "amount", budgets.age_ns, "AGE", "of an automatic pin (30d)"),
)
# Pruning by hand happens once, so it may be told to keep little or nothing.
_ONCE = {"max_size": _or_none(budgets.byte_count), "max_age": _or_none(budgets.age_ns)}
PRUNING = tuple(option._replace(parse=_ONCE.get(option.name, option.parse)) for option in RETENTION)
MAX_SLOWDOWN = Option(
    "max_slowdown",
    "amount",
    _or_none(budgets.slowdown),
    "SHARE",
    "of a job's time that events may take, as estimated (serve: 1%; record: 10%)",
)
BUDGETS = (
    MAX_SLOWDOWN,
    _count("max_captures", "processes with a folder open at once (512)"),
    Option("max_descriptors", "number", _between(positive, "64", "1073741824"), "N", "open files (the hard limit)"),
    _count("max_events", "perf events in the kernel, inherited copies included (100000)"),
    Option(
        "max_locked_memory", "amount", _or_none(budgets.locked_bytes), "SIZE", "for the rings (what the limits allow)"
    ),
    Option("max_series", "number", _between(positive, "20", "10000000"), "N", "of processes and workloads (5000)"),
    Option("max_cpu", "amount", budgets.cpu_share, "SHARE", "of one CPU, for hrrd and its workers (20%)"),
    Option(
        "max_memory",
        "amount",
        _between(budgets.byte_count, "128M", "1T"),
        "SIZE",
        "resident, for hrrd and its workers (1.5GiB, or three quarters of its cgroup's limit)",
    ),
)
SERVICE = (
    Option("output", "text", _path, "DIR", "the archive (/var/lib/hrrd)", "-o"),
    Option("listen", "amount", parse_address, "HOST:PORT", "for /metrics and /healthz (127.0.0.1:9713)"),
    Option("tls_certificate", "text", _path, "FILE", "serve HTTPS with this PEM chain"),
    Option("tls_key", "text", _path, "FILE", "its key, if that is in another file"),
    Option("tls_client_ca", "text", _path, "FILE", "admit only clients with a certificate from these authorities"),
    Option("series_grace", "amount", parse_duration, "TIME", "keep a dead process's series this long (1m)"),
    Option("pod_logs", "text", _path, "DIR", "the kubelet's log folders, whose names name pods (/var/log/pods)"),
    Option("owner_socket", "text", _socket_path, "PATH", "let users read their own processes there (none)"),
    _flag("findings", "notice hangs, stragglers and deaths, and pin the time around them (yes)"),
    _flag("hold_xe", "keep Xe's events open while the GPU is unused, at a cost in power"),
    _flag("netlink", "use the process connector and taskstats, given CAP_NET_ADMIN (yes)"),
)
PUSH = (
    Option("to", "text", store_url, "URL", "the store's base address, such as http://HOST:4040"),
    Option("protocol", "text", _one_of(*ROUTES), "|".join(ROUTES), "what the store speaks (pyroscope)"),
    Option("credentials", "text", _path, "FILE", "holds USER:PASSWORD, or a bearer token"),
    Option("tenant", "amount", tenant_id, "ID", "for the header X-Scope-OrgID"),
    Option("ca", "text", _path, "FILE", "trust these authorities (the system's)"),
    Option("certificate", "text", _path, "FILE", "show the store this PEM chain"),
    Option("key", "text", _path, "FILE", "its key, if that is in another file"),
    Option("interval", "amount", _between(parse_duration, "1s", "5m"), "TIME", "that one profile covers (10s)"),
    Option("max_age", "amount", _or_none(_sendable_age_ns), "AGE", "leave out what is older (1h)"),
    _count("max_series", "sets of labels for each host, within an hour (200)"),
    Option("cursor", "text", _path, "DIR", "where to note what has been sent (in the archive)"),
)
_PUSH_KEYS = {option.name: f"push_{option.name}" for option in PUSH} | {"to": "push"}
SERVICE_PUSH = tuple(option._replace(name=_PUSH_KEYS[option.name]) for option in PUSH)
SERVE = (*SERVICE, PIDS, *MATCHERS, *CAPTURE, *RECORDING, *RETENTION, *BUDGETS, *SERVICE_PUSH)

_FIELDS = {"frequency": "frequency_hz", "stack_size": "stack_bytes"}


def capture_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of CaptureOptions that some settings give. A frequency puts an earlier period out of force."""
    fields = {_FIELDS.get(option.name, option.name): values[option.name] for option in CAPTURE if option.name in values}
    if "events" in fields:
        fields["events"] = tuple(name for names in fields["events"] for name in names)
    if "frequency_hz" in fields:
        fields.setdefault("period", None)
    return fields


def push_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of PushSettings that the daemon's settings give."""
    return {name: values[key] for name, key in _PUSH_KEYS.items() if key in values}


def capture_options(values: Mapping[str, Any], **defaults: Any) -> CaptureOptions:
    return CaptureOptions(**defaults | capture_fields(values))
