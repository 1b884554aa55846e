"""What `offsets`, `a_index`, `gated` and `batch_invariant` ask of a call, and do to its shape."""

from ..core.dtypes import I32, I64
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_GROUPS
from ..core.views import Layout, Shape
from .problem import Operand, Reading
from .result import result_shape
from .roles import PARTS, SUMS

# The axis along which the groups lie, by the ranks of a and b.
_RAGGED_AXES = {(2, 3): "M", (3, 2): "N", (2, 2): "K"}


def ragged_axis(a: Shape, b: Shape) -> str:
    if (len(a), len(b)) not in _RAGGED_AXES:
        raise ValueError(
            f"a has shape {a} and b has shape {b}, but with offsets they must be (T, K) and "
            "(G, K, N), or (G, M, K) and (K, T), or (M, T) and (T, N)"
        )
    return _RAGGED_AXES[len(a), len(b)]


def length_of(name: str, layout: Layout | None) -> int | None:
    """Of `offsets` or `a_index`, if the call has that."""
    if layout is None:
        return None
    if layout.dtype not in (I32, I64):
        raise TypeError(f"{name} is {layout.dtype}, but must be int32 or int64")
    if len(layout.shape) != 1:
        raise ValueError(f"{name} has shape {layout.shape}, but must have one axis")
    return layout.shape[0]


def product_shape(a: Operand, b: Operand, groups: int | None, rows: int | None) -> Shape:
    """Ahead of any gate, for `offsets` and an `a_index` of these lengths."""
    if rows is not None:
        if len(a.shape) != 2:
            raise ValueError(f"a has shape {a.oriented_shape}, but with a_index must be a matrix")
        a = Operand((rows, a.oriented_shape[1]), a.dtype)
    if groups is None:
        return result_shape(a, b)
    axis = ragged_axis(a.oriented_shape, b.oriented_shape)
    *batch, m, n = result_shape(a, b)
    if batch and batch[0] != groups:
        raise ValueError(
            f"offsets has {groups} ends, but {'b' if axis == 'M' else 'a'} has {batch[0]} "
            "matrices; give one running end for each, without a leading 0"
        )
    if groups > MAX_GROUPS:
        raise UnsupportedError(
            Refusal.LIMIT, f"offsets has {groups} groups, and the limit is {MAX_GROUPS}; split them"
        )
    return (groups, m, n) if axis == "K" else (m, n)


def gated_shape(product: Shape, b: Shape) -> Shape:
    columns = product[-1] if len(b) > 1 else 1
    if columns % 2:
        raise ValueError(f"gated needs an even number of columns, but b has {columns}")
    return (*product[:-1], columns // 2)


def check_halves(reading: Reading) -> None:
    """Where those of a gate lie apart, they must differ only in their addresses."""
    layouts = {name: x._replace(align=0) for name, x in reading.arrays.items()}
    pairs = [("bias", "bias_up"), *[(f"b{part}", f"up{part}") for part in PARTS]]
    is_alike = all(layouts.get(first) == layouts.get(second) for first, second in pairs)
    if not is_alike or reading.storage.get("b") != reading.storage.get("up"):
        raise UnsupportedError(Refusal.SHAPE, "gate and up have unlike shapes, types or strides")
    if len(layouts["b"].shape) < 2:
        raise UnsupportedError(Refusal.SHAPE, "gate and up must be matrices")


def check_irregular(reading: Reading, a: Operand, b: Operand, out: Operand) -> None:
    """Refuse the few things that do not go with these arguments."""
    arrays, options = reading.arrays, reading.options
    for index, sums in ("offsets", SUMS), ("a_index", ("a_sum",)):
        if index in arrays and (found := [name for name in sums if name in arrays]):
            raise UnsupportedError(
                Refusal.EPILOGUE, f"{found[0]} does not go with {index}; sum in a call of its own"
            )
    if not options.batch_invariant:
        return
    if out.dtype.kind == "complex":
        raise UnsupportedError(Refusal.DTYPE, f"a {out.dtype} result cannot be batch_invariant")
    if (scheme := out.scheme) and (not scheme.block or scheme.block[0] != 1 or scheme.global_scale):
        raise UnsupportedError(
            Refusal.QUANTIZED,
            f"rows of out share the scales of {scheme}, so they cannot be batch_invariant",
        )
