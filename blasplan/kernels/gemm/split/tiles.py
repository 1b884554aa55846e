"""The split-precision mainloop's tiles."""

from typing import Literal, NamedTuple

from ....core.dtypes import DType
from ....steps.machine import Machine
from ..launch import SWIZZLED
from ..panels import BARRIERS, WIDE_STAGING

K_TILE = 32  # real numbers, after which a sum is promoted


class Stages(NamedTuple):
    """See layout.cuh."""

    loaded: int
    split: int


_DEPTHS = Stages(4, 4), Stages(3, 4), Stages(3, 3), Stages(2, 2)


class SplitTile(NamedTuple):
    """One block's share of the product. A complex column counts as two."""

    instruction: Literal["wgmma", "mma"]
    m: int
    columns: int

    @property
    def name(self) -> str:
        return f"{self.instruction} {self.m}x{self.columns}"

    def n(self, dtype: DType) -> int:
        return self.columns >> (dtype.kind == "complex")

    def shared_bytes(self, stages: Stages, dtype: DType, pieces: int) -> int:
        """`a` stays while the pieces of its `b` do."""
        loaded = (sum(stages) * self.m + stages.loaded * self.n(dtype)) * SWIZZLED
        return (
            loaded
            + stages.split * pieces * self.columns * 2 * K_TILE
            + BARRIERS
            + self.m * WIDE_STAGING
        )

    def stages(self, dtype: DType, pieces: int, machine: Machine) -> Stages | None:
        room = machine.shared_memory - 1024
        return next((x for x in _DEPTHS if self.shared_bytes(x, dtype, pieces) <= room), None)


SPLIT_TILES = (
    SplitTile("wgmma", 128, 128),
    SplitTile("wgmma", 128, 64),
    SplitTile("mma", 64, 128),
    SplitTile("mma", 64, 64),
)
