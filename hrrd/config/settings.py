"""The daemon's settings: the file, then the environment, then the flags, each above the one before."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hrrd.archive.files.space import Reserve
from hrrd.archive.retention.policy import Budget
from hrrd.config.capture import CaptureOptions
from hrrd.config.file import read_config
from hrrd.config.options import MATCHERS, PIDS, SERVE, capture_fields, capture_options, push_fields
from hrrd.config.push import OTLP, PushSettings
from hrrd.discovery.rules import Rule
from hrrd.errors import UsageError

DEFAULT_FILE = "/etc/hrrd/hrrd.toml"
DEFAULT_FOLDER = "/var/lib/hrrd"
_SELECTORS = (PIDS.name, *(option.name for option in MATCHERS))


@dataclass(frozen=True)
class Settings:
    """Everything that `hrrd serve` was configured with, parsed and checked."""

    output: str
    capture: CaptureOptions
    include: tuple[Rule, ...]
    exclude: tuple[Rule, ...]
    pids: tuple[int, ...]
    labels: dict[str, str]
    hrr_bases: tuple[str, ...]
    budget: Budget
    reserve: Reserve = field(default_factory=Reserve)
    host_name: str | None = None
    listen: tuple[str, int] = ("127.0.0.1", 9713)
    tls_certificate: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    series_grace: float = 60
    pod_logs: str = "/var/log/pods"
    gpu_interval: float = 0.1
    findings: bool = True
    hold_xe: bool = False
    netlink: bool = True
    max_captures: int = 512
    max_descriptors: int | None = None
    max_events: int = 100_000
    max_locked_memory: int | None = None
    max_series: int = 5000
    max_cpu: float = 0.2
    max_memory: int | None = None
    max_slowdown: float | None = 0.01
    push: PushSettings | None = None
    owner_socket: str | None = None

    @property
    def has_rules(self) -> bool:
        return bool(self.include or self.pids)

    def options_for(self, rule: Rule | None) -> CaptureOptions:
        return replace(self.capture, **dict(rule.options)) if rule and rule.options else self.capture


def default_folder() -> str:
    return os.environ.get("STATE_DIRECTORY", "").partition(":")[0] or DEFAULT_FOLDER


def retention_budget(values: Mapping[str, Any]) -> Budget:
    fields = {"max_size": "max_bytes", "max_age": "max_age_ns", "max_processes": "max_processes"}
    fields |= {"max_pinned_size": "max_pinned_bytes", "max_pinned_age": "max_pinned_age_ns"}
    return Budget(**{fields[name]: values[name] for name in fields if name in values})


def load_settings(path: str | None = None, flags: Mapping[str, Any] | None = None) -> Settings:
    """Raises UsageError. `flags` holds only those that were given."""
    path = path or os.environ.get("HRRD_CONFIG") or (DEFAULT_FILE if os.path.lexists(DEFAULT_FILE) else None)
    values: dict[str, Any] = {"output": default_folder()}
    values |= read_config(path) if path else {}
    for layer in (_from_environment(), flags or {}):
        # What to capture is one choice, and so is the rate: a layer that makes it replaces all that is below.
        for choice in ((*_SELECTORS, "include"), ("frequency", "period")):
            if layer.keys() & choice:
                values = {name: value for name, value in values.items() if name not in choice}
        values |= layer
    if not values.get("tls_certificate") and (values.get("tls_key") or values.get("tls_client_ca")):
        raise UsageError("tls_key and tls_client_ca need tls_certificate too")
    own_rule = replace(_rule(values), options=())
    rules = {name: tuple(map(_rule, values.pop(name, ()))) for name in ("include", "exclude")}
    plain = {name: values[name] for name in values.keys() & Settings.__dataclass_fields__}
    plain["push"] = _push_settings(push_fields(values))
    return Settings(
        capture=capture_options(values, frequency_hz=19, waits="sampled"),
        include=(own_rule, *rules["include"]) if own_rule else rules["include"],
        exclude=rules["exclude"],
        pids=tuple(values.get("pid", ())),
        labels=dict(values.get("label", ())),
        hrr_bases=tuple(values.get("hrr_base", ())),
        budget=retention_budget(values),
        **plain,
    )


def _push_settings(given: Mapping[str, Any]) -> PushSettings | None:
    """OTLP can do without an address, which OpenTelemetry's variables then give."""
    return PushSettings.of(given) if "to" in given or given.get("protocol") == OTLP else None


def _from_environment() -> dict[str, Any]:
    """Other HRRD_ variables are let be: Kubernetes makes some of its own for a Service of that name."""
    values = {}
    for option in SERVE:
        variable = f"HRRD_{option.name.upper()}"
        variable = "HRRD_UID" if option.name == "user" and variable not in os.environ else variable
        if text := os.environ.get(variable, "").strip():
            lines = text.replace(",", "\n") if option.name in ("pid", "user", "label") else text
            try:
                values[option.name] = (
                    [option.parse(line.strip()) for line in lines.split("\n")] if option.repeats else option.parse(text)
                )
            except ValueError as error:
                raise UsageError(f"{variable}: {error}") from None
    return values


def _rule(values: Mapping[str, Any]) -> Rule:
    lists = {option.name: tuple(values.get(option.name, ())) for option in MATCHERS if option.repeats}
    return Rule(**lists, gpu=values.get("gpu"), options=tuple(capture_fields(values).items()))
