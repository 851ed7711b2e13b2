"""`hrrd engines` for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hrrd.gpu_series import DETAILS
from hrrd.printable import printable
from hrrd.quantities import size
from hrrd.text.gpu_details import Figure, describe_details
from hrrd.text.terminal import table


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def render_engines(update: dict[str, Any]) -> Iterator[str]:
    for device in update["devices"]:
        title = "  ".join(filter(None, (device["pci_bdf"], device["driver"], device["pci_id"])))
        yield printable(f"{title}  busiest engine {_percent(device['busy_share'])}")
        if readings := [text for series in device["series"] if (text := _describe(series))]:
            yield printable("  " + ", ".join(readings))
        figures = (Figure(s["name"], s["labels"], s["value"], s.get("per_second")) for s in device["series"])
        yield from (printable(f"  {title}: {text}") for title, text in describe_details(figures).items())
        if device["state"] == "working" and device["without_readings"]:
            yield "  no readings of: " + ", ".join(DETAILS[name].title for name in device["without_readings"])
        if device["engines"]:
            yield from table(("ENGINE OR GROUP", "CLASS", "BUSY", ""), _engine_rows(device), "<<><", "  ")
        if device["clients"]:
            yield from table(("PID", "COMMAND", "MEMORY", "BUSY"), map(_client_row, device["clients"]), "><><", "  ")
        yield ""
    for source in update["sources"]:
        if source["state"] != "working":
            yield printable(f"{source['source']} {source['state']}: {source['reason']}")


def _engine_rows(device: dict[str, Any]) -> Iterator[list[str]]:
    for engine in device["engines"]:
        # A reason that all engines share is printed once, below the tables.
        reason = engine["reason"] if device["state"] == "working" else None
        yield [engine["name"], engine["engine_class"], _percent(engine["busy_share"]), reason or ""]
    for group in device["groups"]:
        if group["type"].endswith("_ALL") and len(group["engines"]) > 1:
            tile = "" if group["subdevice"] is None else f"tile {group['subdevice']}"
            yield [group["type"].removeprefix("ZES_ENGINE_GROUP_"), tile, _percent(group["busy_share"]), ""]


def _client_row(client: dict[str, Any]) -> list[str]:
    sizes = [kinds.get("resident", kinds.get("total", 0)) for kinds in client["memory_bytes"].values()]
    busy = "  ".join(f"{engine['engine_class']} {_percent(engine['busy_share'])}" for engine in client["engines"])
    return [str(client["pid"]), client["comm"] or "?", size(sum(sizes)) if sizes else "-", busy or "-"]


def _describe(series: dict[str, Any]) -> str | None:
    name, labels, value, rate = series["name"], series["labels"], series["value"], series.get("per_second")
    gt = "".join(f"{key}{labels[key]} " for key in ("gt", "tile") if key in labels)
    if name == "gpu_frequency" and labels["kind"] == "actual":
        return f"{gt}{value} MHz"
    if name == "gpu_sleep" and rate is not None:
        return f"{gt}asleep {rate / 1e9:.0%}"
    if name == "gpu_energy" and rate is not None:
        return f"{labels['domain']} {rate / 1e6:.1f} W"
    if name == "gpu_power":
        return f"{value / 1e6:.1f} W"
    if name == "gpu_memory_used":
        return f"{gt}{labels['region']} {size(value)}"
    if name == "gpu_resolution":
        return f"{labels['engine']} resolves {value / 1e6:.0f} ms"
    if name == "gpu_throttled" and value:
        return f"{gt}throttled ({labels['reason']})"
    if name == "gpu_unattributed_busy" and rate and rate >= 1e7:
        return f"unattributed {labels['engine_class']} {rate / 1e9 / int(labels['capacity']):.0%}"
    return "suspended" if name == "gpu_suspended" and value else None
