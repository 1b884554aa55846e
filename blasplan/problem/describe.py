"""From what the hot path read of a call to a `Problem`, rejecting whatever is malformed."""

import math

from ..core.dtypes import I32, REAL, promote
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_BATCH
from ..core.views import Shape
from ..functions.values import Site
from .epilogue import check_epilogue
from .function import default_type, site_for, with_function
from .irregular import check_halves, check_irregular, gated_shape, length_of, product_shape
from .overlap import overlapped_inputs
from .problem import ZERO_ALPHA, Operand, Problem, Reading
from .result import compute_mode, new_layout, result_type
from .storage import check_packed


def _shapes(reading: Reading) -> tuple[Operand, Operand, Shape, Shape]:
    """The operands, and the shape of their product ahead of any gate, and after it."""
    arrays, options = reading.arrays, reading.options
    a, b = _operand("a", reading, reading.trans[0]), _operand("b", reading, reading.trans[1])
    groups, rows = [length_of(name, arrays.get(name)) for name in ("offsets", "a_index")]
    shape = product = product_shape(a, b, groups, rows)
    if options.gated:
        if not options.activation:
            raise ValueError("gated was given, but it needs activation")
        if "up" in arrays:
            check_halves(reading)
        else:
            shape = gated_shape(product, b.shape)
    _check_batch(a, b, shape)
    return a, b, product, shape


def site_of(reading: Reading) -> Site:
    """What a call's epilogue function is given. `reading` need not have that function yet."""
    a, b, _, shape = _shapes(reading)
    z = Operand(shape, default_type(a, b, reading.options))
    return site_for(a, b, z, reading.options, reading.arrays)


def describe(reading: Reading) -> Problem:
    arrays, options = reading.arrays, reading.options
    a, b, product, shape = _shapes(reading)
    if options.epilogue:
        out, arrays = with_function(reading, a, b, shape)
    else:
        out = _result(a, b, shape, reading)
        if "out" not in arrays:
            arrays = {"out": new_layout(out.dtype, shape), **arrays}
    check_irregular(reading, a, b, out)
    if len(arrays) > 3 or reading.scalars or options.activation or options.activation_grad:
        check_epilogue(reading, {"a": a, "b": b, "out": out._replace(shape=product)})
    compute = compute_mode(reading, promote(a.dtype, b.dtype))
    return Problem(
        reading.device,
        a,
        b,
        out,
        tuple(sorted(arrays.items())),
        _host_scalars(reading, compute),
        overlapped_inputs(reading),
        options._replace(out_dtype=out.dtype, compute=compute),
        reading.shares_operands
        and not (options.gated or options.batch_invariant or "a_index" in arrays),
        (a.dtype in REAL) != (b.dtype in REAL)
        and "complex" not in reading.scalars.values()
        and not options.epilogue,
    )


def _host_scalars(reading: Reading, compute: str) -> tuple[str, ...]:
    alpha = reading.scalars.get("alpha", "one")
    others = ("out_scale",) if "out_scale" in reading.scalars else ()
    # Integer products can only be scaled in a pass, so there it matters whether alpha is 1.
    if "alpha" in reading.arrays or (compute == "i32" and alpha == "one"):
        return others
    return (ZERO_ALPHA if alpha == "zero" else "alpha", *others)


def _operand(name: str, reading: Reading, trans: str) -> Operand:
    if name in reading.storage:
        return check_packed(name, *reading.storage[name], reading.arrays)._replace(trans=trans)
    layout = reading.arrays[name]
    if layout.dtype.kind == "raw" or (layout.dtype is I32 and name != "out"):
        raise UnsupportedError(
            Refusal.DTYPE,
            f"{name} is {layout.dtype}, which has no product; convert it to int8 or a floating "
            "type, or put packed values in a blasplan.Quantized",
        )
    return Operand(layout.shape, layout.dtype, trans)


def _check_batch(a: Operand, b: Operand, shape: Shape) -> None:
    count = math.prod(shape[: len(shape) - (len(a.shape) > 1) - (len(b.shape) > 1)])
    if count > MAX_BATCH:
        raise UnsupportedError(
            Refusal.LIMIT, f"the batch has {count} matrices, and the limit is {MAX_BATCH}; split it"
        )


def _result(a: Operand, b: Operand, shape: Shape, reading: Reading) -> Operand:
    wanted = reading.options.out_dtype
    if "out" not in reading.arrays:
        return Operand(shape, result_type(a.dtype, b.dtype, wanted))
    out = _operand("out", reading, "N")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if wanted not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype}, but out_dtype is {wanted}; give one of them")
    if not out.is_plain and min(len(a.shape), len(b.shape)) < 2:
        raise ValueError("a quantized out needs matrices; give the vector a length-1 axis")
    return out._replace(dtype=result_type(a.dtype, b.dtype, out.dtype))
