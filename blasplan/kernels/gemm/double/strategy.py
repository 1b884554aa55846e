"""`double`: our GEMM on the tensor cores for float64, for what cuBLASLt cannot be told: groups that
only the device knows, gathered rows, gates, and that a result is symmetric."""

import itertools
from collections.abc import Iterator
from functools import partial

from ....core.dtypes import C64, C128, F32, F64
from ....products.product import Product
from ....products.proposal import Context, Proposal, Strategy, one_step
from ....steps.machine import Machine
from ..panels import PANEL, loadings_of, may_mirror
from ..wide import cheapest, prepared
from .step import DOUBLE_TILES, Double, DoubleTile

Variant = tuple[DoubleTile, bool]  # and whether it is triangular


def _in_one_launch(p: Product, variant: Variant, machine: Machine) -> Proposal:
    tile, is_triangular = variant
    step = Double(
        *(p.shape, p.twinned, p.epilogue, p.ragged, p.gathered, loadings_of(p, machine)),
        *(is_triangular, tile.blocks_per_sm * machine.multiprocessors, tile, tile.stages(machine)),
    )
    return one_step(step, machine)


def _suits(tile: DoubleTile, p: Product, machine: Machine) -> bool:
    dtype = p.inputs[0]
    return (
        tile.accumulators(dtype) * tile.blocks_per_sm <= 128 * 128
        and (machine.has("wgmma") or not tile.is_large(dtype))  # which comes with reallocation
        and tile.n >= PANEL << p.epilogue.is_gated
        and tile.stages(machine) >= 2
    )


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    machine = context.machine
    if not (context.pinned or (p.compute == "f64" and (p.is_irregular or may_mirror(p)))):
        return
    p = prepared(p, (F64, C128, F32, C64), context)
    variants = {
        tile.name + " triangular" * is_triangular: (tile, is_triangular)
        for tile, is_triangular in itertools.product(DOUBLE_TILES, {may_mirror(p), False})
        if _suits(tile, p, machine)
    }
    why = "half of the result is the mirror of the rest" if may_mirror(p) else "one launch does all of it"
    yield from cheapest(p, variants, partial(_in_one_launch, machine=machine), context, why)


STRATEGY = Strategy("double", propose, irregular="also", is_for_gpus=True)
