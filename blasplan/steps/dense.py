"""The step that multiplies 16-bit operands on tensor cores by itself, and how long it takes."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..core.dtypes import BF16, F16, F32, DType
from ..core.limits import ALIGNMENT
from ..core.views import Buffer, K, M, N, Shape, Views, ceil_div, with_entry
from .cost import LAUNCH, Machine
from .formula import Formula, applied, array_text, product_text
from .groups import as_batch
from .tiled import is_mappable

PANEL = 64  # the lines, and the terms, that are loaded together
OPERAND_ROLES = "a", "b", "offsets", "a_index", "b_index"
_BARRIERS, _MOST_STAGES = 256, 12
# What one multiprocessor of an H100 does in a microsecond: multiply-adds, and bytes. When they all
# load, the cache's own rate is the lower.
_RATES, _LOAD_RATE, _CACHE_RATE = {"wgmma": 3.3e6, "mma": 0.9e6}, 100e3, 9e6
# Microseconds for a panel that is loaded an element at a time: of a multiprocessor, and of a crew.
_SINGLY, _SINGLY_WAIT = 0.35, 0.5
_LONGEST = 3  # a group, against the mean


class DenseTile(NamedTuple):
    """One block's share of the product."""

    multiply: Literal["wgmma", "mma"]
    m: int
    n: int
    residents: int = 1  # the blocks on one multiprocessor, which hide each other's waits

    @property
    def name(self) -> str:
        return f"{self.multiply} {self.m}x{self.n}x{self.residents}"

    @property
    def band_bytes(self) -> int:
        """For each warp's results on their way out: eight rows in 16 bits, or 64 sums of each."""
        return 8 * max(2 * self.n + 16, 64 * 4)

    def shared_bytes(self, stages: int) -> int:
        return stages * 2 * PANEL * (self.m + self.n) + self.m // 16 * self.band_bytes + _BARRIERS

    def stages(self, machine: Machine) -> int:
        room = machine.shared_memory // self.residents - 1024 - self.shared_bytes(0)
        return min(_MOST_STAGES, room // (2 * PANEL * (self.m + self.n)))


DENSE_TILES = (
    DenseTile("wgmma", 128, 256),
    DenseTile("wgmma", 128, 128),
    DenseTile("wgmma", 64, 128),
    DenseTile("wgmma", 64, 64, 2),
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
    free, view = M if role == "a" else N, views[role]
    strides, is_gathered = view.strides, f"{role}_index" in views
    across = strides[free] == 1 and strides[K] != 1 and not is_gathered
    inner = free if across else K
    outer = with_entry(strides, inner, shape[N] // 2 * (gated and inner == N))
    is_dense = strides[inner] == 1 or shape[inner] == 1
    if view.neg or inner == ragged or not is_dense or view.alignment(*outer) < ALIGNMENT:
        return Loading("singly", across)
    other = free + K - inner
    is_mapped = (
        machine.is_hopper
        and not is_gathered
        and (strides[other] != 0 or shape[other] == 1)
        and is_mappable(view.restride((*strides[:M], strides[other], 0, 1)))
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
        return 1 + (
            is_single and tile.multiply == "wgmma" and tile.residents == 1 and tile.n <= 128
        )

    @property
    def is_light(self) -> bool:
        """Whether its results can be finished in registers, and then stored in aligned pieces."""
        out = self.views["out"]
        return (
            self.views.keys() <= {*OPERAND_ROLES, "out", "alpha", "bias"}
            and (out.dtype in (F16, BF16) and out.strides[N] == 1 and not out.neg)
            and not (self.formula.host_out_scale or self.formula.limit)
        )

    def _traffic(self, shape: Shape) -> int:
        """Over an even batch, along which the views of a ragged axis vary as well."""
        total = 0
        for view in self.views.values():
            extents = view.extents(shape)
            is_cut = self.ragged and view.strides[self.ragged]
            total += view.dtype.nbytes(math.prod((shape[0], *extents[1:]) if is_cut else extents))
        return total

    def _tile_times(self, k: int, busy: float, machine: Machine) -> tuple[float, float]:
        """What a tile costs its multiprocessor, if so many are busy; and how long it lasts."""
        tile = self.tile
        work = tile.m * tile.n * PANEL / (_RATES[tile.multiply] * machine.pace)
        loaded = 2 * PANEL * (tile.m + tile.n) / min(_LOAD_RATE, _CACHE_RATE / busy)
        sides = zip(self.loadings, (tile.m, tile.n), strict=True)
        single = sum([side // PANEL for x, side in sides if x.method == "singly"])
        stage = max(work, loaded, single * _SINGLY)
        wait = max(
            stage, 1.1 / self.stages, bool(single) * 0.3 + single * _SINGLY_WAIT / self.crews
        )
        reads = "c" in self.views or self.formula.gradient
        drain = 0.4 + tile.n / 256 * (1 if self.is_light else 3 + 8 * reads)
        stages = ceil_div(k, PANEL)
        return stages * stage + drain / tile.residents, stages * wait + drain

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = shape = as_batch(self.shape, self.ragged)
        tile, count = self.tile, machine.multiprocessors
        # Groups are uneven, so the last tile of each is half full.
        down = max(1, m / tile.m + 0.5) if self.ragged == M else ceil_div(m, tile.m)
        tiles = max(1, math.ceil(math.prod(batch) * down * ceil_div(n, tile.n)))
        cost, span = self._tile_times(k, min(tiles, count), machine)
        rounds = max(ceil_div(tiles, self.blocks), _LONGEST * (self.ragged == K and batch[0] > 1))
        busy = max(ceil_div(tiles, count) * cost, rounds * span)
        # Narrow tiles fetch the other operand so often that memory has to wait for the cache.
        memory = (1.03 + 0.08 * (PANEL / tile.n) ** 2) * self._traffic(shape) / machine.bandwidth
        # While the last tiles end, memory is not kept busy.
        return LAUNCH + float(((memory + span / 2) ** 8 + busy**8) ** 0.125)

    def text(self) -> str:
        return (
            f"dense kernel, {self.tile.multiply} on tiles of {self.tile.m} x {self.tile.n}: "
            f"{product_text(self.shape, self.ragged)} -> "
            f"{array_text(self.views['out'])}{applied(self.views, self.formula)}"
        )
