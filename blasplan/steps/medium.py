"""The step that multiplies middling matrices out of shared memory, and how long it takes."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..core.dtypes import DType
from ..core.limits import ALIGNMENT
from ..core.views import Buffer, K, M, N, Shape, View, Views, ceil_div, round_up, with_entry
from .cost import LAUNCH, Machine, bound
from .formula import Formula, applied, array_text, product_text, traffic

# Tensor cores for 16 bits; those for float64, which serve float32 too; or plain float32 arithmetic.
Multiply = Literal["halves", "doubles", "singles"]

TILE_SIDE = 64  # the most that one team of warps takes
# What larger results are cut into: the smaller tiles spread few of them more evenly.
TILE_SIDES = (64, 64), (48, 64), (32, 64), (32, 32)
LONGEST_STRIDE = 1 << 23  # within a matrix, so that offsets in a panel take 32 bits
_ONLY_STAGE, _STAGE = 64 << 10, 16 << 10  # the most bytes: if it has all of K, and in a ring
_MOST_SUMS = 112  # registers of a thread
REGISTERS = 1 << 16  # of a multiprocessor
_SPARE = 72, 88  # registers beside the sums: with one stage, and with more
_ENOUGH_WARPS = 20  # on a multiprocessor, to hide each other's waits
_TEAMS = 4  # in a block, if each is one warp
# The multiply-adds that one multiprocessor of an H100 does in a microsecond.
_RATES = {"halves": 0.52e6, "doubles": 0.25e6, "singles": 0.12e6}
# Likewise the bytes that it loads in aligned rows and in others, and the results that it stores.
_LOADS, _STORES = (135e3, 73e3), (31e3, 16e3)
_FLAT = 0.08  # microseconds of a multiprocessor that a flat tile takes, however small it is
_FIRST_STAGE, _NEXT_STAGE = 1.0, 0.4  # microseconds for which a team waits


def _odd_multiple(least: int, unit: int) -> int:
    """Rows that are so long put the elements that a warp reads together in different banks."""
    return (ceil_div(least, unit) | 1) * unit


class Panel(NamedTuple):
    """How some terms of an operand lie in shared memory. See panels.cuh."""

    across: bool
    piece: int
    skewed: bool
    pitch: int
    nbytes: int


def _panel(view: View, free: int, lines: int, depth: int) -> Panel:
    strides, size = view.strides, view.dtype.nbytes(1)
    across = 0 < abs(strides[free]) < (abs(strides[K]) or math.inf)
    inner = free if across else K
    piece = ALIGNMENT // size if strides[inner] == 1 else 1
    skewed = piece > 1 and view.alignment(*with_entry(strides, inner, 0)) < ALIGNMENT
    rows, length = (depth, lines) if across else (lines, depth)
    parts = 2 if view.dtype.kind == "complex" else 1
    unit = 8 if size == 2 else 32 * parts // size if across else 4 // parts
    pitch = _odd_multiple(length + piece * skewed, unit)
    return Panel(across, piece, skewed, pitch, rows * pitch * size)


class MediumTile(NamedTuple):
    """One team's share of the result, and how it is shared among warps."""

    m: int
    n: int
    warps_m: int
    warps_n: int
    depth: int  # the terms in a stage
    stages: int
    teams: int  # in a block

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def imbalance(self) -> float:
        """A multiprocessor has four tensor cores, and each warp keeps to one."""
        return float((round_up(self.warps, 4) / self.warps) ** 0.3) if self.warps > 2 else 1

    def held(self, wide: DType) -> tuple[int, int]:
        """The rows and columns of sums, which come in whole blocks for each warp."""
        rows = 8 if wide.kind == "complex" else 16
        return round_up(self.m, rows * self.warps_m), round_up(self.n, 8 * self.warps_n)

    def fetched(self, wide: DType) -> int:
        """The numbers that all the warps take from shared memory for one real multiply-add of each
        sum. A complex row has two of those."""
        rows, columns = self.held(wide)
        return rows * self.warps_n + columns * self.warps_m // (1 + (wide.kind == "complex"))

    def registers(self, wide: DType, multiply: Multiply) -> int:
        """That each thread needs for its sums."""
        words = (2 if multiply == "doubles" else 1) * (2 if wide.kind == "complex" else 1)
        return words * math.prod(self.held(wide)) // (32 * self.warps)


