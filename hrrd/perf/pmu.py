"""A PMU as sysfs describes it: its type, its named events and the bit layout of its terms."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from hrrd.errors import UsageError
from hrrd.host.cpus import parse_cpu_list
from hrrd.host.files import SYS_ROOT, read_int, read_text

CONFIG_FIELDS = ("config", "config1", "config2", "config3")
_METADATA = (".unit", ".scale", ".per-pkg", ".snapshot")
_DEVICES = "bus/event_source/devices"


def _listdir(path: Path) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


@dataclass(frozen=True)
class Pmu:
    """One performance monitoring unit, which turns names of events into their configuration.

    `cpus` are those that the PMU's events must be opened on, or None for any.
    """

    name: str
    type: int
    cpus: tuple[int, ...] | None
    path: Path

    @classmethod
    def find(cls, name: str, sys_root: Path = SYS_ROOT) -> Pmu | None:
        """Look a PMU up. Its type is allotted at registration, so look again after its driver is rebound."""
        path = sys_root / _DEVICES / name
        pmu_type = read_int(path / "type")
        if pmu_type is None:
            return None
        cpus = read_text(path / "cpus") or read_text(path / "cpumask")
        return cls(name, pmu_type, tuple(parse_cpu_list(cpus)) if cpus else None, path)

    @classmethod
    def all(cls, sys_root: Path = SYS_ROOT) -> list[Pmu]:
        return [pmu for name in _listdir(sys_root / _DEVICES) if (pmu := cls.find(name, sys_root))]

    @classmethod
    def cores(cls, sys_root: Path = SYS_ROOT) -> list[Pmu]:
        """The PMUs of the CPU cores: one, one for each kind of core on a hybrid CPU, or none."""
        return [pmu for pmu in cls.all(sys_root) if pmu.name == "cpu" or read_text(pmu.path / "cpus")]

    def events(self) -> list[str]:
        return [name for name in _listdir(self.path / "events") if not name.endswith(_METADATA)]

    def formats(self) -> list[str]:
        return _listdir(self.path / "format")

    def unit(self, event: str) -> str | None:
        return read_text(self.path / "events" / f"{event}.unit")

    def scale(self, event: str) -> float:
        return float(read_text(self.path / "events" / f"{event}.scale") or 1)

    def encode(self, terms: str) -> dict[str, int]:
        """The config fields for terms such as `event=0x02,gt=1`, among which may be an event's name."""
        fields = dict.fromkeys(CONFIG_FIELDS, 0)
        formats = self.formats()
        for term, text in self._expand(terms).items():
            value = self._number(term, text)
            if term in CONFIG_FIELDS:  # a whole field, which may use bits that no format advertises
                fields[term] |= value
            elif term in formats:
                self._deposit(term, value, fields)
            else:
                known = ", ".join([*formats, *self.events()][:12]) or "config"
                raise UsageError(f"PMU {self.name} has no event or term {term!r}; it knows {known}")
        return fields

    def _expand(self, terms: str) -> dict[str, str]:
        named: dict[str, str] = {}
        given: dict[str, str] = {}
        for term in filter(None, map(str.strip, terms.split(","))):
            key, equals, value = term.partition("=")
            if equals or key not in self.events():
                given[key] = value if equals else "1"
                continue
            for part in filter(None, (read_text(self.path / "events" / key) or "").split(",")):
                key, equals, value = part.strip().partition("=")
                named[key] = value if equals else "1"
        return named | given

    def _number(self, term: str, text: str) -> int:
        try:
            value = int(text, 16 if text.lower().startswith("0x") else 10)
        except ValueError:
            value = -1
        if not 0 <= value < 2**64:
            raise UsageError(f"term {term!r} of PMU {self.name} needs a number, as in {term}=1, not {text!r}")
        return value

    def _deposit(self, term: str, value: int, fields: dict[str, int]) -> None:
        field, _, ranges = (read_text(self.path / "format" / term) or "").partition(":")
        if field not in fields:
            raise UsageError(f"term {term!r} of PMU {self.name} lives in {field!r}, which hrrd cannot set")
        bits = parse_cpu_list(ranges)  # the same list syntax; a term's bits need not be adjacent
        if value >> len(bits):
            raise UsageError(f"term {term!r} of PMU {self.name} is at most {2 ** len(bits) - 1}, not {value}")
        for position, bit in enumerate(bits):
            fields[field] |= (value >> position & 1) << bit
