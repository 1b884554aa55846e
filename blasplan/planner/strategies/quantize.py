"""`quantize`: for a quantized `out`, compute the result in scratch and quantize that."""

from collections.abc import Iterator

from ...core.dtypes import F32, F64
from ...core.errors import Refusal, UnsupportedError
from ...core.views import scratch_view
from ...kernels.quantize import quantize
from ...products.product import Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, rewriting

_PARTS = ("out", "out_blocks", "out_global")


def _through_scratch(p: Product) -> Rewrite:
    axes, shape = list(range(len(p.shape) - 1)), p.out_shape
    result = scratch_view("plain result", F64 if p.epilogue.math is F64 else F32, shape, axes)
    packed = {role: p.views[role].pick(axes) for role in _PARTS if role in p.views}
    after = quantize(shape[:-1], p.schemes["out"], result.pick(axes), packed)
    core = p._replace(
        views={**p.without(*_PARTS).views, "out": result},
        schemes={role: scheme for role, scheme in p.schemes.items() if role != "out"},
    )
    return Rewrite([], [core.coalesced() if core.is_plain else core], after)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if "out" not in p.schemes:
        raise UnsupportedError(Refusal.QUANTIZED, "it needs a quantized out")
    scheme, scales = p.schemes["out"], p.views["out_blocks"]
    # A chunk must hold whole blocks, and a scale for the whole array needs the whole result.
    chunks = scheme.block is not None and not scheme.global_scale
    if chunks:
        scales = scales._replace(blocks=(*scheme.block_dims(p.out_shape[:-1]), 1))
        p = p.over(p.shape, {**p.views, "out_blocks": scales})
    proposal = rewriting(p, _through_scratch, context.solve, context.machine, chunks=chunks)
    yield proposal._replace(why=f"the result is quantized to {scheme} afterwards")


STRATEGY = Strategy("quantize", propose, quantized="result", irregular="also", hands_on=True)
