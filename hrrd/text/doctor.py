"""`hrrd doctor` for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hrrd.printable import printable
from hrrd.text.terminal import table


def render_diagnosis(diagnosis: dict[str, Any]) -> Iterator[str]:
    host = diagnosis["host"]
    yield printable(f"hrrd {diagnosis['hrrd']}, Python {host['python']}, Linux {host['kernel']} on {host['machine']}")
    yield f"perf_event_paranoid: {host['perf_event_paranoid']}"
    yield f"capabilities that matter: {', '.join(host['capabilities']) or 'none'}"
    for gpu in diagnosis["gpus"]:
        read = [engine["name"] for engine in gpu["engines"] if engine["busy_ns"] is not None]
        yield printable(f"GPU {gpu['pci_bdf']} ({gpu['driver']}), engines read: {' '.join(read) or 'none'}")
    yield ""
    rows = ([source["source"], source["state"], source["reason"]] for source in diagnosis["sources"])
    yield from table(("SOURCE", "STATE", "WHY"), rows, "<<<")
    if checks := diagnosis.get("selftest"):
        yield ""
        yield from table(("CHECK", "RESULT", "DETAIL"), ([c["check"], c["result"], c["detail"]] for c in checks), "<<<")
    if diagnosis["gpus"]:
        yield ""
        yield "When you report how hrrd does on this GPU, attach the output of: hrrd doctor --json"
