"""`scaled`: quantized operands whose scales do not vary along K.

Such scales can multiply the result instead. What is left is a plain product of the 8-bit values,
for the tensor cores, with two more factors in its epilogue.
"""

from collections.abc import Iterator

from ...core.dtypes import I8, U8
from ...core.errors import Refusal, UnsupportedError
from ...core.views import K
from ...products.product import Product, input_types
from ...products.proposal import Context, Proposal, Strategy

_MAX_INT8_K = 2**31 // 128**2 - 1  # beyond this an int32 sum could wrap around


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    views = dict(p.views)
    a, b = views["a"].dtype, views["b"].dtype
    integers = a is I8 and b is I8 and p.shape[K] <= _MAX_INT8_K
    if "out" in p.schemes or p.compute == "f64" or not (integers or (a.is_fp8 and b.is_fp8)):
        raise UnsupportedError(Refusal.QUANTIZED, "it needs both operands in FP8, or both in int8")
    for role in p.schemes:
        if f"{role}_zeros" in views:
            raise UnsupportedError(Refusal.QUANTIZED, "it cannot take zero points off")
        scale = views.pop(f"{role}_blocks")
        if (
            scale.strides[K]
            or scale.dtype is U8
            or views[role].blocks
            or max(scale.blocks or (1,)) > 1
        ):
            raise UnsupportedError(Refusal.QUANTIZED, "it needs a scale per row, or fewer")
        views[f"{role}_scale"] = scale.restride(scale.strides)
    compute = "i32" if integers else "f32"
    inputs = input_types(a, b, compute, context.machine.has("fp8"))
    plain = p.with_scales(views)._replace(compute=compute, inputs=inputs, schemes={})
    cores = "FP8" if inputs[0].is_fp8 else inputs[0]
    why = f"the values suit the {cores} tensor cores, and the scales can multiply the result"
    yield context.solve(plain.coalesced())._replace(why=why, variant="", decisive=True)


STRATEGY = Strategy("scaled", propose, quantized="operands", hands_on=True, adds_no_step=True)
