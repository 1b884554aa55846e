"""Checking the arguments that surround the product, each by the form of its role."""

from collections.abc import Callable

from ..core.dtypes import F32, I32, U8, DType
from ..core.errors import Refusal, UnsupportedError
from ..core.views import Layout, Shape, ceil_div
from .irregular import ragged_axis
from .problem import Operand, Reading
from .result import holds
from .roles import ROLES

Operands = dict[str, Operand]  # where `out` has its shape ahead of any gate


def mask_shape(shape: Shape) -> Shape:
    """The shape of the ReLU mask of a result: each row's bits, padded to a multiple of 128."""
    return (*shape[:-1], 16 * ceil_div(shape[-1] if shape else 1, 128))


def check_epilogue(reading: Reading, operands: Operands) -> None:
    _check_combination(reading, operands["out"].dtype)
    for name, kind in reading.scalars.items():
        _check_taken(name, kind, operands)
    for name, layout in reading.arrays.items():
        if (role := ROLES.get(name)) and role.form not in ("operand", "indices"):
            _CHECKS[role.form](name, layout, operands, reading)


def _check_combination(reading: Reading, dtype: DType) -> None:
    options = reading.options
    given = {*reading.arrays, *reading.scalars}
    activation = options.activation or options.activation_grad
    if options.activation and options.activation_grad:
        raise ValueError("activation and activation_grad exclude each other; give one")
    for name, role in ROLES.items():
        if role.needs and name in given and not role.needs.is_met(options, dtype, given):
            raise ValueError(f"{name} was given, but it needs {role.needs.words}")
    if options.activation_grad and "aux" not in given:
        raise ValueError("activation_grad needs aux, as the forward product wrote it")
    if activation and dtype.kind == "complex":
        raise UnsupportedError(
            Refusal.EPILOGUE, f"{activation} is not defined for a {dtype} result"
        )
    if activation not in (None, "relu") and dtype is I32:
        raise TypeError(f"{activation} cannot give an int32 result; pass a floating out_dtype")


def _broadcasts(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(
        x in (1, y) for x, y in zip(reversed(shape), reversed(target), strict=False)
    )


def _check_taken(name: str, found: DType | str, operands: Operands) -> None:
    if not holds(dtype := operands["out"].dtype, found):
        raise TypeError(
            f"{name} is {found}, which a {dtype} result cannot take; "
            "convert it, or pass a wider out_dtype"
        )


def _check_term(name: str, layout: Layout, operands: Operands, reading: Reading) -> None:
    _check_taken(name, layout.dtype, operands)
    shape = operands["out"].shape
    if name == "bias" and "offsets" in reading.arrays and (len(layout.shape), len(shape)) == (3, 2):
        by_rows = ragged_axis(operands["a"].shape, operands["b"].shape) == "M"
        shape = (*reading.arrays["offsets"].shape, *((1, shape[1]) if by_rows else (shape[0], 1)))
        if not _broadcasts(layout.shape, shape):
            raise ValueError(f"bias has shape {layout.shape}, but one for each group is {shape}")
    elif not _broadcasts(layout.shape, shape):
        raise ValueError(
            f"{name} has shape {layout.shape}, which does not broadcast to the result's "
            f"{shape}; align its axes with the result's last ones"
        )


def _check_scalar(name: str, layout: Layout, operands: Operands, reading: Reading) -> None:
    _check_taken(name, layout.dtype, operands)
    if any(extent != 1 for extent in layout.shape):
        raise ValueError(f"{name} has shape {layout.shape}, but must be one number: shape ()")


def _check_factor(name: str, layout: Layout, operands: Operands, reading: Reading) -> None:
    is_scalar = all(extent == 1 for extent in layout.shape)
    (_check_scalar if is_scalar else _check_term)(name, layout, operands, reading)


def _check_peak(name: str, layout: Layout, operands: Operands, reading: Reading) -> None:
    _check_scalar(name, layout, operands, reading)
    if layout.dtype is not F32:
        raise TypeError(f"{name} is {layout.dtype}, but must be float32")


def _check_saved(name: str, aux: Layout, operands: Operands, reading: Reading) -> None:
    activation = reading.options.activation or reading.options.activation_grad
    gated = reading.options.gated
    masked = activation == "relu" and not gated
    shape = mask_shape(operands["out"].shape) if masked else operands["out"].shape
    needed = (
        f"{activation} needs a {'uint8 mask' if masked else 'floating array'} of shape {shape}; "
        f"blasplan.empty_aux(out, {activation!r}) makes one"
    )
    if gated:
        needed = f"a gate needs a floating array of shape {shape}, with both halves"
    if not (aux.dtype is U8 if masked else aux.dtype.kind == "float" and aux.dtype.bits > 8):
        raise TypeError(f"{name} is {aux.dtype}, but {needed}")
    if aux.shape != shape:
        raise ValueError(f"{name} has shape {aux.shape}, but {needed}")
    if masked and aux.strides[-1] != 1 and 0 not in shape:
        raise ValueError(f"the last axis of {name} is not contiguous, but {needed}")


def _check_sum(name: str, layout: Layout, operands: Operands, reading: Reading) -> None:
    a, b, out, role = operands["a"], operands["b"], operands["out"], ROLES[name]
    rows = a.oriented_shape[-2:-1]
    columns = b.oriented_shape[-1:] if len(b.shape) > 1 else ()
    batch = out.shape[: len(out.shape) - len(rows) - len(columns)]
    source, last = operands[str(role.summed)], rows if role.axes == "M" else columns
    if not source.is_plain:
        raise UnsupportedError(
            Refusal.QUANTIZED, f"{name} cannot sum a quantized array; dequantize it first"
        )
    cut = len(layout.shape) - len(last)
    if cut < 0 or layout.shape[cut:] != last or not _broadcasts(layout.shape[:cut], batch):
        raise ValueError(
            f"{name} has shape {layout.shape}, but needs {(*batch, *last)}; "
            "a batch axis may be 1 or left out, to sum over it"
        )
    if not holds(layout.dtype, source.dtype) or layout.dtype.bits < 16:
        raise TypeError(f"{name} is {layout.dtype}, which cannot hold a sum of {source.dtype}")


_CHECKS: dict[str, Callable[[str, Layout, Operands, Reading], None]] = {
    "term": _check_term,
    "scalar": _check_scalar,
    "factor": _check_factor,
    "peak": _check_peak,
    "saved": _check_saved,
    "sum": _check_sum,
}
