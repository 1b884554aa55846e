"""`double`: our GEMM on the tensor cores for float64, for what cuBLASLt cannot be told: groups that
only the device knows, gathered rows, gates, and that a result is symmetric."""

from collections.abc import Iterator
from typing import NamedTuple

from ....core.dtypes import C64, C128, F32, F64
from ....products.product import Product
from ....products.proposal import Context, Offers, Proposal, Strategy, one_step
from ....steps.machine import Machine
from ..panels import PANEL, Loadings, may_mirror
from ..wide import cheapest, mirrorings
from .step import DOUBLE_TILES, Double, DoubleTile

_TYPES = F64, C128, F32, C64


class Variant(NamedTuple):
    tile: DoubleTile
    is_triangular: bool

    @property
    def name(self) -> str:
        return self.tile.name + " triangular" * self.is_triangular

    def proposal(self, p: Product, loadings: Loadings, machine: Machine) -> Proposal:
        tile, blocks = self.tile, self.tile.blocks_per_sm * machine.multiprocessors
        step = Double(
            *(p.shape, p.twinned, p.epilogue, p.ragged, p.gathered, loadings),
            *(self.is_triangular, blocks, tile, tile.stages(loadings, machine)),
        )
        return one_step(step, machine)


def _variants(p: Product, context: Context) -> Iterator[Variant]:
    dtype, machine = p.inputs[0], context.machine
    for tile in DOUBLE_TILES:
        if (
            tile.accumulators(dtype) * tile.blocks_per_sm**2 <= 128 * 128  # that registers allow
            and (machine.has("wgmma") or not tile.is_large(dtype))  # which comes with reallocation
            and not (tile.is_large(dtype) and p.epilogue.is_crowded)
            and tile.n >= PANEL << p.epilogue.is_gated
        ):
            yield from (Variant(tile, mirrors) for mirrors in mirrorings(p, context))


def propose(p: Product, context: Context) -> Offers:
    machine = context.machine
    is_wide = p.inputs[0] in _TYPES and (p.compute == "f64" or machine.has("fp64_mma"))
    if context.pinned or (is_wide and (p.is_irregular or p.has_function or may_mirror(p))):
        why = "it mirrors one triangle" if may_mirror(p) else "one launch does all of it"
        yield from cheapest(p, _TYPES, _variants, context, why)


STRATEGY = Strategy("double", propose, irregular="also", reduces="parts", is_for_gpus=True)
