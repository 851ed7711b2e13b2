"""perf's event names."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from hrrd.errors import UsageError
from hrrd.host.files import SYS_ROOT
from hrrd.perf.abi import PMU_TYPE_SHIFT, Attr, Breakpoint, Cache, CacheOp, CacheResult, EventType, Hardware, Software
from hrrd.perf.pmu import Pmu

_SOFTWARE = {
    "cpu-clock": Software.CPU_CLOCK,
    "task-clock": Software.TASK_CLOCK,
    "page-faults faults": Software.PAGE_FAULTS,
    "context-switches cs": Software.CONTEXT_SWITCHES,
    "cpu-migrations migrations": Software.CPU_MIGRATIONS,
    "minor-faults": Software.PAGE_FAULTS_MIN,
    "major-faults": Software.PAGE_FAULTS_MAJ,
    "alignment-faults": Software.ALIGNMENT_FAULTS,
    "emulation-faults": Software.EMULATION_FAULTS,
    "dummy": Software.DUMMY,
    "bpf-output": Software.BPF_OUTPUT,
    "cgroup-switches": Software.CGROUP_SWITCHES,
}
_HARDWARE = {
    "cycles cpu-cycles": Hardware.CPU_CYCLES,
    "instructions": Hardware.INSTRUCTIONS,
    "cache-references": Hardware.CACHE_REFERENCES,
    "cache-misses": Hardware.CACHE_MISSES,
    "branches branch-instructions": Hardware.BRANCH_INSTRUCTIONS,
    "branch-misses": Hardware.BRANCH_MISSES,
    "bus-cycles": Hardware.BUS_CYCLES,
    "stalled-cycles-frontend idle-cycles-frontend": Hardware.STALLED_CYCLES_FRONTEND,
    "stalled-cycles-backend idle-cycles-backend": Hardware.STALLED_CYCLES_BACKEND,
    "ref-cycles": Hardware.REF_CPU_CYCLES,
}
_CACHES = {
    "L1-dcache": Cache.L1D,
    "L1-icache": Cache.L1I,
    "LLC": Cache.LL,
    "dTLB": Cache.DTLB,
    "iTLB": Cache.ITLB,
    "branch": Cache.BPU,
    "node": Cache.NODE,
}
_CACHE_OPS = (
    ("loads", "load-misses", CacheOp.READ),
    ("stores", "store-misses", CacheOp.WRITE),
    ("prefetches", "prefetch-misses", CacheOp.PREFETCH),
)
_MEM = r"mem:(?P<address>\w*)(?:/(?P<length>\d\w*))?(?::(?P<access>[rwx]+))?(?::(?P<modifiers>\w+))?"
_MEM_NAME = r"(?:/name=(?P<name>[^/]+)/)?"


def _generic_events() -> dict[str, tuple[str, int, int]]:
    """The usual name, type and config for each spelling, in lower case."""
    events: dict[str, tuple[str, int, int]] = {}
    for event_type, table in ((EventType.SOFTWARE, _SOFTWARE), (EventType.HARDWARE, _HARDWARE)):
        for spellings, config in table.items():
            events |= dict.fromkeys(spellings.split(), (spellings.split()[0], event_type, config))
    for cache_name, cache in _CACHES.items():
        for accesses, misses, op in _CACHE_OPS:
            for suffix, result in ((accesses, CacheResult.ACCESS), (misses, CacheResult.MISS)):
                name = f"{cache_name}-{suffix}"
                events[name.lower()] = (name, EventType.HW_CACHE, cache | op << 8 | result << 16)
    return events


_GENERIC = _generic_events()


@dataclass(frozen=True)
class EventSpec:
    """What a name means on one PMU. A count times `scale` is in `unit`; `cpus` is None for any CPU."""

    name: str
    type: int
    fields: dict[str, int] = field(default_factory=dict)
    cpus: tuple[int, ...] | None = None
    scale: float = 1.0
    unit: str | None = None

    def attr(self, **fields: int) -> Attr:
        """The attributes for this event, with further fields set."""
        return Attr(**{"type": self.type, **self.fields, **fields})

    def is_software(self, *configs: Software) -> bool:
        return self.type == EventType.SOFTWARE and self.fields["config"] in configs


def split_event_list(text: str) -> list[str]:
    """Split at the commas that are not among a PMU's terms."""
    names = re.findall(r"\s*mem:(?:/name=[^/]*/|[^,])*|(?:[^,/]|/[^/]*/?)+", text)
    return [name.strip() for name in names if name.strip()]


def breakpoint_event(address: int, length: int | None = None, access: str = "w") -> EventSpec:
    """A hardware breakpoint on `length` bytes. `access` is `w`, `rw`, `x` or, on arm64, `r`."""
    if access not in ("r", "w", "rw", "wr", "x"):
        raise UsageError(f"a breakpoint's access is r, w, rw or x, not {access!r}")
    if length is None:
        length = 8 if access == "x" else 4  # perf's defaults; x86 takes no other length for an instruction
    if not 0 <= address < 2**64 or not 0 < length < 2**32:
        raise UsageError(f"{length} bytes at {address:#x} are not a range of memory")
    kind = sum(Breakpoint[letter].value for letter in access.upper())
    fields = {"bp_type": kind, "bp_addr": address, "bp_len": length}
    return EventSpec(f"mem:{address:#x}/{length}:{access}", EventType.BREAKPOINT, fields)


