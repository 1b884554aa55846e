"""`block_scaled`: our GEMM for two operands of FP8 or of int8, which applies their scales itself.

One launch serves a batch or groups, gathered rows, a gate and any other epilogue.
"""

from collections.abc import Iterator
from dataclasses import replace

from ....core.dtypes import F32, I8
from ....core.errors import Refusal, UnsupportedError
from ....core.limits import ALIGNMENT
from ....core.views import K, M, N, ceil_div
from ....operands.schemes import FP8_1x128
from ....products.copies import is_aligned
from ....products.folding import folded
from ....products.product import Product
from ....products.proposal import Context, Proposal, Strategy, favouring, one_step
from ....steps.machine import Machine
from ..launch import SWIZZLED, most_tiles
from ..panels import PANEL, loadings_of
from ..reducing import check_reductions
from ..wide import instructions
from .scales import promotes_columns, refusal_of
from .step import BlockScaled
from .tiles import TILES, BlockScaledTile

_OFFERS = 4  # for tuning
_LEAST_PART = 512  # of K
_MOST_STATE = 16  # registers for a row's reductions, in a tile of two warpgroups
# Each tile, with the number of blocks that share it.
VARIANTS = {
    tile.name + f" in {parts} parts" * (parts > 1): (tile, parts)
    for tile in TILES
    for parts in ((1, 2, 4) if tile.instruction == "wgmma" and not tile.is_wide else (1,))
}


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
    check_reductions(p)
    for role in "ab":
        if refusal := refusal_of(p, role):
            raise UnsupportedError(*refusal)
    return p.with_scales(p.views)


def _fits(p: Product, tile: BlockScaledTile, machine: Machine) -> bool:
    reads_and_activates = p.epilogue.activation and not {"c", "aux"}.isdisjoint(p.epilogue.loads)
    if tile.is_wide and (
        reads_and_activates or p.reduces or p.epilogue.is_crowded or promotes_columns(p.views)
    ):  # for want of registers
        return False
    if tile.m > PANEL and sum([x.registers for x in p.epilogue.reductions]) > _MOST_STATE:
        return False
    least_n = (SWIZZLED if "out" in p.schemes else PANEL) << p.epilogue.is_gated
    return tile.n >= least_n and tile.stages(machine) >= 2


def _possible(p: Product, context: Context) -> Iterator[str]:
    """Unless one is named, they look promising."""
    machine, wanted, (*_, m, n, k) = context.machine, context.variant, p.shape
    for name in VARIANTS.keys() & {wanted} if wanted else VARIANTS:
        tile, parts = VARIANTS[name]
        if p.reduces and parts > 1:
            continue
        if parts > 1 and not wanted:
            down = most_tiles(p.shape, tile.m) if p.ragged else p.batch * ceil_div(m, tile.m)
            blocks = parts * down * ceil_div(n, tile.n)
            if blocks > machine.multiprocessors or k < parts * _LEAST_PART:
                continue
        if tile.instruction in instructions(context) and _fits(p, tile, machine):
            yield name


def _proposal(p: Product, name: str, machine: Machine) -> Proposal:
    tile, parts = VARIANTS[name]
    step = BlockScaled(
        *(p.shape, p.twinned, p.epilogue, p.ragged, p.gathered, loadings_of(p, machine)),
        *(False, machine.multiprocessors, tile, parts, tile.stages(machine)),
    )
    why = "one launch applies the scales, and does all the rest"
    return one_step(step, machine)._replace(why=why, variant=name)


def _may_gain(p: Product) -> bool:
    """Over cuBLASLt, which does well on scales that can wait for its epilogue. It batches none for
    rows, but its sums of int8 are exact."""
    scales = [p.views[f"{role}_blocks"] for role in "ab" if role in p.schemes]
    is_batched = p.batch > 1 and p.views["a"].dtype.is_fp8
    return any(x.strides[K] or (is_batched and any(x.strides[M:K])) for x in scales)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if not (p.is_irregular or p.has_function or context.pinned or _may_gain(p)):
        return
    p = _prepared(p, context.machine)
    found = [_proposal(p, name, context.machine) for name in _possible(p, context)]
    found = favouring(p, found, [x.variant for x in found])
    yield from sorted(found, key=lambda x: x.cost)[: _OFFERS if context.pinned else 1]


STRATEGY = Strategy(
    "block_scaled",
    propose,
    quantized="operands",
    takes_plain=True,
    irregular="also",
    reduces="parts",
    is_for_gpus=True,
)
