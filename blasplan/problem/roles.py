"""The table of a call's arrays. Checks, overlap, lowering, the hot path and torch read it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from ..core.dtypes import EXACT, I64, DType
from ..core.limits import MAX_EXTRAS, MAX_RESULTS
from .arguments import Options


class Need(NamedTuple):
    """Something without which an argument has no meaning."""

    words: str
    is_met: Callable[[Options, DType, set[str]], object]  # given the result's type, and the roles


class Role(NamedTuple):
    """One array argument. Its last axes are `axes` of the product, and any before are the batch.

    Its `form` says which shapes and types it may have:
    - "operand": as `matmul` says, plain or quantized;
    - "term": any shape that broadcasts to the result, in a type that the result can take;
    - "scalar": one element of such a type, or a Python number;
    - "factor": a scalar, or an array that is as a term;
    - "indices": one axis of int32 or int64;
    - "peak": one float32;
    - "saved": the result's shape in a floating type, or for ReLU its mask;
    - "sum": the operand `summed` added up along its other axis, in a type that can hold that.
    """

    form: Literal["operand", "term", "scalar", "factor", "indices", "peak", "saved", "sum"]
    axes: str = ""
    is_written: bool = False
    needs: Need | None = None
    summed: str | None = None
    is_trainable: bool = False  # a product with it has a gradient, though beta itself gets none


_C = Need("c", lambda options, dtype, given: "c" in given)
_FP8 = Need("an FP8 result", lambda options, dtype, given: dtype.is_fp8)
_BACKWARD = Need("activation_grad", lambda options, dtype, given: options.activation_grad)
_ACTIVATION = Need(
    "activation or activation_grad",
    lambda options, dtype, given: options.activation or options.activation_grad,
)

ROLES = {
    "a": Role("operand", "MK", is_trainable=True),
    "b": Role("operand", "KN", is_trainable=True),
    "out": Role("operand", "MN", True),
    "alpha": Role("factor", "MN", is_trainable=True),
    "beta": Role("scalar", needs=_C, is_trainable=True),
    "out_scale": Role("scalar", needs=_FP8),
    "c": Role("term", "MN", is_trainable=True),
    "bias": Role("term", "MN", is_trainable=True),
    "aux": Role("saved", "MN", True, _ACTIVATION),
    "amax": Role("peak", "", True, _FP8),
    "bias_grad": Role("sum", "N", True, _BACKWARD, "out"),
    "a_sum": Role("sum", "M", True, summed="a"),
    "b_sum": Role("sum", "N", True, summed="b"),
    "offsets": Role("indices"),
    "a_index": Role("indices", "M"),
}

OPERANDS, SCALARS, SUMS, INDICES = (
    tuple(name for name, role in ROLES.items() if role.form in forms)
    for forms in (["operand"], ["factor", "scalar"], ["sum"], ["indices"])
)
# Every array of a call has a slot, by which steps name it. A quantized operand fills up to
# four: its own with the values, and one for each other part. Where a gate's second half lies
# apart, "up" and "bias_up" have that of b and of the bias; only extensions can give those.
PARTS = "", "_scales", "_global", "_zeros"
_OWNERS = {f"{name}{part}": name for part in PARTS for name in (*OPERANDS, "up")}
# The arrays of an epilogue function come last. It has no "out", and `NULL` is always at address 0.
EXTRAS = tuple(f"epilogue_args[{i}]" for i in range(MAX_EXTRAS))
RESULTS = tuple(f"out[{i}]" for i in range(MAX_RESULTS))
NULL = "null"
FUNCTION_SLOTS = *EXTRAS, *RESULTS, NULL
SLOTS = (*_OWNERS | ROLES, "bias_up", *FUNCTION_SLOTS)
EXACT_TYPES = dict.fromkeys(INDICES, (I64,)) | dict.fromkeys(FUNCTION_SLOTS, EXACT)

_WRITTEN = {name for name, role in ROLES.items() if role.is_written} | {*RESULTS}
_FORWARD = frozenset(slot for slot in SLOTS if _OWNERS.get(slot, slot) in _WRITTEN)
_BACKWARDS = _FORWARD - {name for name, role in ROLES.items() if role.form == "saved"}

# An einsum takes these of a product's arguments. Its operands go in the other slots that are read.
UPDATE = "alpha", "beta", "c"
EINSUM_SLOTS = tuple(slot for slot in SLOTS if slot not in (*_FORWARD, *UPDATE, *FUNCTION_SLOTS))


def written_slots(options: Options) -> frozenset[str]:
    """What a forward product saves, a backward one reads."""
    return _BACKWARDS if options.activation_grad else _FORWARD
