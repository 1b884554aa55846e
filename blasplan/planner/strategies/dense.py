"""`dense`: a tensor-core kernel of our own for 16-bit operands, where cuBLASLt has none to offer.

It finds groups on the device, gathers rows, gates, and reads and writes unaligned rows in place.
Whether it serves a product depends on the types alone, as batch invariance needs.
"""

from collections.abc import Iterator
from functools import partial
from operator import methodcaller

from ...core.dtypes import BF16, F16, F32
from ...core.errors import Refusal, UnsupportedError
from ...core.views import N
from ...steps.cost import Machine
from ...steps.dense import DENSE_TILES, PANEL, Dense, DenseTile, loading_of
from ...steps.steps import time_of
from ..product import Product
from ..proposal import Context, Proposal, Strategy
from .fold import folded
from .pad import is_slowed

_OFFERS = 4  # for tuning
# Where cuBLASLt can serve too, the kernel has to win clearly: it must first be compiled, and the
# estimates of padding err on the high side.
_MARGIN, _LEAST_GAIN = 1.5, 6


def _check(p: Product, machine: Machine) -> None:
    types = {p.views["a"].dtype, p.views["b"].dtype, *p.inputs}
    if types not in ({F16}, {BF16}) or p.formula.math is not F32:
        raise UnsupportedError(Refusal.DTYPE, "it needs two float16 or two bfloat16 operands")
    if machine.capability < (8, 0):
        raise UnsupportedError(Refusal.DEVICE, "it needs compute capability 8.0")
    if p.ragged == N and p.formula.gated:
        raise UnsupportedError(Refusal.EPILOGUE, "it needs the gate taken off groups of columns")


def _tiles(p: Product, context: Context) -> Iterator[DenseTile]:
    """Unless one is named, they have the GPU's best multiply."""
    machine = context.machine
    best = "wgmma" if machine.is_hopper else "mma"
    others = () if p.batch_invariant or context.variant is None else ("mma",)
    for tile in DENSE_TILES:
        fits = tile.stages(machine) >= 2 and tile.n >= PANEL << p.formula.gated
        if fits and tile.multiply in (best, *others) and context.variant in (None, tile.name):
            yield tile


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    machine, is_needed = context.machine, p.is_irregular
    if not (is_needed or context.pinned or (p.inputs[0].bits == 16 and is_slowed(p))):
        return
    _check(p, machine)
    p = folded(p.transposed() if p.ragged == N else p)
    a, b = (loading_of(x, p.shape, p.views, p.ragged, p.formula.gated, machine) for x in "ab")
    step = partial(
        Dense, p.shape, p.views, p.formula, p.ragged, p.gathered, p.batch_invariant, (a, b)
    )
    steps = [
        step(tile, tile.stages(machine), tile.residents * machine.multiprocessors)
        for tile in _tiles(p, context)
    ]
    timed = sorted([(time_of([x], machine), x) for x in steps], key=lambda pair: pair[0])
    why = (
        "one launch does all of it" if is_needed else "it reads and writes unaligned rows in place"
    )
    for cost, found in timed[: _OFFERS if context.pinned else 1]:
        cost = cost if is_needed else _MARGIN * cost + _LEAST_GAIN
        yield Proposal(cost, methodcaller("add", found), why, found.tile.name)


STRATEGY = Strategy("dense", propose, irregular="also", is_for_gpus=True)
