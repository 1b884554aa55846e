"""The operator `blasplan::irregular_matmul`, for ragged, gathered, gated and batch-invariant
products, and for those with axes in their alpha.

It takes the inputs of `blasplan::quantized_matmul`, and then those named in `IRREGULAR`.
"""

from typing import Any

import torch
from torch import Tensor

from blasplan.frontend.arguments import INDICES, result_shape

from . import bypass, ops, packed_ops, products
from .arguments import FLAGS, IRREGULAR, OPTIONS, SCALARS
from .packed import Operand

_MORE = [f"Tensor? {name}" for name in INDICES] + [f"bool {name}" for name in FLAGS]
# From `by_value` on, what stands for the inputs that the other two operators lack.
_DEFAULTS = (False, *packed_ops.PLAIN * 2, *[None] * len(INDICES), *[False] * len(FLAGS))
_COUNT = ops.INPUTS.count(",") + len(_DEFAULTS)


def call_of(inputs: tuple[Any, ...]) -> tuple[Operand, Operand, dict[str, Any], bool]:
    """The operands, the keywords of `bp.matmul` with `by_value`, and whether to keep aux.

    The inputs are those of any of the three operators.
    """
    inputs += _DEFAULTS[len(_DEFAULTS) + len(inputs) - _COUNT :]
    cut = len(inputs) - len(IRREGULAR)
    a, b, c, bias, alpha_array, beta_array, alpha, beta, keep_aux, *rest = packed_ops.gathered(
        inputs[:cut]
    )
    names, values = (*OPTIONS, "by_value", *IRREGULAR), (*rest, *inputs[cut:])
    given = dict(zip(names, values, strict=True), c=c, bias=bias)
    given["alpha"] = alpha if alpha_array is None else alpha_array
    given["beta"] = beta if beta_array is None else beta_array
    return a, b, given, keep_aux


def read_scalars(given: dict[str, Any]) -> None:
    """Put the number in place of each array that holds one on the host, as `by_value` asks."""
    for name in SCALARS:
        if isinstance(x := given.get(name), Tensor) and x.ndim == 0:
            given[name] = ops.scalar(x, None, True)


@torch.library.custom_op(
    "blasplan::irregular_matmul",
    mutates_args=(),
    schema=f"({packed_ops.INPUTS}, {', '.join(_MORE)}) -> (Tensor, Tensor)",
)
def irregular_matmul(*inputs: Any) -> tuple[Tensor, Tensor]:
    a, b, given, keep_aux = call_of(inputs)
    if given.pop("by_value"):
        read_scalars(given)
    has_aux = keep_aux and products.needs_aux(given["activation"], given["gated"])
    aux = products.new_aux(a, b, given) if has_aux else None
    return bypass.matmul(a, b, aux=aux, **given), a.new_empty(0) if aux is None else aux


def result_shapes(a: Operand, b: Operand, given: dict[str, Any], keep_aux: bool) -> tuple[Any, Any]:
    """Those of the result, and of aux or else None."""
    shape, is_gated = products.product_shape(a.shape, b.shape, given), given["gated"]
    has_aux = keep_aux and products.needs_aux(given["activation"], is_gated)
    return result_shape(a.shape, b.shape, given), shape if has_aux else None


def new_results(like: Operand, dtype: torch.dtype, shape: Any, aux: Any) -> tuple[Tensor, Tensor]:
    out = like.new_empty(shape, dtype=dtype)
    if aux is None:
        return out, like.new_empty(0)
    return out, like.new_empty(aux, dtype=products.aux_dtype(dtype))


@irregular_matmul.register_fake
def _(*inputs: Any) -> tuple[Tensor, Tensor]:
    a, b, given, keep_aux = call_of(inputs)
    return new_results(a, given["out_dtype"], *result_shapes(a, b, given, keep_aux))


def inputs_of(a: Operand, b: Operand, given: dict[str, Any], keep_aux: bool) -> tuple[Any, ...]:
    more = [given.get(name) for name in INDICES] + [bool(given.get(name)) for name in FLAGS]
    return *packed_ops.inputs_of(a, b, given, keep_aux), *more


def call_matmul(a: Operand, b: Operand, given: dict[str, Any], keep_aux: bool) -> Tensor:
    out: Tensor = irregular_matmul(*inputs_of(a, b, given, keep_aux))[0]
    return out
