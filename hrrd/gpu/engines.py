"""Engines, and the Level Zero sysman groups that are made from them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from hrrd.gpu_series import ENGINE_BUSY
from hrrd.records import Series

# Both Intel drivers number the classes in this order. Xe uses the short names everywhere; i915 only for engines.
INTEL_CLASSES = {"rcs": "render", "bcs": "copy", "vcs": "video", "vecs": "video-enhance", "ccs": "compute"}


class Engine(NamedTuple):
    """One of a GPU's engines, which runs work independently of the others.

    `tile` is its sub-device, if the GPU has any: a tile, a partition or a MIG instance.
    A `sampled` engine has percentages in place of a counter.
    """

    name: str
    engine_class: str
    gt: int | None = None
    tile: int | None = None
    sampled: bool = False


def busy_series(pci_bdf: str, engine: Engine) -> Series:
    return ENGINE_BUSY.series(pci_bdf, engine=engine.name, tile=engine.tile)


class EngineGroup(enum.IntEnum):
    """The groups of engines that sysman defines.

    zes_engine_group_t, without the ZES_ENGINE_GROUP_ prefix. A name cannot start with 3D, hence THREE_D.
    """

    ALL = 0
    COMPUTE_ALL = 1
    MEDIA_ALL = 2
    COPY_ALL = 3
    COMPUTE_SINGLE = 4
    RENDER_SINGLE = 5
    MEDIA_DECODE_SINGLE = 6
    MEDIA_ENCODE_SINGLE = 7
    COPY_SINGLE = 8
    MEDIA_ENHANCEMENT_SINGLE = 9
    THREE_D_SINGLE = 10
    THREE_D_RENDER_COMPUTE_ALL = 11
    RENDER_ALL = 12
    THREE_D_ALL = 13
    MEDIA_CODEC_SINGLE = 14


class Handle(NamedTuple):
    """One sysman engine handle: its group, the names of its engines, and its sub-device if it is on one."""

    group: EngineGroup
    engines: tuple[str, ...]
    tile: int | None = None

    @property
    def engine(self) -> str | None:
        """The engine of a single handle; None for an aggregate."""
        return self.engines[0] if self.group.name.endswith("_SINGLE") else None


_SINGLES = {
    "render": (EngineGroup.RENDER_SINGLE,),
    "copy": (EngineGroup.COPY_SINGLE,),
    "video": (EngineGroup.MEDIA_DECODE_SINGLE, EngineGroup.MEDIA_ENCODE_SINGLE, EngineGroup.MEDIA_CODEC_SINGLE),
    "video-enhance": (EngineGroup.MEDIA_ENHANCEMENT_SINGLE,),
    "compute": (EngineGroup.COMPUTE_SINGLE,),
}
_AGGREGATES = {
    EngineGroup.COMPUTE_ALL: ("compute",),
    EngineGroup.MEDIA_ALL: ("video", "video-enhance"),
    EngineGroup.COPY_ALL: ("copy",),
    EngineGroup.RENDER_ALL: ("render",),
}


def handles_of(engines: Sequence[Engine]) -> list[Handle]:
    """The aggregates of the whole device, those of each tile, and then the singles."""
    handles = []
    for tile in (None, *sorted({engine.tile for engine in engines if engine.tile is not None})):
        scope = [engine for engine in engines if tile in (None, engine.tile)]
        handles.append(Handle(EngineGroup.ALL, tuple(engine.name for engine in scope), tile))
        for group, classes in _AGGREGATES.items():
            handles.append(Handle(group, tuple(e.name for e in scope if e.engine_class in classes), tile))
    for engine in engines:
        handles += [Handle(group, (engine.name,), engine.tile) for group in _SINGLES.get(engine.engine_class, ())]
    return [handle for handle in handles if handle.engines]
