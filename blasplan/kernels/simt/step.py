"""The step that multiplies without tensor cores, and takes K in order."""

import math
from dataclasses import dataclass

from ...core.dtypes import C64, F32, DType
from ...core.limits import MAX_EXTENT
from ...core.views import K, M, N, ceil_div, round_up, with_entry
from ...steps.machine import Machine
from ..common.kernel import LONG_SUM, LONGEST_GROUP, Fused
from ..common.launch import Grid, Launch, arrays, launch, striped_accesses
from ..common.source import template
from ..host.memory import Memory
from ..host.product import HostProduct

_TILE = 64
_KERNEL_AXES = {None: -1, N: 0, M: 1, K: 2}


@dataclass
class Simt(Fused):
    """A product over `(*batch, m, n, k)` with its epilogue, but no gate.

    `ragged`, `gathered` and the views that go with them are as in a `Product`. Rows or columns in
    no group are zero in every output. If K is 0 it has no "a" or "b".
    """

    kind = "ordered"
    sums: DType
    ragged: int | None
    gathered: int | None
    batch_invariant: bool  # a GPU always is; the host must then do without BLAS

    def time(self, machine: Machine) -> float:
        shape = self.shape
        if self.ragged:  # each group ends in a tile that is half full
            padded = shape[self.ragged] + shape[0] * _TILE // 2
            shape = with_entry(shape, self.ragged, padded)[1:]
        *batch, m, n, k = shape
        work = math.prod(batch) * round_up(m, _TILE) * round_up(n, _TILE)
        longest = min(k, LONGEST_GROUP * k // self.shape[0]) if self.ragged == K else k
        work = max(work * k, machine.multiprocessors * _TILE * _TILE * longest)
        is_complex = self.sums.kind == "complex"
        speed = machine.double_speed / 2 if self.sums.bits >= 64 << is_complex else machine.speed
        rate = machine.rates["simt"]["rate"] * speed
        return machine.launch + work * (4 if is_complex else 1) / rate

    def text(self) -> str:
        return f"SIMT GEMM: {self.product_text(self.ragged)}"

    def launch(self) -> Launch:
        """No stride or alignment makes another kernel, so none of them can change a bit."""
        views, (*batch, m, n, k), ragged = self.views, self.shape, _KERNEL_AXES[self.ragged]
        batch_axes: list[int | None] = [*reversed(range(len(batch)))] or [None]
        valid = [n, m, *(reversed(batch) if batch else [1]), self.gathered or 0]
        extents = [ceil_div(n, _TILE), ceil_div(m, _TILE), *valid[2:-1], 1]
        if ragged in (0, 1):  # each group may begin a new tile, and so may what is in none
            extents[ragged] += batch[0]
            extents[2] = 1
        names = arrays(views, "a", "b", "offsets", "a_index", "b_index")
        long_k = LONG_SUM * (self.sums in (F32, C64) and k > LONG_SUM)
        is_grouped = bool(self.epilogue.grouped)
        call = template("simt", ragged, is_grouped, long_k, self.sums, *names, "Epilogue")
        grid = Grid([N, M, *batch_axes, None, K], extents, n, k, valid, 1)
        accesses = striped_accesses(views)
        found = launch("simt/simt", call, views, accesses, grid, epilogue=self.epilogue)
        return found._replace(grid=min(found.grid, MAX_EXTENT))

    def run(self, memory: Memory) -> None:
        product = HostProduct(
            self.views, self.epilogue, self.sums, memory, self.gathered, self.batch_invariant
        )
        product.run(self.shape, self.ragged)
