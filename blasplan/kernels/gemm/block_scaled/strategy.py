"""`block_scaled`: our GEMM for two operands of FP8 or of int8, which applies their scales itself.

One launch serves a batch or groups, gathered rows, a gate and any other epilogue.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ....core.dtypes import F32, I8
from ....core.errors import Refusal, UnsupportedError
from ....core.limits import ALIGNMENT
from ....core.views import K, M, N, ceil_div
from ....operands.schemes import FP8_1x128
from ....products.copies import is_aligned
from ....products.folding import folded
from ....products.product import Product
from ....products.proposal import Context, Proposal, Strategy, one_step
from ....steps.machine import Machine
from ..panels import PANEL, loadings_of
from ..wide import instructions
from .scales import promotes_columns, refusal_of
from .step import BlockScaled
from .tiles import TILES, BlockScaledTile

_OFFERS = 4  # for tuning
_LEAST_PART = 512  # of K


class Variant(NamedTuple):
    tile: BlockScaledTile
    parts: int = 1
    multicasts: bool = False

    @property
    def name(self) -> str:
        parts = f" in {self.parts} parts" * (self.parts > 1)
        return f"{self.tile.name}{parts}{' multicast' * self.multicasts}"


def _forms(tile: BlockScaledTile) -> Iterator[Variant]:
    yield Variant(tile)
    if tile.instruction == "wgmma" and tile.m * tile.n <= 128 * 128 and tile.n <= 128:
        yield from (Variant(tile, parts) for parts in (2, 4))
    if tile.instruction == "wgmma" and min(tile.m, tile.n) > PANEL:
        yield Variant(tile, multicasts=True)


VARIANTS = {variant.name: variant for tile in TILES for variant in _forms(tile)}


def _may_quantize(p: Product) -> bool:
    """Whether the epilogue can write this quantized result."""
    out, scales = p.views["out"], p.views["out_blocks"]
    return (
        replace(p.schemes["out"], partial=True) == FP8_1x128
        and not (out.blocks or out.neg or scales.neg or p.ragged == N)
        and out.strides[N] == 1
        and is_aligned(out)
        and p.out_shape[N] % ALIGNMENT == 0
    )


def _prepared(p: Product, machine: Machine) -> Product:
    """With any groups along M, and as few matrices as can be. Or else a refusal."""
    a, b = (p.views[role].dtype for role in "ab")
    if not ((a.is_fp8 and b.is_fp8) or (a is b is I8 and p.schemes)) or p.epilogue.math is not F32:
        raise UnsupportedError(Refusal.DTYPE, "it needs both operands in FP8, or scaled int8")
    if not machine.has("mma" if a is I8 else "fp8"):
        raise UnsupportedError(Refusal.DEVICE, f"this GPU has no tensor cores for {a}")
    if "out" in p.schemes and not _may_quantize(p):
        raise UnsupportedError(Refusal.QUANTIZED, "it needs a plain result, or aligned FP8_1x128")
    if p.batch_invariant or p.ragged == K or (p.ragged == N and p.epilogue.is_gated):
        raise UnsupportedError(
            Refusal.SHAPE, "it takes no batch_invariant, groups along the sum or gated columns"
        )
    p = folded(p.transposed() if p.ragged == N else p).coalesced()
    for role in "ab":
        if refusal := refusal_of(p, role):
            raise UnsupportedError(*refusal)
    return p.with_scales(p.views)


def _proposal(p: Product, variant: Variant, machine: Machine) -> Proposal:
    tile, loadings = variant.tile, loadings_of(p, machine)
    blocks = tile.blocks_per_sm * machine.multiprocessors
    # Both blocks of a cluster must have the same columns, and as many tiles.
    is_paired = variant.multicasts and not (blocks % 2 or ceil_div(p.shape[M], tile.m) % 2)
    step = BlockScaled(
        *(p.shape, p.twinned, p.epilogue, p.ragged, p.gathered, loadings, False, blocks),
        *(tile, variant.parts, 2 if is_paired else 1, tile.stages(machine)),
    )
    why = "one launch applies the scales, and does all the rest"
    return one_step(step, machine)._replace(why=why, variant=variant.name)


def _possible(p: Product, context: Context) -> Iterator[Variant]:
    """Unless one is named, they look promising."""
    machine, name, (*_, m, n, k) = context.machine, context.variant, p.shape
    least_n = (2 * PANEL if "out" in p.schemes else PANEL) << p.epilogue.is_gated
    # The largest tile would have no registers for such an epilogue.
    is_crowded = p.epilogue.activation and not {"c", "aux"}.isdisjoint(p.epilogue.loads)
    has_clusters = machine.has("clusters") and not p.ragged
    may_multicast = has_clusters and loadings_of(p, machine)[1].method == "TMA"
    for variant in [VARIANTS[name]] if name in VARIANTS else VARIANTS.values():
        tile, parts, multicasts = variant
        if tile.instruction not in instructions(context) or tile.n < least_n:
            continue
        if tile.m * tile.n > 128 * 128 and is_crowded:
            continue
        if promotes_columns(p.views) and (
            tile.n > 128 or tile.m > 128 or tile.n * tile.blocks_per_sm > 128
        ):
            continue
        if (parts > 1 and not has_clusters) or multicasts > may_multicast:
            continue
        if tile.experiment and not name:
            continue
        if parts > 1 and not name:
            blocks = parts * p.batch * ceil_div(m, tile.m) * ceil_div(n, tile.n)
            if blocks > tile.blocks_per_sm * machine.multiprocessors or k < parts * _LEAST_PART:
                continue
        if tile.stages(machine) >= 2:
            yield variant


def _may_gain(p: Product) -> bool:
    """Over cuBLASLt, which does well on scales that can wait for its epilogue. It batches none for
    rows, but its sums of int8 are exact."""
    scales = [p.views[f"{role}_blocks"] for role in "ab" if role in p.schemes]
    is_batched = p.batch > 1 and p.views["a"].dtype.is_fp8
    return any(x.strides[K] or (is_batched and any(x.strides[M:K])) for x in scales)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if not (p.is_irregular or context.pinned or _may_gain(p)):
        return
    p = _prepared(p, context.machine)
    found = [_proposal(p, variant, context.machine) for variant in _possible(p, context)]
    yield from sorted(found, key=lambda x: x.cost)[: _OFFERS if context.pinned else 1]


STRATEGY = Strategy(
    "block_scaled",
    propose,
    quantized="operands",
    takes_plain=True,
    irregular="also",
    is_for_gpus=True,
)
