"""The split-precision mainloop's tiles, and the ways in which it splits."""

from typing import Literal, NamedTuple

from ....core.dtypes import BF16, F16, DType
from ....steps.machine import Machine
from ..launch import SWIZZLED
from ..panels import BARRIERS

K_TILE = 32  # real numbers, after which a sum is promoted


class Splitting(NamedTuple):
    dtype: DType
    pieces: int

    @property
    def products(self) -> int:
        return self.pieces * (self.pieces + 1) // 2

    @property
    def name(self) -> str:
        return f"{self.products} {self.dtype}"


EXACT, SCALED, ROUNDED = Splitting(BF16, 3), Splitting(F16, 2), Splitting(BF16, 2)
# What each compute mode allows, besides the exact way. Two bfloat16 pieces have 16 bits.
ALLOWED = {"f16x3": SCALED} | dict.fromkeys(("tf32", "fast_f16", "fast_bf16"), ROUNDED)


class Stages(NamedTuple):
    loaded: int
    split: int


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

    def shared_bytes(self, stages: Stages, dtype: DType, splitting: Splitting) -> int:
        """`a` stays while the pieces of its `b` do."""
        rows = sum(stages) * self.m + stages.loaded * self.n(dtype)
        pieces = stages.split * splitting.pieces * self.columns
        return rows * SWIZZLED + pieces * 2 * K_TILE + BARRIERS + 1024

    def stages(self, dtype: DType, splitting: Splitting, machine: Machine) -> Stages:
        deepest = Stages(4, 4), Stages(3, 4), Stages(3, 3), Stages(2, 2)
        room = machine.shared_memory - 1024
        fitting = (x for x in deepest if self.shared_bytes(x, dtype, splitting) <= room)
        return next(fitting, Stages(1, 2))


SPLIT_TILES = SplitTile("wgmma", 128, 128), SplitTile("wgmma", 128, 64), SplitTile("mma", 128, 128), SplitTile("mma", 64, 128)
