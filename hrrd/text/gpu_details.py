"""A GPU's details, such as temperature and errors, as `engines`, `top` and `report` show them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from hrrd.gpu_series import DETAILS, SECOND_NS, Quantity
from hrrd.quantities import size

_LEVELS: dict[str, Callable[[float], str]] = {
    "bytes": lambda value: size(round(value)),
    "mC": lambda value: f"{value / 1000:.0f} C",
    "uW": lambda value: f"{value / 1e6:.0f} W",
    "MT/s": lambda value: f"{value / 1000:g} GT/s",
}
_RATES: dict[str, Callable[[float], str]] = {
    "ns": lambda rate: f"{rate / SECOND_NS:.0%}",
    "bytes": lambda rate: f"{size(round(rate))}/s",
}
_NUMBERED_LABELS = ("gt", "tile", "xid")


class Figure(NamedTuple):
    """One series of a GPU: a gauge's level or a counter's total, and the counter's rise in a second."""

    name: str
    labels: Mapping[str, str]
    value: float
    per_second: float | None = None


def describe_details(figures: Iterable[Figure], *, only_trouble: bool = False) -> dict[str, str]:
    """The text of each detail that has something to show, by its title and in the order of the declarations."""
    texts: dict[str, list[str]] = defaultdict(list)
    for figure in figures:
        quantity = DETAILS.get(figure.name)
        if quantity and (quantity.is_trouble or not only_trouble) and (amount := _amount(quantity, figure)):
            labels = ((key, value) for key, value in figure.labels.items() if key != "pci_bdf")
            words = (f"{key} {value}" if key in _NUMBERED_LABELS else value for key, value in labels)
            texts[figure.name].append(" ".join([*words, amount]))
    return {quantity.title: ", ".join(texts[name]) for name, quantity in DETAILS.items() if name in texts}


def _amount(quantity: Quantity, figure: Figure) -> str | None:
    is_rate = quantity.kind == "counter" and quantity.unit in _RATES
    number = figure.per_second if is_rate else figure.value
    if number is None or (quantity.is_trouble and not number):
        return None
    if describe := (_RATES if is_rate else _LEVELS).get(quantity.unit):
        return describe(number)
    return f"{number:.0f} {quantity.unit}".rstrip()
