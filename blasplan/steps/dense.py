"""The step that multiplies 16-bit operands on tensor cores by itself, and how long it takes."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..core.dtypes import BF16, F16, F32, DType
from ..core.limits import ALIGNMENT
from ..core.views import Buffer, K, M, N, Shape, Views, ceil_div, with_entry
from .cost import LAUNCH, Machine, bound
from .formula import Formula, applied, array_text, product_text
from .groups import as_batch
from .tiled import is_mappable

PANEL = 64  # the lines, and the terms, that are loaded together
OPERAND_ROLES = "a", "b", "offsets", "a_index", "b_index"
_BARRIERS, _MOST_STAGES = 256, 12
# What one multiprocessor of an H100 does in a microsecond, if it does nothing else: multiply-adds,
# and bytes. When they all load, the cache's own rate is the lower.
_RATES, _LOAD_RATE, _CACHE_RATE = {"wgmma": 4.9e6, "mma": 1.1e6}, 260e3, 11.5e6
# Microseconds for a panel that is loaded an element at a time: of a multiprocessor, and of a crew.
_SINGLY, _SINGLY_WAIT = 0.35, 0.5
_SHIFT, _SHIFT_WAIT = 0.185, 0.18  # likewise for one that is shifted, and for a stage that has any
_LATENCY = 1.1  # of a load
_MEETING, _PART = 1.5, 0.8  # for a cluster to start, and to add each part of a 128 x 128 tile
_EPILOGUE = 1.5  # a bias or an activation, against storing the result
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
    def may_split(self) -> bool:
        """Parts of K meet in a cluster, and the widest tile has no registers left to add them."""
        return self.multiply == "wgmma" and self.n <= 128

    @property
    def band_bytes(self) -> int:
        """For each warp's results on their way out: eight rows in 16 bits, or 64 sums of each."""
        return 8 * max(2 * self.n + 16, 64 * 4)

    def stage_bytes(self, loadings: "Loadings") -> int:
        """A row that is to be shifted takes one more piece."""
        rows = zip((self.m, self.n), loadings, strict=True)
        return sum([count * (2 * PANEL + ALIGNMENT * (x.method == "shifted")) for count, x in rows])

    def shared_bytes(self, stages: int, loadings: "Loadings") -> int:
        return stages * self.stage_bytes(loadings) + self.m // 16 * self.band_bytes + _BARRIERS

    def stages(self, loadings: "Loadings", machine: Machine) -> int:
        room = machine.shared_memory // self.residents - 1024 - self.shared_bytes(0, loadings)
        return min(_MOST_STAGES, room // self.stage_bytes(loadings))


DENSE_TILES = (
    DenseTile("wgmma", 128, 256),
    DenseTile("wgmma", 128, 128),
    DenseTile("wgmma", 64, 128),
    DenseTile("wgmma", 64, 128, 2),
    DenseTile("wgmma", 64, 64, 2),
    DenseTile("wgmma", 64, 64, 3),
    DenseTile("mma", 128, 128),
    DenseTile("mma", 64, 128),
)


class Loading(NamedTuple):
    """How an operand gets to shared memory."""

    # By the copy engine; by threads 16 bytes at a time; likewise from the boundary before each
    # row, which is then shifted into place; or an element at a time.
    method: Literal["mapped", "copied", "shifted", "singly"]
    across: bool  # its rows in memory run across K

    @property
    def is_slow(self) -> bool:
        return self.method in ("shifted", "singly")


Loadings = tuple[Loading, Loading]


def loading_of(
    role: str, shape: Shape, views: Views, ragged: int | None, gated: bool, machine: Machine
) -> Loading:
    free, view = M if role == "a" else N, views[role]
    strides, is_gathered = view.strides, f"{role}_index" in views
    across = strides[free] == 1 and strides[K] != 1 and not is_gathered
    inner = free if across else K
    outer = with_entry(strides, inner, shape[N] // 2 * (gated and inner == N))
    is_dense = strides[inner] == 1 or shape[inner] == 1
    is_aligned = inner != ragged and view.alignment(*outer) >= ALIGNMENT
    if view.neg or not is_dense or (is_gathered and not is_aligned):
        return Loading("singly", across)
    if not is_aligned:
        return Loading("shifted", across)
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
    the order of K, whatever the tile and the loadings, unless several `parts` share them.

    `ragged`, `gathered` and their views are as in `Ordered`, but no groups lie along N.
    """

    shape: Shape
    views: Views
    formula: Formula
    ragged: int | None
    gathered: int | None
    batch_invariant: bool
    loadings: Loadings
    tile: DenseTile
    parts: int  # the blocks that share a tile's K, whose sums are added in order
    is_stacked: bool  # a tile has 64 rows of two neighbours in the batch, which share `b`
    stages: int
    blocks: int  # the most that the GPU runs at once

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    @property
    def sums(self) -> DType:
        return F32

    @property
    def is_light(self) -> bool:
        """Whether its results can be finished in registers, and then stored in aligned pieces."""
        views, formula = self.views, self.formula
        stored = [views[role] for role in ("out", "aux") if role in views]
        return (
            views.keys() <= {*OPERAND_ROLES, "out", "aux", "alpha", "bias"}
            and all(x.dtype in (F16, BF16) and x.strides[N] == 1 and not x.neg for x in stored)
            and not (formula.host_out_scale or formula.limit or formula.gradient)
        )

    def _traffic(self, shape: Shape) -> int:
        """Over an even batch, along which the views of a ragged axis vary as well."""
        total = 0
        for view in self.views.values():
            extents = view.extents(shape)
            is_cut = self.ragged and view.strides[self.ragged]
            total += view.dtype.nbytes(math.prod((shape[0], *extents[1:]) if is_cut else extents))
        return total

    def _fetched(self, role: str, lines: float) -> float:
        """The bytes for one term of so many lines. A row across two cache lines costs more."""
        pitch = max(abs(stride) for stride in self.views[role].strides[M:])
        return 2 * lines * (1 + bool(pitch % PANEL) / 2 + bool(pitch % 16))

    def _tile_times(
        self, sides: tuple[float, float], k: int, busy: float, machine: Machine
    ) -> tuple[float, float]:
        """What a tile with so many rows and columns costs its multiprocessor, if so many are busy;
        and how long it lasts."""
        tile, stages = self.tile, ceil_div(k, PANEL * self.parts)
        each = zip(self.loadings, sides, strict=True)
        panels = [x.method for x, side in each for _ in range(math.ceil(side / PANEL))]
        single, shifted = panels.count("singly"), panels.count("shifted")
        work = tile.m * tile.n * PANEL / (_RATES[tile.multiply] * machine.pace)
        work = max(work + _SHIFT * shifted, single * _SINGLY)
        fetched = sum(map(self._fetched, "ab", sides)) * k / self.parts
        main = math.hypot(stages * work, fetched / min(_LOAD_RATE, _CACHE_RATE / busy))
        main += (_MEETING + _PART * self.parts * tile.m * tile.n / 128**2) * (self.parts > 1)
        waits = _LATENCY / self.stages, bool(single) * 0.3 + single * _SINGLY_WAIT
        wait = max(*waits, work + _SHIFT_WAIT * bool(shifted))
        reads = "c" in self.views or self.formula.gradient
        stores: float = 1 + ("aux" in self.views) if self.is_light else 3 + 8 * reads
        stores += 1.2 * bool(self.views["out"].strides[M] % 8)
        stores += _EPILOGUE * bool("bias" in self.views or self.formula.activation)
        drain = 0.12 + 0.9 * tile.n / 256 * stores
        return main + drain * 0.77 ** (tile.residents - 1), max(main, stages * wait) + drain

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = shape = as_batch(self.shape, self.ragged)
        tile, count = self.tile, machine.multiprocessors
        count -= count // 11 * (self.parts > 2)  # large clusters leave some without a block
        # Groups are uneven, so the last tile of each is half full.
        down = max(1, m / tile.m + 0.5) if self.ragged == M else ceil_div(m, tile.m)
        if self.is_stacked:
            batch[-1], down, m = ceil_div(batch[-1], 2), ceil_div(m, PANEL), 2 * m
        across = ceil_div(n, tile.n)
        tiles = self.parts * max(1, math.ceil(math.prod(batch) * down * across))
        sides, used = (m / down, n / across), min(tiles, count)
        cost, span = self._tile_times(sides, k, used, machine)
        is_uneven = self.ragged == K and batch[0] > 1
        longest = self._tile_times(sides, _LONGEST * k, used, machine)[1] if is_uneven else span
        rounds = ceil_div(tiles, count * tile.residents)
        busy = max(ceil_div(tiles, count) * cost, rounds * span, longest)
        # Tiles of 128 columns keep memory the busiest, and none do while the last of them end.
        memory = (1.03 + 0.02 * (tile.n != 2 * PANEL)) * self._traffic(shape) / machine.bandwidth
        return LAUNCH + bound(4, memory + 0.12 * span + 0.4 * (longest - span), busy)

    def text(self) -> str:
        tile, parts = self.tile, f", K in {self.parts} parts" * (self.parts > 1)
        parts += ", from two matrices each" * self.is_stacked
        return (
            f"dense kernel, {tile.multiply} on tiles of {tile.m} x {tile.n}{parts}: "
            f"{product_text(self.shape, self.ragged)} -> "
            f"{array_text(self.views['out'])}{applied(self.views, self.formula)}"
        )
