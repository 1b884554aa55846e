"""`tiled`: a kernel of our own, which decodes packed weights in registers as it multiplies.

With few rows a product only waits for its weights, so it is as much faster as they are smaller.
"""

from collections.abc import Iterator
from functools import partial

from ...core.dtypes import BF16, BIT, F16, F32, I8, DType
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import ALIGNMENT
from ...core.views import round_up, with_entry
from ...operands.formats import Format
from ...steps import decoding, passes
from ...steps.cost import Machine
from ...steps.steps import time_of
from ...steps.tiled import LEAST_GROUP, Tile, Tiled, decoder_for, is_mappable, pipeline_for
from ..product import K, M, Product
from ..proposal import Context, Proposal, Strategy
from ..rewriting import Rewrite, rewriting
from ..staging import copy_of, is_aligned
from .fold import folded

# The types to which these modes allow float32 to be rounded.
_NARROWED = {"fast_bf16": BF16, "fast_f16": F16}


def _is_packed(p: Product, role: str) -> bool:
    dtype = p.views[role].dtype
    return role in p.schemes or dtype.is_fp8 or dtype is I8


def _weights_second(p: Product) -> Product:
    if "out" in p.schemes or _is_packed(p, "a") == _is_packed(p, "b"):
        raise UnsupportedError(Refusal.QUANTIZED, "it needs one packed operand, and a plain result")
    if p.inputs[0] not in (F16, BF16, F32) or p.formula.math is not F32:
        raise UnsupportedError(Refusal.DTYPE, "it needs real numbers of 16 or 32 bits")
    p = folded(p)
    p = p.transposed() if _is_packed(p, "a") else p
    if not p.is_packed_along_k("b"):
        raise UnsupportedError(Refusal.LAYOUT, "it needs weights that are packed along K")
    aux = p.views.get("aux")
    if aux and aux.dtype is BIT and aux.strides[M] == 1:
        raise UnsupportedError(Refusal.EPILOGUE, "it needs a mask that runs along the weights")
    return p


def _format(p: Product) -> Format:
    return p.schemes["b"].format if p.schemes else Format(p.views["b"].dtype)


def _staged(p: Product, inputs: DType) -> Rewrite:
    """With activations of this type, in rows that are dense and aligned."""
    a = p.views["a"]
    is_dense = (a.strides[K] == 1 or p.shape[K] == 1) and (a.strides[M] or p.shape[M] == 1)
    if a.dtype is inputs and is_dense and is_aligned(a) and a.strides[M] != 1 and not a.neg:
        return Rewrite([], [p])
    padded = with_entry(p.shape, K, round_up(p.shape[K], 8 * ALIGNMENT // inputs.bits))
    copy = copy_of(p._replace(inputs=(inputs, inputs)), "a", padded, K)
    return Rewrite([passes.copy(p.shape, a, copy)], [p.over(p.shape, p.views | {"a": copy})])


def _step(p: Product, tile: Tile, parts: int, machine: Machine) -> Tiled:
    format = _format(p)
    views = p.without(*decoding.parts_of("b")).views | decoding.packed(format, p.views, "b")
    decoder = decoder_for(format, views)
    if decoder.group < LEAST_GROUP:
        raise UnsupportedError(Refusal.SCHEME, "it needs blocks that are a multiple of 8 along K")
    pipeline = pipeline_for(tile, decoder, views["a"].dtype, machine)
    if pipeline is None or (tile.multiply == "wgmma" and not is_mappable(views["a"])):
        raise UnsupportedError(Refusal.DEVICE, "its tile does not suit this GPU")
    blocks, has_copy_engine = machine.multiprocessors * tile.residents, machine.capability == (9, 0)
    return Tiled(
        p.shape,
        views,
        p.formula,
        format,
        tile,
        pipeline,
        parts,
        blocks,
        has_copy_engine and COPY_ENGINE,
    )


COPY_ENGINE = True


def _choices(p: Product, inputs: DType, machine: Machine) -> Iterator[tuple[Tile, int]]:
    m = 8
    while m < p.shape[M] and m < 256:
        m *= 2
    if inputs is F32:
        yield Tile("fma", 8, 128), 1
        return
    if machine.capability == (9, 0):
        yield Tile("wgmma", m, 128), 1
    yield Tile("mma", min(m, 64), 64), 1


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    machine, p = context.machine, _weights_second(p)
    if machine.capability < (8, 0):
        raise UnsupportedError(Refusal.DEVICE, "it needs compute capability 8.0")
    inputs = _NARROWED.get(p.compute, p.inputs[0])
    for tile, parts in _choices(p, inputs, machine):
        variant = f"{tile.multiply} {tile.m}x{tile.n}/{parts}"
        if context.variant not in (None, variant):
            continue

        def solve(core: Product, tile: Tile = tile, parts: int = parts) -> Proposal:
            step = _step(core, tile, parts, machine)
            return Proposal(time_of([step], machine), lambda builder: builder.add(step))

        yield rewriting(p, partial(_staged, inputs=inputs), solve, machine)._replace(
            why="the weights are decoded in registers, and never written out", variant=variant
        )


STRATEGY = Strategy("tiled", propose, quantized="operands", takes_plain=True, is_for_gpus=True)
