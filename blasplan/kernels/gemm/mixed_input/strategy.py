"""`tiled`: our mixed-input GEMM or GEMV, which dequantize packed weights in registers.

With few rows a product only waits for its weights, so it is as much faster as they are smaller.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from functools import partial

from ....core.dtypes import BF16, F16, F32, I8, DType
from ....core.errors import Refusal, UnsupportedError
from ....core.limits import ALIGNMENT
from ....core.views import K, M, N, Shape, Views, ceil_div, round_up, with_entry
from ....operands.formats import Format
from ....products.copies import copy_of, is_aligned
from ....products.folding import folded
from ....products.product import Product
from ....products.proposal import Context, Proposal, Solve, Strategy, one_step
from ....products.rewriting import Rewrite, rewriting
from ....steps.epilogue import Epilogue
from ....steps.machine import Machine
from ....steps.packed import as_packed, block_of
from ... import gemv, passes
from ...common.kernel import as_batch
from .. import stream_k
from ..launch import most_tiles, suits_tma
from ..reducing import check_reductions
from .step import MixedInput, Variant, busy_time
from .tiles import LEAST_GROUP, TALL, TILES, decoder_for, fitted

_FEW_ROWS = 64  # up to which the weights are never written out, whatever the estimates say
_LEAST_PART = 512  # of K
_WIDEST = max(tile.n for tile in TILES)
_OFFERS = 3  # of each kind, for tuning
GEMVS = {f"vector {warps}": warps for warps in gemv.WARPS}
# The types to which these modes allow float32 to be rounded.
_NARROWED = {"fast_bf16": BF16, "fast_f16": F16}


def _is_packed(p: Product, role: str) -> bool:
    dtype = p.views[role].dtype
    return role in p.schemes or dtype.is_fp8 or dtype is I8


def _weights_second(p: Product) -> Product:
    if "out" in p.schemes or _is_packed(p, "a") == _is_packed(p, "b"):
        raise UnsupportedError(Refusal.QUANTIZED, "it needs one packed operand, and a plain result")
    if p.inputs[0] not in (F16, BF16, F32) or p.epilogue.math is not F32:
        raise UnsupportedError(Refusal.DTYPE, "it needs real numbers of 16 or 32 bits")
    if p.batch_invariant or (p.gathered_role and _is_packed(p, p.gathered_role)):
        raise UnsupportedError(Refusal.SHAPE, "it takes no batch_invariant, and gathers no weights")
    if p.epilogue.is_gated and _is_packed(p, "a"):
        raise UnsupportedError(Refusal.EPILOGUE, "it needs a gate that halves the weights")
    p = folded(p).coalesced()
    p = p.transposed() if _is_packed(p, "a") else p
    if p.ragged not in (None, M):
        raise UnsupportedError(Refusal.SHAPE, "it needs one packed matrix for each group")
    if not p.is_packed_along_k("b"):
        raise UnsupportedError(Refusal.LAYOUT, "it needs weights that are packed along K")
    check_reductions(p, is_transposed=True)
    return p


def _format(p: Product) -> Format:
    return p.schemes["b"].format if p.schemes else Format(p.views["b"].dtype)


def _staged(p: Product, inputs: DType) -> Rewrite:
    """With activations of this type, in rows that are dense and aligned."""
    a, rows = p.views["a"], p.gathered or p.shape[M]
    is_dense = (a.strides[K] == 1 or p.shape[K] == 1) and (a.strides[M] or rows == 1)
    is_ready = a.dtype is inputs and is_dense and is_aligned(a) and a.strides[M] != 1 and not a.neg
    if p.gathered:
        length, pitch = inputs.nbytes(p.shape[K]), inputs.nbytes(a.strides[M])
        if not is_ready or length % ALIGNMENT or abs(pitch) >= 1 << 31:
            raise UnsupportedError(Refusal.LAYOUT, "it gathers only dense and aligned rows")
    if is_ready:
        return Rewrite([], [p])
    padded = with_entry(p.shape, K, round_up(p.shape[K], 8 * ALIGNMENT // inputs.bits))
    copy = copy_of(p._replace(inputs=(inputs, inputs)), "a", padded, K)
    return Rewrite([passes.copy(p.shape, a, copy)], [p.over(p.shape, p.views | {"a": copy})])


def _packed(p: Product) -> tuple[Shape, Views, Epilogue, Format, int | None, int | None, int]:
    """The fields of `OnPackedWeights`.

    In float32 the global scale is left to the epilogue, which spares each weight a rounding.
    """
    views = as_packed(_format(p), p.twinned, "b", keeps_global=p.views["a"].dtype is F32)
    is_joined = p.epilogue.is_gated and not p.has_halves_apart
    up_row = int(p.shape[N] // 2 % (block_of(views, N) or 1)) if is_joined else 0
    return p.shape, views, p.epilogue.with_scales(views), _format(p), p.ragged, p.gathered, up_row


def _solve(p: Product, variant: Variant, machine: Machine) -> Proposal:
    _, views, _, format, *_ = fields = _packed(p)
    (tile, parts, is_stream_k), blocks = variant, machine.multiprocessors
    decoder = decoder_for(format, views)
    if decoder.group_k < LEAST_GROUP:
        raise UnsupportedError(Refusal.SCHEME, "it needs blocks that are a multiple of 8 along K")
    if p.gathered and not tile.may_gather:
        raise UnsupportedError(Refusal.SHAPE, "so tall a tile gathers no rows")
    if tile.instruction == "wgmma" and not (p.gathered or suits_tma(views["a"])):
        raise UnsupportedError(Refusal.LAYOUT, "TMA cannot follow the activations")
    height = TALL[-1] if tile.shares_kernel(bool(p.ragged), is_stream_k, decoder) else tile.m
    compiled = tile._replace(m=height).adapted(bool(p.gathered), is_stream_k)
    fit = fitted(compiled, decoder, views["a"].dtype, machine)
    is_full = (is_stream_k and tile.k_groups > 2) or (p.epilogue.is_gated and tile.m == TALL[-1])
    is_tight = is_full and decoder.group_k <= 16
    if not fit or is_tight or (decoder.has_many_scales and (p.gathered or is_stream_k)):
        raise UnsupportedError(Refusal.DEVICE, "its tile needs more shared memory or registers")
    tile, pipeline = fit[0]._replace(m=tile.m), fit[1]
    step = MixedInput(*fields, tile, pipeline, decoder, parts, blocks, machine.has("tma"))
    if is_stream_k:
        step.views = views | stream_k.partials(p, tile.m, tile.n, blocks)
    found = one_step(step, machine)
    return found._replace(cost=found.cost + variant.margin(bool(p.ragged), machine))


@functools.cache
def _variants(has_clusters: bool, has_wgmma: bool, is_single: bool) -> dict[str, Variant]:
    """Each tile that may serve, with each way for blocks to share it, by name."""
    ways = [(parts, False) for parts in ((1, 2, 4, 8) if has_clusters else (1,))]
    return {
        variant.name: variant
        for tile in TILES
        if (tile.instruction == "fma") == is_single and (tile.instruction != "wgmma" or has_wgmma)
        for variant in [Variant(tile, *way) for way in (*ways, (1, True))]
    }


def _ranked(p: Product, variants: dict[str, Variant], machine: Machine) -> list[str]:
    """For each instruction, those up to the first power of two that is tall enough, best first. The
    lowest come last, for when no other fits shared memory."""
    rows, bits = p.shape[M], _format(p).value.bits
    if p.ragged:  # a group that is longer than its tile would have its weights decoded again
        rows = min(rows, 2 * ceil_div(rows, max(p.shape[0], 1)))
    tiles = [tile for tile in TILES if tile.m.bit_count() == 1]
    heights = {tile.instruction: tile.m for tile in tiles}
    heights |= {tile.instruction: tile.m for tile in reversed(tiles) if tile.m >= rows}
    # With stream-K a few tiles serve any shape.
    streamed = [x for x in TILES if x.n == _WIDEST]
    most, ranks = p.shape[K] // _LEAST_PART, {}
    for name, variant in variants.items():
        tile, parts, is_stream_k = variant
        height = heights[tile.instruction]
        is_low = tile.m < height and tile.m <= _FEW_ROWS // 2
        if is_stream_k and not (tile in streamed and stream_k.may_stream(p)):
            continue
        if p.ragged and parts > 1:  # a pair is launched for each tile that there may be
            blocks = parts * most_tiles(p.shape, tile.m) * ceil_div(p.shape[N], tile.n)
            if parts > 2 or blocks > machine.multiprocessors:
                continue
        if tile.m <= height and parts + is_stream_k <= max(1, most * (not is_low)):
            time = busy_time(p, bits, variant, machine)
            ranks[name] = is_low, time + variant.margin(bool(p.ragged), machine)
    return sorted(ranks, key=ranks.__getitem__)


def _as_gemv(p: Product, warps: int, machine: Machine) -> Proposal:
    shape, views, _, format, *_ = fields = _packed(p)
    if p.ragged or p.gathered or not gemv.suits(shape, views, format):
        raise UnsupportedError(Refusal.SCHEME, "it needs one row, and few 4-bit integers")
    return one_step(gemv.Gemv(*fields, warps), machine)


def _ways(p: Product, inputs: DType, context: Context) -> Iterator[tuple[str, str, Solve]]:
    """The name, the kind and the solver of each variant to try. Each kind's best come first."""
    machine, wanted = context.machine, context.variant
    if p.shape[M] == 1 and not p.reduces:
        names = [name for name in GEMVS if wanted in (None, name)]
        if wanted is None:
            names.sort(key=lambda name: gemv.busy_time(p.shape, GEMVS[name], machine))
        for name in names:
            yield name, "gemv", partial(_as_gemv, warps=GEMVS[name], machine=machine)
    variants = _variants(machine.has("clusters"), machine.has("wgmma"), inputs is F32)
    if p.reduces:  # which needs a whole tile in one block, and registers that the tallest lack
        variants = {
            name: x for name, x in variants.items() if x == Variant(x.tile) and x.tile.m <= 128
        }
    for name in _ranked(p, variants, machine) if wanted is None else variants.keys() & {wanted}:
        variant = variants[name]  # stream-K is a kind of its own, as there may be no scratch
        kind = "stream-K" if variant.is_stream_k else variant.tile.instruction
        yield name, kind, partial(_solve, variant=variant, machine=machine)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    machine, p = context.machine, _weights_second(p)
    if not machine.has("mma"):
        raise UnsupportedError(Refusal.DEVICE, "it needs compute capability 8.0")
    inputs = _NARROWED.get(p.compute, p.inputs[0])
    is_decisive = machine.is_estimating and as_batch(p.shape, p.ragged)[M] <= _FEW_ROWS
    offered: Counter[str] = Counter()
    refusal = None
    for name, kind, solve in _ways(p, inputs, context):
        if offered[kind] == (_OFFERS if context.pinned else 1):
            continue
        try:
            cost, build, *_ = rewriting(p, partial(_staged, inputs=inputs), solve, machine)
        except UnsupportedError as error:
            refusal = error.args
            continue
        offered[kind] += 1
        why = "the weights are dequantized in registers, and never written out"
        yield Proposal(cost, build, why, name, is_decisive)
    if refusal and not offered:
        raise UnsupportedError(*refusal)


STRATEGY = Strategy(
    "tiled",
    propose,
    quantized="operands",
    takes_plain=True,
    irregular="also",
    reduces="parts",
    is_for_gpus=True,
)
