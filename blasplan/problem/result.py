"""What the product of two operands is: its shape, its type, and the type of its sums."""

import math

from ..core.dtypes import F16, F32, F64, I8, I32, DType, promote
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_BYTES
from ..core.views import Layout, Shape, contiguous_strides
from .arguments import COMPUTE_MODES
from .problem import Operand, Reading


def result_shape(a: Operand, b: Operand) -> Shape:
    for name, operand in (("a", a), ("b", b)):
        if not operand.shape:
            raise ValueError(f"{name} is 0-d, but needs at least one axis; pass a scalar as alpha")
        if len(operand.shape) == 1 and operand.trans in "TC":
            is_conjugated = operand.trans == "C" and operand.dtype.kind == "complex"
            raise ValueError(
                f"{name} is a vector, which cannot be transposed; "
                f"pass {'its conj()' if is_conjugated else 'it bare'}"
            )
    left, right = a.oriented_shape, b.oriented_shape
    inner = right[-2] if len(right) > 1 else right[0]
    if left[-1] != inner:
        raise ValueError(
            f"the inner sizes differ: a has shape {left} with K={left[-1]}, and b has shape "
            f"{right} with K={inner}; check whether one of them needs batched_transpose()"
        )
    rank = max(len(left), len(right))
    batch = []
    for axis in range(-rank, -2):
        x = left[axis] if len(left) >= -axis else 1
        y = right[axis] if len(right) >= -axis else 1
        if x != y and 1 not in (x, y):
            raise ValueError(
                f"the batch axes {left[:-2]} of a and {right[:-2]} of b do not broadcast; "
                "each pair of extents must be equal, or one of them 1"
            )
        batch.append(x if y == 1 else y)
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


def new_layout(dtype: DType, shape: Shape) -> Layout:
    """Of a result that blasplan allocates."""
    if (size := dtype.nbytes(math.prod(shape))) > MAX_BYTES:
        raise UnsupportedError(
            Refusal.LIMIT,
            f"the result has {size:.3g} bytes, and the limit is {MAX_BYTES}; split the product",
        )
    return Layout(dtype, shape, (0,) * len(shape) if 0 in shape else contiguous_strides(shape))


# The kinds of types and of Python's scalars, from the narrowest.
_KINDS = dict.fromkeys(("int", "zero", "one", "integer"), 0)
_KINDS |= dict.fromkeys(("float", "real", "faint"), 1) | {"complex": 2}


def holds(target: DType, source: DType | str) -> bool:
    """Whether a value may be rounded to `target` without losing its fraction or imaginary part."""
    kind = source if isinstance(source, str) else source.kind
    return _KINDS.get(kind, 3) <= _KINDS.get(target.kind, -1)


def result_type(a: DType, b: DType, wanted: DType | None) -> DType:
    inputs = promote(a, b)
    default = I32 if inputs is I8 else inputs
    if wanted is None and a.is_fp8 and b.is_fp8:
        raise TypeError("FP8 operands have no default result type; pass out_dtype or out")
    if not holds(wanted or default, inputs):
        raise TypeError(f"the product of {a} and {b} cannot be stored as {wanted}; use {default}")
    if wanted is I8:
        raise UnsupportedError(Refusal.DTYPE, "an int8 result would wrap around; use int32")
    return wanted or default


def compute_mode(reading: Reading, inputs: DType) -> str:
    mode = reading.options.compute
    double = promote(inputs, F64) is inputs
    default = "i32" if inputs is I8 else "f64" if double else "f32"
    if mode is None or mode == default:
        return default
    sums = COMPUTE_MODES[mode]
    if sums is I32 or (double and sums is not F64) or (sums is F16 and inputs is not F16):
        raise UnsupportedError(
            Refusal.COMPUTE,
            f"compute={mode!r} cannot multiply {inputs} operands; use {default!r}, or cast them",
        )
    if sums is F16 and reading.scalars.get("alpha") == "faint":
        raise UnsupportedError(
            Refusal.COMPUTE, "alpha is below the range of float16; use compute='f32' with it"
        )
    if sums is F16 and _is_scaled(reading):  # cuBLASLt would round the scalars to float16 too
        return default
    if mode == "fp8":
        return mode if inputs.bits == 16 else default
    # The modes that narrow float32 inputs have nothing to do for inputs that are narrow already.
    return "f32" if sums is F32 and inputs.bits < 32 else mode


def _is_scaled(reading: Reading) -> bool:
    return any(
        name in reading.arrays or reading.scalars.get(name, "one") not in ("zero", "one")
        for name in ("alpha", "beta")
    )
