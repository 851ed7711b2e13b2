"""Keeps track of the mapping tables that the worker process holds, and bounds them."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from hrrd.stacks.client.maps import MappingTable
from hrrd.stacks.protocol import Region

_MAX_TABLES = 512
_MAX_REGIONS = 200_000  # about 80 MB in the worker


class _SentTable(NamedTuple):
    """A table as the worker knows it."""

    table: weakref.ref[MappingTable]
    version: int
    regions: int


class SentTables:
    """Works out what to send along with each request."""

    def __init__(self) -> None:
        self._sent: OrderedDict[int, _SentTable] = OrderedDict()
        self._told: object = None

    def news_for(self, process: object, tables: Sequence[MappingTable]) -> dict[int, list[Region] | None]:
        """What a run of the worker has yet to be told of these mapping tables, and which others it may forget."""
        if process is not self._told:
            self._told, self._sent = process, OrderedDict()
        news: dict[int, list[Region] | None] = {}
        needed = dict.fromkeys(tables)
        for table in needed:
            if table.serial not in self._sent or self._sent[table.serial].version != table.version:
                self._sent[table.serial] = _SentTable(weakref.ref(table), table.version, len(table.ranges))
                news[table.serial] = table.regions()
            self._sent.move_to_end(table.serial)
        if news:
            news |= dict.fromkeys(self._forget_some(len(needed)))
        return news

    def _forget_some(self, needed: int) -> list[int]:
        """Those that nothing refers to any more, and then the oldest."""
        forgotten = [serial for serial, sent in self._sent.items() if sent.table() is None]
        for serial in forgotten:
            del self._sent[serial]
        regions = sum(sent.regions for sent in self._sent.values())
        while len(self._sent) > needed and (len(self._sent) > _MAX_TABLES or regions > _MAX_REGIONS):
            serial, sent = self._sent.popitem(last=False)
            forgotten.append(serial)
            regions -= sent.regions
        return forgotten
