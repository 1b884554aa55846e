"""`quantize`: for a quantized `out`, compute the result in float32 and quantize that."""

from collections.abc import Iterator

from .. import quantization
from ..dtypes import F32
from ..errors import Refusal, UnsupportedError
from ..product import Product
from ..views import scratch_view
from .proposal import Context, Proposal
from .rewriting import Rewrite, rewriting

_PARTS = ("out", "out_blocks", "out_global")


def _through_scratch(p: Product) -> Rewrite:
    axes = list(range(len(p.shape) - 1))
    result = scratch_view("plain result", F32, p.shape, axes)
    packed = {role: p.views[role].pick(axes) for role in _PARTS if role in p.views}
    after = quantization.quantize(p.shape[:-1], p.schemes["out"], result.pick(axes), packed)
    core = p._replace(
        views={**p.without(*_PARTS).views, "out": result},
        schemes={role: scheme for role, scheme in p.schemes.items() if role != "out"},
    )
    return Rewrite([], [core.coalesced() if core.is_plain else core], after)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if "out" not in p.schemes:
        raise UnsupportedError(Refusal.QUANTIZED, "it needs a quantized out")
    # A scale may depend on the whole result, so that is kept whole.
    proposal = rewriting(p, _through_scratch, context.solve, context.machine, chunks=False)
    yield proposal._replace(why=f"the result is quantized to {p.schemes['out']} afterwards")