@functools.cache
def _tile(m: int, n: int, k: int | None, wide: DType, multiply: Multiply) -> MediumTile:
    size = (m + n) * (2 if multiply == "halves" else wide.nbytes(1))  # of one term
    if k and size * (k - 7) <= _ONLY_STAGE:
        depth, stages = k, 1
    else:
        depth = next((x for x in (64, 32, 16) if size * x <= _STAGE), 8)
        stages = 3 if depth > 8 else 4
    room = size * depth * stages

    def waste(tile: MediumTile) -> float:
        registers = tile.registers(wide, multiply)
        resident = tile.warps * max(1, (200 << 10) // room)
        hindrance = max(1, registers / 64) ** 0.3 * max(1, _ENOUGH_WARPS / resident) ** 0.5
        work = math.prod(tile.held(wide)) + 8 * tile.fetched(wide)
        return work * tile.imbalance * hindrance if registers <= _MOST_SUMS else math.inf

    tiles = [
        MediumTile(m, n, x, y, depth, stages, _TEAMS if x * y == 1 and room <= _STAGE else 1)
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


class Medium(NamedTuple):
    """A product over `(*batch, m, n, k)` with its epilogue. It adds the terms in the order of K."""

    shape: Shape
    views: Views
    formula: Formula
    multiply: Multiply
    tile: MediumTile

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    @property
    def panels(self) -> tuple[Panel, Panel]:
        (rows, columns), depth = self.tile.held(self.formula.math), self.tile.depth
        return _panel(self.views["a"], M, rows, depth), _panel(self.views["b"], N, columns, depth)

    @property
    def sums_pitch(self) -> int:
        return _odd_multiple(self.tile.held(self.formula.math)[1], 8)

    @property
    def has_aligned_rows(self) -> bool:
        """Whether the result can be stored in pieces of 16 bytes, or of eight elements."""
        out = self.views["out"]
        aligned = out.alignment(*with_entry(out.strides, N, 0))
        return out.strides[N] == 1 and aligned >= min(ALIGNMENT, out.dtype.nbytes(8))

    @property
    def is_flat(self) -> bool:
        """Whether the rows are not, and their elements are so narrow that it pays to store each
        tile as the one run that it is."""
        n, out = self.shape[N], self.views["out"]
        is_run = n <= self.tile.n and out.strides[M:K] == (n, 1)
        return is_run and out.dtype.bits <= 16 and not self.has_aligned_rows

    @property
    def shared_bytes(self) -> int:
        """The sums leave through the room of the stages."""
        tile, wide = self.tile, self.formula.math
        sums = wide.nbytes(tile.held(wide)[0] * self.sums_pitch) + 2 * ALIGNMENT
        sums += self.views["out"].dtype.nbytes(tile.m * tile.n) * self.is_flat
        return tile.teams * max(sums, tile.stages * sum([x.nbytes for x in self.panels]))

    @property
    def registers(self) -> int:
        """That a thread may have."""
        return self.tile.registers(self.formula.math, self.multiply) + _SPARE[self.tile.stages > 1]

    def _tile_time(self, machine: Machine) -> float:
        """What a tile costs its multiprocessor."""
        tile, wide, k = self.tile, self.formula.math, self.shape[K]
        rate = _RATES[self.multiply] * machine.pace
        rate *= machine.double_speed / machine.speed if self.multiply == "doubles" else 1
        terms = round_up(k, tile.depth if tile.stages > 1 else 4)
        work = math.prod(tile.held(wide)) * terms * (4 if wide.kind == "complex" else 1)
        loading = ceil_div(k, tile.depth) * sum([x.nbytes / _LOADS[x.skewed] for x in self.panels])
        storing = tile.m * tile.n / _STORES[not self.has_aligned_rows]
        return max(work / rate * tile.imbalance + loading + storing, _FLAT * self.is_flat)

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = self.shape
        tile, each = self.tile, self._tile_time(machine)
        tiles = math.prod(batch) * ceil_div(m, tile.m) * ceil_div(n, tile.n)
        share = ceil_div(tiles, machine.multiprocessors)
        residents = min(
            tile.teams * (machine.shared_memory // (self.shared_bytes + 1024)),
            REGISTERS // (32 * tile.warps * self.registers),
        )
        waits = _FIRST_STAGE + _NEXT_STAGE * (ceil_div(k, tile.depth) - 1)
        span = waits + 0.56 * each * (4 / min(tile.warps, 4)) ** 1.3
        rounds = ceil_div(share, max(1, residents))
        memory = 1.04 * traffic(self.shape, self.views) / machine.bandwidth
        return LAUNCH + bound(3.3, share * each, rounds * span, memory)

    def text(self) -> str:
        return (
            f"medium kernel, {self.multiply} on tiles of {self.tile.m} x {self.tile.n}: "
            f"{product_text(self.shape)} -> "
            f"{array_text(self.views['out'])}{applied(self.views, self.formula)}"
        )
