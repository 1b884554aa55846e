"""The step that multiplies packed weights where they lie, and how long it takes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..core.limits import ALIGNMENT
from ..core.views import Buffer, Shape, View, Views, ceil_div, round_up
from ..operands.formats import Format
from .cost import LAUNCH, Machine
from .decoding import PACKED_ROLES, codes_alignment, packed_traffic
from .formula import Formula, applied, array_text, product_text, traffic
from .groups import as_batch
from .tiles import Pipeline, Tile

MAPPED_BATCH_AXES = 2  # that a tensor map has
# What one multiprocessor of an H100 does in a microsecond: weights, multiply-adds and bytes.
_DECODE_RATE, _RATES, _LOAD_RATE = 90e3, {"wgmma": 3.5e6, "mma": 1.4e6, "fma": 0.12e6}, 90e3
_TALL = 256  # rows of a tile
_UNALIGNED = 4  # times the time of memory, for codes that are loaded one or two bytes at a time


def is_mappable(view: View) -> bool:
    """Whether the copy engine can follow a view over `(*batch, M, N, K)`, given dense rows."""
    outer = view.strides[:-1]
    return (
        len(view.strides) - 3 <= MAPPED_BATCH_AXES
        and view.alignment(*outer) >= ALIGNMENT
        and all(0 <= view.dtype.nbytes(stride) < 1 << 40 for stride in outer)
    )


def tail_of(shape: Shape, tile: Tile, parts: int, gated: bool, machine: Machine) -> int:
    """The last columns, if their tall tiles would leave half of the GPU idle for a whole wave."""
    *batch, m, n, _ = shape
    if batch or gated or parts > 1 or tile.m < _TALL:
        return 0
    down = ceil_div(m, tile.m)
    waves, rest = divmod(down * ceil_div(n, tile.n), machine.multiprocessors)
    across = waves * machine.multiprocessors // down
    tail = n - across * tile.n
    is_idle = rest and across and 2 * down * ceil_div(tail, tile.n) <= machine.multiprocessors
    return tail if is_idle else 0


def busy_time(
    shape: Shape, format: Format, tile: Tile, parts: int, gated: bool, machine: Machine
) -> float:
    """How long the busiest multiprocessor works, if memory keeps up with it."""
    *batch, m, n, k = shape
    blocks = math.prod(batch) * ceil_div(m, tile.m) * ceil_div(n, tile.n) * parts
    # Large clusters leave some multiprocessors over, in each of the GPU's groups of them.
    waves = ceil_div(blocks, machine.multiprocessors * (100 if parts <= 2 else 85) // 100)
    terms = round_up(ceil_div(k, parts), 256)
    decode = (1 + 16 / (min(tile.warps, 24) + 8)) / _DECODE_RATE
    multiply = min(tile.m, max(m, 2) if tile.multiply == "fma" else tile.m) / _RATES[tile.multiply]
    work = tile.n * terms * math.hypot(decode, multiply) / machine.pace
    loaded = terms * (tile.n * format.value.bits / 8 + 2 * min(m, tile.m)) / _LOAD_RATE
    drain = ceil_div(min(m, tile.m), tile.band) * (0.4 if parts == 1 else 0.5 + 0.15 * parts)
    restart = 2.5 * (parts > 1)  # only a block that has a tile to itself goes on to the next
    saved = 0.4 * bool(tail_of(shape, tile, parts, gated, machine))
    return (waves - saved) * (math.hypot(work, loaded) + drain) + (waves - 1) * restart


class Tiled(NamedTuple):
    """A product over `(*batch, m, n, k)` of "a" and of packed weights, with its epilogue and gate.

    The weights are rounded to the type of "a". That view's rows are contiguous and aligned. `parts`
    blocks share K for each tile, and their sums are added in order.
    """

    shape: Shape
    views: Views
    formula: Formula
    format: Format
    tile: Tile
    pipeline: Pipeline
    parts: int
    blocks: int  # the most that the GPU runs at once
    has_copy_engine: bool
    ragged: int | None  # as in `Ordered`, but only along M

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        plain = {role: x for role, x in self.views.items() if role not in PACKED_ROLES}
        shape = as_batch(self.shape, self.ragged)
        size = packed_traffic(shape, self.views, self.format) + traffic(self.shape, plain)
        busy = busy_time(shape, self.format, self.tile, self.parts, self.formula.gated, machine)
        if codes_alignment(self.views["codes"], self.format, self.shape[-1]) < 4:
            size *= _UNALIGNED
        # The larger bound rules, but bounds that are alike do not quite hide behind each other.
        return LAUNCH + float(((size / machine.bandwidth) ** 4 + busy**4) ** 0.25)

    def text(self) -> str:
        tile, views = self.tile, self.views
        parts = f", K in {self.parts} parts" * (self.parts > 1)
        return (
            f"tiled kernel, {tile.multiply} on tiles of {tile.m} x {tile.n}{parts}: "
            f"{product_text(self.shape, self.ragged)}, {array_text(views['a'])} @ "
            f"{views['codes'].slot} ({self.format.value}) -> {array_text(views['out'])}"
            f"{applied(views, self.formula)}"
        )
