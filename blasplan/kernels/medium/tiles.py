"""The medium kernel's tiles, and how their operands lie in shared memory."""

import functools
import itertools
import math
from typing import Literal, NamedTuple

from ...core.dtypes import DType
from ...core.limits import ALIGNMENT
from ...core.views import K, M, Shape, View, ceil_div, round_up, with_entry

# Tensor cores for 16 bits; those for float64, which serve float32 too; or plain float32 arithmetic.
Multiply = Literal["halves", "doubles", "singles"]

TILE_SIDE = 64  # the longest
# What larger results are cut into: the smaller tiles spread few of them more evenly.
TILE_SIDES = (64, 64), (48, 64), (32, 64), (32, 32)
_ONLY_STAGE, _STAGE = 64 << 10, 16 << 10  # the most bytes: if it has all of K, and in a pipeline
_MOST_SUMS = 112  # registers of a thread
_ENOUGH_WARPS = 20  # on an SM, to hide each other's waits
_TILES = 4  # in a block, if each has one warp


def odd_multiple(least: int, unit: int) -> int:
    """Rows that are so long put the elements that a warp reads together in different banks."""
    return (ceil_div(least, unit) | 1) * unit


class Panel(NamedTuple):
    """`PanelLayout` of panels.cuh, and the size that follows from it."""

    is_mn_major: bool
    piece: int
    is_skewed: bool
    pitch: int
    nbytes: int


def panel_of(view: View, free: int, extent: int, k: int) -> Panel:
    strides, size = view.strides, view.dtype.nbytes(1)
    is_mn_major = 0 < abs(strides[free]) < (abs(strides[K]) or math.inf)
    inner = free if is_mn_major else K
    piece = ALIGNMENT // size if strides[inner] == 1 else 1
    is_skewed = piece > 1 and view.alignment(*with_entry(strides, inner, 0)) < ALIGNMENT
    rows, length = (k, extent) if is_mn_major else (extent, k)
    parts = 2 if view.dtype.kind == "complex" else 1
    unit = 8 if size == 2 else 32 * parts // size if is_mn_major else 4 // parts
    pitch = odd_multiple(length + piece * is_skewed, unit)
    return Panel(is_mn_major, piece, is_skewed, pitch, rows * pitch * size)


class MediumTile(NamedTuple):
    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    stages: int
    per_block: int  # such tiles

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def imbalance(self) -> float:
        """An SM has four tensor cores, and each warp keeps to one."""
        return float((round_up(self.warps, 4) / self.warps) ** 0.3) if self.warps > 2 else 1

    def held(self, wide: DType) -> tuple[int, int]:
        """The rows and columns of its accumulators, which come in whole blocks for each warp."""
        rows = 8 if wide.kind == "complex" else 16
        return round_up(self.m, rows * self.warps_m), round_up(self.n, 8 * self.warps_n)

    def fetched(self, wide: DType) -> int:
        """The numbers that all the warps take from shared memory for one real multiply-add of each
        sum. A complex row has two of those."""
        rows, columns = self.held(wide)
        return rows * self.warps_n + columns * self.warps_m // (1 + (wide.kind == "complex"))

    def registers(self, wide: DType, multiply: Multiply) -> int:
        """That each thread needs for its accumulator."""
        words = (2 if multiply == "doubles" else 1) * (2 if wide.kind == "complex" else 1)
        return words * math.prod(self.held(wide)) // (32 * self.warps)


@functools.cache
def _tile(m: int, n: int, k: int | None, wide: DType, multiply: Multiply) -> MediumTile:
    size = (m + n) * (2 if multiply == "halves" else wide.nbytes(1))  # for one index of K
    if k and size * (k - 7) <= _ONLY_STAGE:
        stages = 1
    else:
        k = next((x for x in (64, 32, 16) if size * x <= _STAGE), 8)
        stages = 3 if k > 8 else 4
    room = size * k * stages

    def waste(tile: MediumTile) -> float:
        registers = tile.registers(wide, multiply)
        resident = tile.warps * max(1, (200 << 10) // room)
        slower = max(1, registers / 64) ** 0.3 * max(1, _ENOUGH_WARPS / resident) ** 0.5
        work = math.prod(tile.held(wide)) + 8 * tile.fetched(wide)
        return work * tile.imbalance * slower if registers <= _MOST_SUMS else math.inf

    tiles = [
        MediumTile(m, n, k, x, y, stages, _TILES if x * y == 1 and room <= _STAGE else 1)
        for x, y in itertools.product(range(1, 9), (1, 2, 4))
        if x * y <= 8
    ]
    return min(tiles, key=waste)


def tile_for(shape: Shape, sides: tuple[int, int], wide: DType, multiply: Multiply) -> MediumTile:
    """With at most these sides. It is the same for all extents that round up to the same eights."""
    m, n, k = (
        int(round_up(extent, 8)) if extent <= most else None
        for extent, most in zip(shape[M:], (*sides, TILE_SIDE), strict=True)
    )
    return _tile(m or sides[0], n or sides[1], k, wide, multiply)
