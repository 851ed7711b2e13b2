"""The GPUs in `hrrd top`: a line for each, or all their details."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hrrd.gpu_series import (
    ENERGY,
    ENGINE_BUSY,
    MEMORY_USED,
    POWER,
    QUANTITIES,
    SECOND_NS,
    SM_ACTIVE,
    SUSPENDED,
    TEMPERATURE,
    Quantity,
)
from hrrd.printable import printable
from hrrd.quantities import size
from hrrd.text.gpu_details import Figure, describe_details
from hrrd.text.terminal import table
from hrrd.top.scrape import View

_BAR = 20


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def _figures(view: View) -> dict[str, list[Figure]]:
    """By GPU, in the units of the archive."""
    figures = defaultdict(list)
    for quantity in QUANTITIES:
        name, factor = quantity.metric.removeprefix("hrrd_"), quantity.metric_factor
        for (labels, value), (_, rate) in zip(view.levels(name), view.rates(name), strict=True):
            figure = Figure(quantity.name, labels, value / factor, None if rate is None else rate / factor)
            figures[labels.get("pci_bdf", "")].append(figure)
    return figures


def _levels(figures: list[Figure], quantity: Quantity) -> list[float]:
    return [figure.value for figure in figures if figure.name == quantity.name]


def _rates(figures: list[Figure], quantity: Quantity) -> list[float]:
    return [f.per_second for f in figures if f.name == quantity.name and f.per_second is not None]


def _gpus(view: View) -> list[tuple[str, str]]:
    return sorted((labels.get("pci_bdf", ""), labels.get("driver", "")) for labels, _ in view.levels("gpu_info"))


def gpu_table(view: View) -> Iterator[str]:
    def whole(name: str) -> dict[str, float | None]:
        rates = view.rates(f"gpu_group_{name}_seconds_total")
        return {of.get("pci_bdf", ""): rate for of, rate in rates if of.get("group") == "ALL" and not of.get("tile")}

    active, observed, by_gpu, rows, troubles = whole("active"), whole("observed"), _figures(view), [], []
    for bdf, driver in _gpus(view):
        seen, rate, figures = observed.get(bdf), active.get(bdf), by_gpu[bdf]
        busy = min(1, rate / seen) if seen and rate is not None else None
        memory, celsius = _levels(figures, MEMORY_USED), _levels(figures, TEMPERATURE)
        microwatts, sm = _rates(figures, ENERGY) or _levels(figures, POWER), _rates(figures, SM_ACTIVE)
        rows.append(
            [
                bdf,
                driver,
                f"[{'|' * round((busy or 0) * _BAR):{_BAR}}] {share(busy):>4}",
                share(min(1, max(sm) / SECOND_NS) if sm else None),
                size(sum(memory)) if memory else "-",
                f"{max(celsius) / 1000:.0f} C" if celsius else "-",
                f"{max(microwatts) / 1e6:.0f} W" if microwatts else "-",
                _engines(figures, seen),
            ]
        )
        if trouble := describe_details(figures, only_trouble=True):
            troubles.append(printable(f"{bdf}  " + "; ".join(f"{title}: {text}" for title, text in trouble.items())))
    if rows:
        yield from table(["GPU", "DRIVER", "BUSY", "SMS", "MEMORY", "TEMP", "POWER", "ENGINES"], rows, "<<<>>>><")
        yield from troubles
    else:
        reasons = (of.get("reason") for of, _ in view.levels("source_problem") if of.get("source") == "gpu")
        yield printable(f"No GPU: {next(reasons, 'the daemon reports none')}")


def _engines(figures: list[Figure], observed_rate: float | None) -> str:
    if not observed_rate:
        return "suspended" if any(_levels(figures, SUSPENDED)) else "not read"
    engines = [f for f in figures if f.name == ENGINE_BUSY.name and f.per_second is not None]
    shares = {f.labels.get("engine", ""): min(1, (f.per_second or 0) / SECOND_NS / observed_rate) for f in engines}
    return "  ".join(f"{name} {value:.0%}" for name, value in sorted(shares.items(), key=lambda pair: -pair[1]))


def gpu_details(view: View) -> Iterator[str]:
    by_gpu = _figures(view)
    for bdf, _ in _gpus(view):
        yield from ["", *table([bdf, ""], describe_details(by_gpu[bdf]).items(), "<<")]
