"""The step that multiplies 16-bit operands on tensor cores by itself, and how long it takes."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..core.dtypes import F32, DType
from ..core.limits import ALIGNMENT
from ..core.views import Buffer, Shape, Views, ceil_div, with_entry
from .cost import LAUNCH, Machine
from .formula import Formula, applied, array_text
from .groups import as_batch
from .tiled import is_mappable

PANEL = 64  # the lines, and the terms, that are loaded together
_M, _N, _K = -3, -2, -1
_BAND = 8 * 64 * 4  # bytes, for each warp that multiplies
_BARRIERS, _MOST_STAGES = 256, 12
# What one multiprocessor of an H100 does in a microsecond: multiply-adds, and bytes.
_RATES, _LOAD_RATE = {"wgmma": 2.9e6, "mma": 0.9e6}, 90e3
_SINGLY = 0.9  # microseconds that a crew takes for one panel, an element at a time


class DenseTile(NamedTuple):
    """One block's share of the product."""

    multiply: Literal["wgmma", "mma"]
    m: int
    n: int
    residents: int = 1  # the blocks on one multiprocessor, which hide each other's waits

    @property
    def name(self) -> str:
        return f"{self.multiply} {self.m}x{self.n}x{self.residents}"

    def shared_bytes(self, stages: int) -> int:
        return stages * 2 * PANEL * (self.m + self.n) + self.m // 16 * _BAND + _BARRIERS

    def stages(self, machine: Machine) -> int:
        room = machine.shared_memory // self.residents - 1024 - self.shared_bytes(0)
        return min(_MOST_STAGES, room // (2 * PANEL * (self.m + self.n)))


DENSE_TILES = (
    DenseTile("wgmma", 128, 256),
    DenseTile("wgmma", 128, 128),
    DenseTile("wgmma", 64, 128),
    DenseTile("wgmma", 64, 128, 2),
    DenseTile("wgmma", 64, 64, 3),
    DenseTile("mma", 128, 128),
    DenseTile("mma", 64, 128),
)


class Loading(NamedTuple):
    """How an operand gets to shared memory."""

    # By the copy engine, by threads 16 bytes at a time, or an element at a time.
    method: Literal["mapped", "copied", "singly"]
    across: bool  # its rows in memory run across K


def loading_of(
    role: str, shape: Shape, views: Views, ragged: int | None, gated: bool, machine: Machine
) -> Loading:
    free, view = _M if role == "a" else _N, views[role]
    strides, is_gathered = view.strides, f"{role}_index" in views
    across = strides[free] == 1 and strides[_K] != 1 and not is_gathered
    inner = free if across else _K
    outer = with_entry(strides, inner, shape[_N] // 2 * (gated and inner == _N))
    is_dense = strides[inner] == 1 or shape[inner] == 1
    if view.neg or inner == ragged or not is_dense or view.alignment(*outer) < ALIGNMENT:
        return Loading("singly", across)
    other = free + _K - inner
    is_mapped = (
        machine.is_hopper
        and not is_gathered
        and (strides[other] != 0 or shape[other] == 1)
        and is_mappable(view.restride((*strides[:_M], strides[other], 0, 1)))
    )
    return Loading("mapped" if is_mapped else "copied", across)


class Dense(NamedTuple):
    """A product over `(*batch, m, n, k)` with its epilogue, its gate too. The terms are added in
    the order of K, whatever the tile and the loadings.

    `ragged`, `gathered` and their views are as in `Ordered`, but no groups lie along N.
    """

    shape: Shape
    views: Views
    formula: Formula
    ragged: int | None
    gathered: int | None
    batch_invariant: bool
    loadings: tuple[Loading, Loading]
    tile: DenseTile
    stages: int
    blocks: int  # the most that the GPU runs at once

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    @property
    def sums(self) -> DType:
        return F32

    @property
    def crews(self) -> int:
        """Of loaders, which take turns. Only those that load through registers wait for memory."""
        tile, is_single = self.tile, any(x.method == "singly" for x in self.loadings)
        return 1 + (is_single and tile.residents == 1 and tile.n <= 128)

    def _traffic(self, shape: Shape) -> int:
        """Over an even batch, along which the views of a ragged axis vary as well."""
        total = 0
        for view in self.views.values():
            extents = view.extents(shape)
            is_cut = self.ragged and view.strides[self.ragged]
            total += view.dtype.nbytes(math.prod((shape[0], *extents[1:]) if is_cut else extents))
        return total

    def _tile_time(self, m: int, k: int, machine: Machine) -> float:
        """For one block that has a multiprocessor to itself."""
        tile, rows = self.tile, min(self.tile.m, PANEL * ceil_div(m, PANEL))
        pace = machine.speed * 132 / machine.multiprocessors
        work = rows * tile.n * PANEL / (_RATES[tile.multiply] * pace)
        loaded = 2 * PANEL * (rows + tile.n) / _LOAD_RATE
        sides = zip(self.loadings, (rows, tile.n), strict=True)
        single = sum([side // PANEL for x, side in sides if x.method == "singly"])
        waited = single * _SINGLY / (self.crews * tile.residents)
        stage = (work**4 + loaded**4 + waited**4) ** 0.25
        reads = "c" in self.views or self.formula.gradient
        drain = 0.3 + tile.n / 256 * (1.5 + 1.5 * bool(self.formula.activation) + 8 * reads)
        return float(ceil_div(k, PANEL) * stage + drain / tile.residents)

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = shape = as_batch(self.shape, self.ragged)
        tile = self.tile
        # Groups are uneven: the last tile of each is half full, and so is its last stage.
        down = m / tile.m + 0.5 if self.ragged == _M else ceil_div(m, tile.m)
        tiles = math.prod(batch) * max(down, 1) * ceil_div(n, tile.n)
        waves = tiles / machine.multiprocessors
        waves = max(waves + 0.5, 1 + (self.ragged == _K)) if self.ragged else math.ceil(waves)
        busy = waves * self._tile_time(m, k, machine)
        memory = 1.05 * self._traffic(shape) / machine.bandwidth
        return LAUNCH + float((memory**4 + busy**4) ** 0.25)

    def text(self) -> str:
        *batch, m, n, k = self.shape
        count = f"{batch[0]} groups in" if self.ragged else f"{math.prod(batch)} x"
        return (
            f"dense kernel, {self.tile.multiply} on tiles of {self.tile.m} x {self.tile.n}: "
            f"{count} ({m} x {k}) @ ({k} x {n}) -> "
            f"{array_text(self.views['out'])}{applied(self.views, self.formula)}"
        )
