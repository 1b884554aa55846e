"""`split`: float32 and complex64 on the 16-bit tensor cores, in pieces, wherever that is faster."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ....core.dtypes import C64, F32
from ....core.limits import MAX_SIDE
from ....core.views import K, M
from ....products.product import Product
from ....products.proposal import Context, Proposal, Strategy
from ....steps.machine import Machine
from ....steps.step import time_of
from ..panels import PANEL, loadings_of
from ..wide import cheapest, mirrorings
from .exponents import with_exponents
from .step import Split
from .tiles import ALLOWED, EXACT, SCALED, SPLIT_TILES, SplitTile, Splitting


class Variant(NamedTuple):
    tile: SplitTile
    splitting: Splitting
    is_triangular: bool

    @property
    def name(self) -> str:
        return f"{self.tile.name} {self.splitting.name}{' triangular' * self.is_triangular}"

    def proposal(self, p: Product, machine: Machine) -> Proposal:
        tile, splitting, is_triangular = self
        before, p = with_exponents(p) if splitting is SCALED else ([], p)
        step = Split(
            *(p.shape, p.twinned, p.epilogue, p.ragged, p.gathered, loadings_of(p, machine)),
            *(is_triangular, machine.multiprocessors, tile, splitting),
            tile.stages(p.inputs[0], splitting, machine),
        )
        steps = [*before, step]
        return Proposal(time_of(steps, machine), lambda builder: builder.add(*steps))


def _variants(p: Product, context: Context) -> Iterator[Variant]:
    """Unless one is named, they have the GPU's best instruction."""
    dtype, machine = p.inputs[0], context.machine
    instructions = ["wgmma" if machine.has("wgmma") else "mma"]
    instructions += ["mma"] * (context.variant is not None)
    allowed = ALLOWED.get(p.compute, EXACT)
    # One group's numbers may be far smaller than another's, so no scale could serve both.
    splittings = [EXACT] if allowed is SCALED and p.is_irregular else dict.fromkeys([allowed, EXACT])
    for tile, splitting in itertools.product(SPLIT_TILES, splittings):
        stages = tile.stages(dtype, splitting, machine)
        if (
            tile.instruction in instructions
            and tile.n(dtype) >= PANEL << p.epilogue.is_gated
            and tile.shared_bytes(stages, dtype, splitting) <= machine.shared_memory - 1024
        ):
            yield from (Variant(tile, splitting, mirrors) for mirrors in mirrorings(p, context))


def _may_gain(p: Product) -> bool:
    return p.inputs[0] in (F32, C64) and (bool(p.ragged) or min(p.shape[M:K]) > MAX_SIDE <= p.shape[K])


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if context.pinned or _may_gain(p):
        why = "the tensor cores multiply 16-bit pieces faster than float32 is multiplied whole"
        yield from cheapest(p, (F32, C64), _variants, context, why)


STRATEGY = Strategy("split", propose, irregular="also", is_for_gpus=True)
