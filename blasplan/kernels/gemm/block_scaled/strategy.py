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
from ....products.product import FREE_AXIS, Product
from ....products.proposal import Context, Proposal, Strategy, one_step
from ....steps.machine import Machine
from .. import stream_k
from ..launch import SWIZZLED
from ..panels import PANEL, loadings_of
from ..wide import instructions
from .scales import extent_of_block
from .step import BlockScaled
from .tiles import TILES, BlockScaledTile

_OFFERS = 4  # for tuning
_LEAST_PART = 512  # of K


class Variant(NamedTuple):
    tile: BlockScaledTile
    parts: int = 1
    multicasts: bool = False
    is_stream_k: bool = False

    @property
    def name(self) -> str:
        parts = f" in {self.parts} parts" * (self.parts > 1)
        traits = " multicast" * self.multicasts + " stream-K" * self.is_stream_k
        return f"{self.tile.name}{parts}{traits}"


def _forms(tile: BlockScaledTile) -> Iterator[Variant]:
    yield Variant(tile)
    if tile.instruction == "wgmma" and tile.n <= 128:  # a wider one has no registers to add parts
        yield from (Variant(tile, parts) for parts in (2, 4, 8))
    if tile.instruction == "wgmma" and min(tile.m, tile.n) > PANEL:
        yield from (Variant(tile, multicasts=True), Variant(tile, is_stream_k=True))


VARIANTS = {variant.name: variant for tile in TILES for variant in _forms(tile)}


def _check_scales(p: Product, role: str) -> None:
    if p.views[role].blocks or f"{role}_zeros" in p.views:
        raise UnsupportedError(Refusal.QUANTIZED, "it needs bare values, without zero points")
    if not (scales := p.views.get(f"{role}_blocks")):
        return
    free = FREE_AXIS[role]
    rows, k = (extent_of_block(scales, axis) for axis in (free, K))
    if k % SWIZZLED:
        raise UnsupportedError(
            Refusal.SCHEME, f"it needs blocks of a multiple of {SWIZZLED} along K"
        )
    is_joined = role == "b" and p.epilogue.is_gated and not p.has_halves_apart
    is_cut = p.ragged == free or p.gathered_role == role
    if rows > 1 and (is_cut or (is_joined and p.shape[N] // 2 % rows)):
        raise UnsupportedError(Refusal.SCHEME, "groups, indices or a gate would cut its blocks")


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
        _check_scales(p, role)
    if any(x.is_slow or x.is_mn_major for x in loadings_of(p, machine)):
        raise UnsupportedError(Refusal.LAYOUT, "it needs aligned rows along K in both operands")
    return p.with_scales(p.views)


def _proposal(p: Product, variant: Variant, machine: Machine) -> Proposal:
    tile, views, loadings = variant.tile, p.twinned, loadings_of(p, machine)
    blocks = tile.blocks_per_sm * machine.multiprocessors
    if variant.is_stream_k:
        views = views | stream_k.partials(p, tile.m, tile.n, blocks)
    # Both blocks of a cluster must have the same columns, and as many tiles.
    is_paired = variant.multicasts and not (blocks % 2 or ceil_div(p.shape[M], tile.m) % 2)
    step = BlockScaled(
        *(p.shape, views, p.epilogue, p.ragged, p.gathered, loadings, False, blocks),
        *(tile, variant.parts, 2 if is_paired else 1, tile.stages(machine)),
    )
    cost, build, *_ = one_step(step, machine)
    cost += machine.rates["stream_k"]["margin"] * variant.is_stream_k
    return Proposal(
        cost, build, "one launch applies the scales, and does all the rest", variant.name
    )


def _possible(p: Product, context: Context) -> Iterator[Variant]:
    """Unless one is named, they look promising."""
    machine, name, (*_, m, n, k) = context.machine, context.variant, p.shape
    least_n = (2 * PANEL if "out" in p.schemes else PANEL) << p.epilogue.is_gated
    # The largest tile would have no registers for such an epilogue.
    is_crowded = p.epilogue.activation and not {"c", "aux"}.isdisjoint(p.epilogue.loads)
    has_clusters = machine.has("clusters") and not p.ragged
    may_multicast = has_clusters and loadings_of(p, machine)[1].method == "TMA"
    for variant in [VARIANTS[name]] if name in VARIANTS else VARIANTS.values():
        tile, parts, multicasts, is_stream_k = variant
        if tile.instruction not in instructions(context) or tile.n < least_n:
            continue
        if tile.m * tile.n > 128 * 128 and is_crowded:
            continue
        if (parts > 1 and not has_clusters) or multicasts > may_multicast:
            continue
        if is_stream_k and not (stream_k.may_stream(p) and (name or k >= 2 * _LEAST_PART)):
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
    found.sort(key=lambda x: x.cost)
    offers = found[: _OFFERS if context.pinned else 1]
    if all(VARIANTS[x.variant].is_stream_k for x in offers):  # there may be no room for scratch
        offers += [x for x in found if not VARIANTS[x.variant].is_stream_k][:1]
    yield from offers


STRATEGY = Strategy(
    "block_scaled",
    propose,
    quantized="operands",
    takes_plain=True,
    irregular="also",
    is_for_gpus=True,
)
