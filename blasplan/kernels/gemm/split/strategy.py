"""`split`: float32 and complex64 on the 16-bit tensor cores, in pieces, wherever that is faster."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ....core.dtypes import C64, F32
from ....core.limits import MAX_SIDE
from ....core.views import K, M
from ....products.product import Product
from ....products.proposal import Context, Offers, Proposal, Strategy, one_step
from ....steps.machine import Machine
from ..panels import PANEL, Loadings, may_mirror
from ..presplit.rewriting import presplit
from ..wide import cheapest, instructions, mirrorings
from .step import Split, products
from .tiles import SPLIT_TILES, SplitTile, Stages

_COARSE = "tf32", "fast_f16", "fast_bf16"  # for which the 16 bits of two pieces are enough
# In a shorter sum, what one k-tile truncates can be more than all the roundings of float32.
_LEAST_K = 128


class Variant(NamedTuple):
    tile: SplitTile
    pieces: int
    stages: Stages
    is_triangular: bool

    @property
    def name(self) -> str:
        name = f"{self.tile.name} {products(self.pieces)} bfloat16"
        return name + " triangular" * self.is_triangular

    def proposal(self, p: Product, loadings: Loadings, machine: Machine) -> Proposal:
        step = Split(
            *(p.shape, p.twinned, p.epilogue, p.ragged, p.gathered, loadings),
            *(self.is_triangular, machine.multiprocessors, self.tile, self.pieces, self.stages),
        )
        return one_step(step, machine)


def _variants(p: Product, context: Context) -> Iterator[Variant]:
    dtype, counts = p.inputs[0], (3, 2)[: 1 + (p.compute in _COARSE)]
    # Finding groups takes registers from the consumers, which the widest tile then lacks for this.
    reads_and_saves = p.ragged and "c" in p.epilogue.loads and len(p.epilogue.stores) > 1
    tiles = [x for x in SPLIT_TILES if x.columns <= PANEL or context.variant or not reads_and_saves]
    for tile, pieces in itertools.product(tiles, counts):
        is_wide = tile.n(dtype) >= PANEL << p.epilogue.is_gated
        stages = tile.stages(dtype, pieces, context.machine)
        if tile.instruction in instructions(context) and is_wide and stages:
            yield from (Variant(tile, pieces, stages, x) for x in mirrorings(p, context))


def may_gain(p: Product) -> bool:
    is_long = p.shape[K] >= (MAX_SIDE if p.compute in _COARSE else _LEAST_K)
    return p.inputs[0] in (F32, C64) and is_long and bool(p.ragged or min(p.shape[M:K]) > MAX_SIDE)


def propose(p: Product, context: Context) -> Offers:
    if context.pinned or may_gain(p):
        why = "the tensor cores multiply 16-bit pieces faster than float32 is multiplied whole"
        is_allowed = p.compute == "f16x3" and not (p.is_irregular or may_mirror(p))
        yield from cheapest(
            p, (F32, C64), _variants, context, why, presplit if is_allowed else None
        )


STRATEGY = Strategy("split", propose, irregular="also", reduces="parts", is_for_gpus=True)