def parse_event(name: str, *, cpu: int = -1, sys_root: Path = SYS_ROOT) -> EventSpec:
    """Resolve a name such as `cycles:u`, `LLC-load-misses`, `r1a8`, `cpu/event=0x3c/` or `mem:0x4040/8:w`.

    On a hybrid CPU, `cpu` chooses among the PMUs.
    """
    variants = parse_event_variants(name, sys_root)
    return next((spec for spec in variants if spec.cpus and cpu in spec.cpus), variants[0])


def parse_event_variants(name: str, sys_root: Path = SYS_ROOT) -> list[EventSpec]:
    """Like `parse_event`, but for every PMU that the name covers."""
    if name.startswith("mem:"):
        return [_mem_event(name)]
    if "/" in name:
        match = re.fullmatch(r"([^/]+)/([^/]*)/:?(\w*)", name)
        if not match:
            raise UsageError(f"malformed event {name!r}; write it as pmu/term=value,.../")
        pmu = Pmu.find(match[1], sys_root)
        if pmu is None:
            known = ", ".join(other.name for other in Pmu.all(sys_root)[:12])
            raise UsageError(f"unknown PMU {match[1]!r} in event {name!r}; this host has {known}")
        specs, modifiers = [_on_pmu(pmu, match[2], f"{match[1]}/{match[2]}/")], match[3]
    else:
        base, _, modifiers = name.partition(":")
        specs, modifiers = _plain_event(base, name, sys_root), modifiers and f":{modifiers}"
    extra = _modifier_fields(modifiers.lstrip(":"), name)
    return [replace(spec, name=spec.name + modifiers, fields=spec.fields | extra) for spec in specs]


def _mem_event(name: str) -> EventSpec:
    malformed = UsageError(f"malformed event {name!r}; write it as mem:ADDRESS[/LENGTH][:rwx], as in mem:0x4040/8:w")
    if not (match := re.fullmatch(_MEM + _MEM_NAME, name)):
        raise malformed
    try:
        address, length = int(match["address"], 0), int(match["length"], 0) if match["length"] else None
    except ValueError:
        raise malformed from None
    spec = breakpoint_event(address, length, match["access"] or "rw")
    fields = spec.fields | _modifier_fields(match["modifiers"] or "", name)
    return replace(spec, name=match["name"] or name, fields=fields)


def _on_pmu(pmu: Pmu, terms: str, name: str) -> EventSpec:
    event = next((term for term in terms.split(",") if term in pmu.events()), None)
    scale, unit = (pmu.scale(event), pmu.unit(event)) if event else (1.0, None)
    return EventSpec(name, pmu.type, pmu.encode(terms), pmu.cpus, scale, unit)


def _plain_event(base: str, name: str, sys_root: Path) -> list[EventSpec]:
    if base.lower() in _GENERIC:
        base, event_type, config = _GENERIC[base.lower()]
    elif re.fullmatch(r"r(0x)?[0-9a-fA-F]{1,16}", base):
        event_type, config = EventType.RAW, int(base[1:], 16)
    elif specs := [_on_pmu(pmu, base, base) for pmu in Pmu.all(sys_root) if base in pmu.events()]:
        return specs
    else:
        close = difflib.get_close_matches(base.lower(), _GENERIC, n=1)
        hint = f"did you mean {_GENERIC[close[0]][0]}?" if close else "try task-clock, page-faults or cycles"
        raise UsageError(f"unknown event {name!r}; {hint}")
    cores = [] if event_type == EventType.SOFTWARE else Pmu.cores(sys_root)
    if len(cores) < 2:
        return [EventSpec(base, event_type, {"config": config})]
    if event_type == EventType.RAW:
        return [EventSpec(base, pmu.type, {"config": config}, pmu.cpus) for pmu in cores]
    return [EventSpec(base, event_type, {"config": config | pmu.type << PMU_TYPE_SHIFT}, pmu.cpus) for pmu in cores]


def _modifier_fields(modifiers: str, name: str) -> dict[str, int]:
    if not re.fullmatch(r"[ukhp]*", modifiers) or modifiers.count("p") > 3:
        raise UsageError(f"unknown modifier in event {name!r}; the modifiers are u, k, h and p to ppp")
    fields = {"precise_ip": modifiers.count("p")} if "p" in modifiers else {}
    if set(modifiers) & set("ukh"):
        levels = {"u": "exclude_user", "k": "exclude_kernel", "h": "exclude_hv"}
        fields |= {bit: int(letter not in modifiers) for letter, bit in levels.items()}
    return fields
