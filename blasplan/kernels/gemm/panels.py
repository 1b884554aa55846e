"""The steps whose mainloops load both operands in panels: how they load, and what that costs."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ...core.limits import ALIGNMENT
from ...core.views import K, M, N, Shape, ceil_div, round_up, with_entry
from ...products.product import FREE_AXIS, Product
from ...steps.epilogue import UP
from ...steps.machine import Machine, bound
from ..common.kernel import LONGEST_GROUP, Fused, as_batch, interleaving
from ..common.launch import Launch, access, arrays, power_of_two
from ..common.source import Struct, Value, struct, template
from .launch import SWIZZLED, Mapped, Scheduler, has_halves, launch_gemm, suits_tma, tensor_map
from .reducing import function_time, run_of

PANEL = 64  # of M or N, that are loaded together
BARRIERS = 256  # bytes of shared memory
WIDE_STAGING = 72  # likewise for each row of a tile, if its results have over 16 bits
_RASTER_ROWS = 2048  # whose tiles run together


class Loading(NamedTuple):
    """See panels.cuh."""

    method: Literal["TMA", "CP_ASYNC", "REALIGNED", "SCALAR"]
    is_mn_major: bool

    @property
    def is_slow(self) -> bool:
        return self.method in ("REALIGNED", "SCALAR")


Loadings = tuple[Loading, Loading]


def _loading(role: str, p: Product, machine: Machine) -> Loading:
    free, view, shape = FREE_AXIS[role], p.twinned[role], p.shape
    strides, is_gathered = view.strides, f"{role}_index" in p.views
    is_mn_major = strides[free] == 1 and strides[K] != 1 and not is_gathered
    inner = free if is_mn_major else K
    is_dense = strides[inner] == 1 or shape[inner] == 1
    is_aligned = inner != p.ragged and view.alignment(*with_entry(strides, inner, 0)) >= ALIGNMENT
    if view.dtype.bits > 16:  # whoever reads such a panel negates it
        is_scalar = not (is_dense and is_aligned)
    else:
        is_scalar = view.neg or not is_dense or (is_gathered and not is_aligned)
    if is_scalar or not is_aligned:
        return Loading("SCALAR" if is_scalar else "REALIGNED", is_mn_major)
    other = free + K - inner
    by_tma = (
        machine.has("tma")
        and not is_gathered
        and (strides[other] != 0 or shape[other] == 1)
        and suits_tma(view.restride((*strides[:M], strides[other], 0, 1)))
    )
    return Loading("TMA" if by_tma else "CP_ASYNC", is_mn_major)


def loadings_of(p: Product, machine: Machine) -> Loadings:
    return _loading("a", p, machine), _loading("b", p, machine)


def may_mirror(p: Product) -> bool:
    """Whether the triangular scheduler can serve it."""
    return p.is_gram and "amax" not in p.views and not p.batch_invariant


@dataclass
class Panelled(Fused):
    """A product over `(*batch, m, n, k)` with its epilogue. Under a gate it has twins.

    `ragged`, `gathered` and their views are as in a `Product`, but no groups lie along N.
    """

    ragged: int | None
    gathered: int | None
    loadings: Loadings
    is_triangular: bool  # it computes half of the result, if `a` and `b` have one address
    blocks: int  # the most that the GPU runs at once

    @property
    def tile_k(self) -> int:
        return SWIZZLED // self.views["a"].dtype.nbytes(1)

    @property
    def loader_warps(self) -> int:
        return 1 if {x.method for x in self.loadings} == {"TMA"} and self.ragged != K else 4

    def scalar_rows(self, m: int, n: int) -> int:
        """Of a tile with these sides, those that are loaded an element at a time."""
        return m * self.loadings[0].is_slow + n * self.loadings[1].is_slow

    def tiles_text(self, m: int, n: int) -> str:
        return f"tiles of {m} x {n}{', one triangle' * self.is_triangular}"

    def traffic(self, shape: Shape) -> int:
        """Over an even batch, along which the views of a ragged axis vary as well."""
        total = self.reduced_traffic(shape)
        for role, view in self.unreduced.items():
            if not role.endswith((UP, "_blocks")) and not (role == "b" and self.is_triangular):
                extents = view.extents(shape)
                is_cut = self.ragged and view.strides[self.ragged]
                size = math.prod((shape[0], *extents[1:]) if is_cut else extents)
                total += view.dtype.nbytes(size) * interleaving(shape, role, view)
        return total

    def tiles_down(self, m: int, tile_m: int) -> float:
        """Groups are uneven, so the last tile of each is half full."""
        return max(1, m / tile_m + 0.5) if self.ragged == M else ceil_div(m, tile_m)

    def tiles(self, m: int, n: int, tile_m: int, tile_n: int) -> float:
        """Of one matrix. A triangle is counted in squares."""
        whole, side = self.tiles_down(m, tile_m) * ceil_div(n, tile_n), max(tile_m, tile_n)
        if run := run_of(self.epilogue, self.views, self.shape):  # idle blocks count as busy
            batch, columns = (
                math.prod(as_batch(self.shape, self.ragged)[:M]),
                n >> self.epilogue.is_gated,
            )
            runs = math.ceil(batch * self.tiles_down(m, tile_m)) * ceil_div(columns, run)
            each = ceil_div(min(columns, run) << self.epilogue.is_gated, tile_n)
            return (runs if each == 1 else round_up(runs, self.blocks)) * each / batch
        if not self.is_triangular:
            return whole
        squares = ceil_div(m, side) * (ceil_div(m, side) + 1) / 2
        return min(whole, squares * side / min(tile_m, tile_n))

    def function_time(self, tile: tuple[int, int], machine: Machine) -> float:
        """What an epilogue function costs a tile's SM."""
        size = min(tile[0], round_up(self.shape[M], PANEL)) * min(tile[1], self.shape[N] + 32)
        return function_time(self, size, N, machine)

    def time_in_waves(
        self, tile: tuple[int, int], k_tile: float, rates: dict[str, float], machine: Machine
    ) -> float:
        """Given what one k-tile costs its SM."""
        *batch, m, n, k = shape = as_batch(self.shape, self.ragged)
        tiles = math.ceil(math.prod(batch) * self.tiles(m, n, *tile))
        stored = self.views["out"].dtype.nbytes(math.prod(tile)) << self.is_triangular
        each = ceil_div(k, self.tile_k) * k_tile + rates["tile"] + self.function_time(tile, machine)
        each += stored / rates["store"] * self.epilogue.stores_whole
        busy = ceil_div(tiles, machine.multiprocessors) * each
        if self.ragged == K and batch[0] > 1:
            busy = max(busy, LONGEST_GROUP * each)
        memory = rates["traffic"] * self.traffic(shape) / machine.bandwidth
        return machine.launch + rates["start"] + bound(6, memory, busy)

    def _tensor_map(self, role: str, columns: int) -> Mapped | None:
        """For tiles with so many columns of the result."""
        loading, free = (self.loadings[0], M) if role == "a" else (self.loadings[1], N)
        if loading.method != "TMA":
            return None
        shape = with_entry(self.shape, N, self.shape[N] >> has_halves(self))
        inner, outer = (free, K) if loading.is_mn_major else (K, free)
        is_low = role == "a" and self.views[role].dtype.bits <= 16  # see `tma_bytes` in panels.cuh
        rows = power_of_two(shape[M], PANEL) if is_low else PANEL
        rows = columns if role != "a" and columns % PANEL else rows
        box = self.tile_k, self.tile_k if loading.is_mn_major else rows
        return tensor_map(self.views[role], shape, outer, shape[inner], box)

    def config(self, name: str, **fields: Value) -> Struct:
        """A mainloop's, which ends in the two loadings."""
        a, b = (struct("Loading", **x._asdict()) for x in self.loadings)
        return struct(name, **fields, a=a, b=b)

    def scheduler(self, m: int, n: int, split_k: int = 1, is_stacked: bool = False) -> Scheduler:
        is_quick = self.loadings[0].method == "TMA" and self.views["a"].dtype.bits <= 16
        is_regular = not (self.ragged or is_stacked or self.is_triangular)
        return Scheduler(
            *((m, n, self.tile_k), split_k, self.blocks, self.ragged, self.gathered),
            *(_RASTER_ROWS // m, is_stacked, self.is_triangular, is_quick and is_regular),
        )

    def launch_with(
        self, scheduler: Scheduler, mainloop: str, config: Struct, *more: Value, **rest: Any
    ) -> Launch:
        """`more` are further arguments of the mainloop's template, and `rest` of `launch_gemm`."""
        views, names = self.views, arrays(self.views, "a", "b", "a_index", "b_index")
        own = [role for role in views if role.removesuffix(UP) not in self.epilogue.roles]
        columns = scheduler.tile[1] >> has_halves(self)
        return launch_gemm(
            self,
            self.kind,
            scheduler,
            lambda tiles: template(mainloop, tiles, config, *names, *more),
            {role: access(views[role]) for role in own},
            [self._tensor_map(role, columns) for role in ("a", "b", "b" + UP) if role in views],
            **rest,
        )
