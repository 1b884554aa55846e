"""`split`: float32 and complex64 on the 16-bit tensor cores, in pieces, wherever that is faster."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ....core.dtypes import C64, F32
from ....core.limits import MAX_SIDE
from ....core.views import K, M
from ....products.product import Product
from ....products.proposal import Context, Proposal, Strategy
from ....steps.machine import Machine
from ....steps.step import time_of
from ..panels import PANEL, loadings_of, may_mirror
from ..wide import cheapest, prepared
from .exponents import with_exponents
from .step import Split
from .tiles import ALLOWED, EXACT, SCALED, SPLIT_TILES, Splitting, SplitTile


class Variant(NamedTuple):
    tile: SplitTile
    splitting: Splitting
    is_triangular: bool

    @property
    def name(self) -> str:
        return f"{self.tile.name} {self.splitting.name}{' triangular' * self.is_triangular}"


def _proposal(p: Product, variant: Variant, machine: Machine) -> Proposal:
    tile, splitting, is_triangular = variant
    before, p = with_exponents(p) if splitting is SCALED else ([], p)
    step = Split(
        *(p.shape, p.twinned, p.epilogue, p.ragged, p.gathered, loadings_of(p, machine)),
        *(is_triangular, machine.multiprocessors, tile, splitting),
        tile.stages(p.inputs[0], splitting, machine),
    )
    return Proposal(time_of([*before, step], machine), lambda builder: builder.add(*before, step))


def _variants(p: Product, context: Context) -> Iterator[Variant]:
    """Unless one is named, they have the GPU's best instruction."""
    instructions = ["wgmma" if context.machine.has("wgmma") else "mma"]
    instructions += ["mma"] * (context.variant is not None)
    splittings = dict.fromkeys([ALLOWED.get(p.compute, EXACT), EXACT])
    for tile, splitting, mirrors in itertools.product(SPLIT_TILES, splittings, {may_mirror(p), False}):
        is_wide = tile.n(p.inputs[0]) >= PANEL << p.epilogue.is_gated
        # One group's numbers may be far smaller than another's, so no scale could serve both.
        if tile.instruction in instructions and is_wide and not (splitting is SCALED and p.is_irregular):
            yield Variant(tile, splitting, mirrors)


def _may_gain(p: Product) -> bool:
    return p.inputs[0] in (F32, C64) and (bool(p.ragged) or min(p.shape[M:K]) > MAX_SIDE <= p.shape[K])


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if context.pinned or _may_gain(p):
        p = prepared(p, (F32, C64), context)
        variants = {variant.name: variant for variant in _variants(p, context)}
        why = "the tensor cores multiply 16-bit pieces faster than float32 is multiplied whole"
        yield from cheapest(p, variants, partial(_proposal, machine=context.machine), context, why)


STRATEGY = Strategy("split", propose, irregular="also", is_for_gpus=True)
