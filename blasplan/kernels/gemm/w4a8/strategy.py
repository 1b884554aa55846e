"""`w4a8`: under `compute="fp8"`, our GEMM that turns 4-bit integer weights into FP8 in registers.

One pass rounds the activations, and gathers them if need be. The weights are never written out.
"""

from collections.abc import Callable, Iterator
from functools import partial

from ....core.dtypes import E4M3, F32, I4, U4
from ....core.errors import Refusal, UnsupportedError
from ....core.limits import CHUNK_BYTES
from ....core.views import K, M, round_up, scratch_view, with_entry
from ....products.product import Product
from ....products.proposal import Context, Proposal, Strategy, one_step
from ....products.rewriting import Rewrite, repeated_time, rewriting
from ....steps.machine import Machine
from ....steps.packed import block_of, codes_alignment
from ....steps.schedule import Builder
from .. import stream_k
from ..launch import SWIZZLED, suits_tma
from ..mixed_input.step import Variant
from ..mixed_input.strategy import _format, _packed, _weights_second
from ..mixed_input.tiles import Decoder, Pipeline, Tile, decoder_for
from ..panels import BARRIERS
from .rounding import CHUNK, TILE_K, RoundRows
from .step import W4A8, W4A8Tile

_STAGES = 4  # of weights
_LEAST_PART = 1024  # of K
_OFFERS = 4  # for tuning
VARIANTS = {
    variant.name: variant
    for m in (96, 128, 144)
    for way in ((1, False), (2, False), (4, False), (1, True))
    for variant in [Variant(W4A8Tile("wgmma", m, 128, loaders=2, loader_warps=1), *way)]
}


def _prepared(p: Product, machine: Machine) -> Product:
    """With the weights second. Or else a refusal."""
    if not (p.may_use_fp8 and p.inputs[0].bits == 16):
        raise UnsupportedError(Refusal.COMPUTE, "it needs compute='fp8', and operands of 16 bits")
    if not machine.has("wgmma"):
        raise UnsupportedError(Refusal.DEVICE, "it needs compute capability 9.0")
    p = _weights_second(p)
    _, views, _, format, *_ = _packed(p)
    if format.value not in (I4, U4) or format.store.unit > CHUNK or block_of(views, K) % CHUNK:
        raise UnsupportedError(Refusal.SCHEME, f"it needs 4-bit integers, {CHUNK} at a time")
    if p.shape[K] % CHUNK or not p.shape[K]:
        raise UnsupportedError(Refusal.SHAPE, f"it needs a K that is a multiple of {CHUNK}")
    if views["a"].strides[K] != 1 or codes_alignment(views["codes"], format, p.shape[K]) < 16:
        raise UnsupportedError(Refusal.LAYOUT, "it needs dense activations, and aligned weights")
    return p


def _rounded(p: Product) -> Rewrite:
    views = dict(p.views)
    source = {"x": views["a"]} | ({"index": views.pop("a_index")} if p.gathered else {})
    rows = [*[i for i, stride in enumerate(views["a"].strides[:M]) if stride], M]
    padded, name = with_entry(p.shape, K, round_up(p.shape[K], TILE_K)), views["a"].slot
    views["a"] = scratch_view(f"FP8 copy of {name}", E4M3, padded, [*rows, K])
    views["a_blocks"] = scratch_view(f"scales of {name}", F32, padded, rows)
    own = source | {"out": views["a"], "scale": views["a_blocks"]}
    step = RoundRows(
        tuple([p.shape[axis] for axis in (*rows, K)]),
        {role: view.pick([*rows, K]) for role, view in own.items()},
        _format(p).store.planes[0].run,
        p.gathered,
    )
    return Rewrite([step], [p._replace(views=views, gathered=None)])


def _pipeline(tile: Tile, decoder: Decoder, machine: Machine) -> Pipeline:
    fixed = tile.store_bytes + 2 * BARRIERS
    fixed += _STAGES * tile.n * (decoder.code_pitch + decoder.scale_pitch)
    a_stages = (machine.shared_memory - 1024 - fixed) // (tile.m * SWIZZLED)
    return Pipeline(_STAGES, a_stages, SWIZZLED, fixed + a_stages * tile.m * SWIZZLED)


def _solve(p: Product, variant: Variant, machine: Machine) -> Proposal:
    _, views, _, format, *_ = fields = _packed(p)
    (tile, parts, is_stream_k), blocks = variant, machine.multiprocessors
    if not suits_tma(views["a"]):
        raise UnsupportedError(Refusal.LAYOUT, "TMA cannot follow so many batch axes")
    decoder = decoder_for(format, views)
    words = decoder.group_words * TILE_K // decoder.group_k + 1  # with the unit
    decoder = decoder._replace(scale_pitch=round_up(4 * words, 16) | 16)
    step = W4A8(*fields, tile, _pipeline(tile, decoder, machine), decoder, parts, blocks, True)
    if is_stream_k:
        step.views = views | stream_k.partials(p, tile.m, tile.n, blocks)
    found = one_step(step, machine)
    return found._replace(cost=found.cost + variant.margin(machine))


def _possible(p: Product, wanted: str | None) -> Iterator[Variant]:
    """Unless one is wanted, they look promising."""
    for variant in VARIANTS.values():
        shares = variant.parts + variant.is_stream_k
        if shares > 1 and not stream_k.may_stream(p):
            continue
        if variant.name == wanted if wanted else shares <= max(1, p.shape[K] // _LEAST_PART):
            yield variant


def _if_it_gains(p: Product, build: Callable[[Builder], None], builder: Builder) -> None:
    if builder.room() < min(_rounded(p).size(builder), CHUNK_BYTES):
        raise UnsupportedError(Refusal.WORKSPACE, "in smaller chunks FP8 would not gain")
    build(builder)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if not (p.may_use_fp8 or context.pinned):
        return
    machine, p = context.machine, _prepared(p, context.machine)
    extra = machine.rates["w4a8"]["margin"] + repeated_time(p, _rounded, machine)
    why, found = "the weights become FP8 in registers, and are never written out", []
    for variant in _possible(p, context.variant):
        solve = partial(_solve, variant=variant, machine=machine)
        cost, build, *_ = rewriting(p, _rounded, solve, machine)
        build = build if context.pinned else partial(_if_it_gains, p, build)
        found.append(Proposal(cost + extra, build, why, variant.name))
    yield from sorted(found, key=lambda x: x.cost)[: _OFFERS if context.pinned else 1]


STRATEGY = Strategy("w4a8", propose, quantized="operands", irregular="also", is_for_gpus=True)
