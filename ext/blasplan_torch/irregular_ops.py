"""The operator `blasplan::irregular_matmul`, for ragged, gathered, gated and batch-invariant
products, and for those with axes in their alpha.

It takes the inputs of `blasplan::quantized_matmul`, and then those named in `IRREGULAR`.
"""

from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.core.dtypes import F32
from blasplan.problem import problem
from blasplan.problem.irregular import gated_shape, product_shape
from blasplan.problem.roles import INDICES

from . import ops, packed_ops, products
from .arguments import FLAGS, IRREGULAR, OPTIONS, SCALARS
from .bypass import bypass
from .dtypes import NAMES, result_dtype
from .memory import empty
from .packed import Operand

_MORE = [f"Tensor? {name}" for name in INDICES] + [f"bool {name}" for name in FLAGS]


def call_of(inputs: tuple[Any, ...]) -> tuple[Operand, Operand, dict[str, Any], bool]:
    """The operands, the keywords of `bp.matmul` with `by_value`, and whether to keep aux."""
    cut = len(inputs) - len(IRREGULAR)
    a, b, c, bias, alpha_array, beta_array, alpha, beta, keep_aux, *rest = packed_ops.gathered(
        inputs[:cut]
    )
    names, values = (*OPTIONS, "by_value", *IRREGULAR), (*rest, *inputs[cut:])
    given = dict(zip(names, values, strict=True), c=c, bias=bias)
    given["alpha"] = alpha if alpha_array is None else alpha_array
    given["beta"] = beta if beta_array is None else beta_array
    return a, b, given, keep_aux


def needs_aux(given: dict[str, Any]) -> bool:
    activation = given.get("activation")
    return products.needs_aux(activation) or bool(activation and given.get("gated"))


def _shape(a: Operand, b: Operand, given: dict[str, Any]) -> tuple[int, ...]:
    """Ahead of any gate. Its extents may be the compiler's symbols."""
    lengths = [None if (x := given.get(name)) is None else x.numel() for name in INDICES]
    left, right = (problem.Operand(tuple(x.shape), F32) for x in (a, b))
    return product_shape(left, right, *lengths)


def new_aux(a: Operand, b: Operand, given: dict[str, Any]) -> Any:
    dtype = products.aux_dtype(result_dtype(a.dtype, b.dtype, given.get("out_dtype")))
    return empty(a, _shape(a, b, given), NAMES[dtype])  # type: ignore[arg-type]


@torch.library.custom_op(
    "blasplan::irregular_matmul",
    mutates_args=(),
    schema=f"({packed_ops.INPUTS}, {', '.join(_MORE)}) -> (Tensor, Tensor)",
)
def irregular_matmul(*inputs: Any) -> tuple[Tensor, Tensor]:
    a, b, given, keep_aux = call_of(inputs)
    by_value = given.pop("by_value")
    for name in SCALARS:
        if isinstance(x := given[name], Tensor) and x.ndim == 0:
            given[name] = ops.scalar(x, None, by_value)
    aux = new_aux(a, b, given) if keep_aux and needs_aux(given) else None
    return bypass(bp.matmul, a, b, aux=aux, **given), a.new_empty(0) if aux is None else aux


@irregular_matmul.register_fake
def _(*inputs: Any) -> tuple[Tensor, Tensor]:
    a, b, given, keep_aux = call_of(inputs)
    shape, dtype = _shape(a, b, given), given["out_dtype"]
    out = a.new_empty(gated_shape(shape, tuple(b.shape)) if given["gated"] else shape, dtype=dtype)
    if keep_aux and needs_aux(given):
        return out, a.new_empty(shape, dtype=products.aux_dtype(dtype))
    return out, a.new_empty(0)


def call_matmul(a: Operand, b: Operand, given: dict[str, Any], keep_aux: bool) -> Tensor:
    more = [given.get(name) for name in INDICES] + [bool(given.get(name)) for name in FLAGS]
    out: Tensor = irregular_matmul(*packed_ops.inputs_of(a, b, given, keep_aux), *more)[0]
    return out


def product(a: Operand, b: Operand, **options: Any) -> Tensor:
    return call_matmul(a, b, options, False)


activation_backward = ops.activation_backward
