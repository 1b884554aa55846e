"""`fp8`: under `compute="fp8"`, round the operands to FP8 in scratch, and multiply those."""

from collections.abc import Iterator

from ...core.dtypes import E4M3, F32
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import CHUNK_BYTES
from ...core.views import (
    K,
    M,
    N,
    Shape,
    Slot,
    View,
    Views,
    ceil_div,
    round_up,
    scratch_view,
    with_entry,
)
from ...kernels.gemm.block_scaled.scales import cuts_blocks, refusal_of
from ...kernels.quantize.fp8 import BLOCK, ToFp8
from ...operands.formats import Format
from ...operands.schemes import FP8_1x128, FP8_128x128
from ...products.copies import closest_axis
from ...products.folding import folded
from ...products.product import FREE_AXIS, Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, for_speed, repeated_time
from ...steps.epilogue import UP
from ...steps.packed import as_packed, parts_of
from ...steps.schedule import Builder
from . import dequantize


def _is_ready(p: Product, role: str) -> bool:
    """Whether the FP8 tensor cores can take this operand as it is."""
    return p.views[role].dtype.is_fp8 and not refusal_of(p, role)


def _lies_along_k(p: Product, role: str) -> bool:
    is_packed = p.views[role].dtype.bits != 16
    return p.is_packed_along_k(role) if is_packed else closest_axis(p, role) == K


def _block_rows(p: Product, role: str) -> int:
    """With a scale for each column of `b`, the product would be hardly faster than in 16 bits."""
    return BLOCK if role == "b" and not cuts_blocks(p, role, BLOCK) else 1


def _scratch(name: Slot, shape: Shape, batch: list[int], free: int, rows: int) -> tuple[View, View]:
    """For an operand's values, and for their scales."""
    padded, order = with_entry(shape, K, round_up(shape[K], BLOCK)), [*batch, free, K]
    values = scratch_view(f"FP8 copy of {name}", E4M3, padded, order)
    if rows == 1 and shape[free] > 1:  # aligned runs along the rows, in a batch that can be folded
        padded, order = with_entry(shape, free, round_up(shape[free], 4)), [K, *batch, free]
    blocks = with_entry(with_entry((1,) * len(shape), K, BLOCK), free, rows)
    scales = scratch_view(f"scales of {name}", F32, tuple(map(ceil_div, padded, blocks)), order)
    return values, scales._replace(blocks=scales.extents(blocks))


def _rounding(p: Product, role: str, source: Views, is_second: bool) -> tuple[ToFp8, View, View]:
    """Of this operand, or of one half of it. With the values and the scales that it writes."""
    free, values, shape, rows = FREE_AXIS[role], source[role], p.shape, _block_rows(p, role)
    if p.gathered and role == p.gathered_role:
        shape = with_entry(shape, free, p.gathered)
    elif role + UP in p.views:
        shape = with_entry(shape, N, shape[N] // 2)
    batch = [i for i in range(len(shape) + M) if any(x.strides[i] for x in source.values())]
    out, scales = _scratch(values.slot, shape, batch, free, rows)

    is_along_k = _lies_along_k(p, role)
    axes = [*batch, *((free, K) if is_along_k else (K, free))]
    format, views = None, {"x": values.pick(axes)}
    if values.dtype.bits != 16:
        format = p.schemes[role].format if role in p.schemes else Format(values.dtype)
        views = as_packed(format, {name: x.pick(axes) for name, x in source.items()}, role)
    views |= {"out": out.pick(axes), "out_blocks": scales.pick(axes)}
    extents = tuple([shape[axis] for axis in axes])
    step = ToFp8(extents, views, format, p.inputs[0], rows, not is_along_k, is_second)
    return step, out, scales


def _in_fp8(p: Product) -> Rewrite:
    steps: list[ToFp8] = []
    views, schemes = dict(p.views), dict(p.schemes)
    for role in [role for role in FREE_AXIS if not _is_ready(p, role)]:
        for half in ("", UP)[: 1 + (role + UP in views)]:
            source = {x: views.pop(x + half) for x in parts_of(role) if x + half in views}
            step, values, scales = _rounding(p, role, source, bool(steps))
            views |= {role + half: values, f"{role}_blocks{half}": scales}
            steps.append(step)
        schemes[role] = FP8_1x128 if step.block_rows == 1 else FP8_128x128
    # If they are dequantized again, as on the host, then in float32, which rounds no further.
    core = p._replace(views=views, schemes=schemes, inputs=(F32, F32), may_use_fp8=False)
    return Rewrite(steps, [core])


def _refusal(p: Product, context: Context) -> tuple[Refusal, str] | None:
    if not (p.may_use_fp8 and p.inputs[0].bits == 16):
        return Refusal.COMPUTE, "it needs compute='fp8', and operands of 16 bits"
    if not context.machine.has("fp8"):
        return Refusal.DEVICE, "it needs compute capability 8.9"
    if p.ragged == K or p.batch_invariant:
        return Refusal.SHAPE, "it takes no groups along the sum, and no batch_invariant"
    if _is_ready(p, "a") and _is_ready(p, "b"):
        return Refusal.QUANTIZED, "both operands are in FP8 already"
    return None


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    refusal = _refusal(p, context)
    if refusal and context.pinned:
        raise UnsupportedError(*refusal)
    if refusal or (p.is_gram and not context.pinned):  # which stays exactly symmetric
        return
    p = p if "out" in p.schemes else folded(p)
    cost, build, *_ = for_speed(p, _in_fp8, context)

    def if_it_gains(builder: Builder) -> None:
        """Otherwise the product is left to 16 bits."""
        if builder.room() < min(_in_fp8(p).size(builder), CHUNK_BYTES):
            raise UnsupportedError(Refusal.WORKSPACE, "in smaller chunks FP8 would not gain")
        start = len(builder.reasons)
        build(builder)
        if any(leg.strategy == dequantize.STRATEGY.name for leg, _ in builder.reasons[start:]):
            raise UnsupportedError(Refusal.NO_ALGORITHM, "no FP8 kernel takes this product")

    yield Proposal(
        cost + repeated_time(p, _in_fp8, context.machine),
        build if context.pinned else if_it_gains,
        "the operands are rounded to FP8, with block scales",
    )


STRATEGY = Strategy(
    "fp8",
    propose,
    quantized="operands",
    takes_plain=True,
    irregular="also",
    reduces="parts",
    is_for_gpus=True,
)
