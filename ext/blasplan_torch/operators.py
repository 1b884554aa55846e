"""The three product operators as one: which takes a call, its gradient, and its arithmetic.

The compiler traces `call_matmul`.
"""

import functools
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from . import gradients, irregular_ops, native, ops, packed_ops, products, rows
from .arguments import is_irregular
from .packed import Operand

PRODUCTS = ops.matmul, packed_ops.quantized_matmul, irregular_ops.irregular_matmul
gather_rows, add_rows = rows.gather_rows, rows.add_rows


def call_matmul(a: Operand, b: Operand, given: dict[str, Any], keep_aux: bool) -> Tensor:
    if is_irregular(given):
        return irregular_ops.call_matmul(a, b, given, keep_aux)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return ops.call_matmul(a, b, given, keep_aux)
    return packed_ops.call_matmul(a, b, given, keep_aux)


def product(a: Operand, b: Operand, **options: Any) -> Tensor:
    """One of a backward pass."""
    given = {name: value for name, value in options.items() if value is not None}
    if torch.compiler.is_compiling() and native.suits_compiler(a, b, given):
        return native.product(a, b, given)
    return call_matmul(a, b, given, False)


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, given, keep_aux = irregular_ops.call_of(inputs)
    has_aux = keep_aux and products.needs_aux(given["activation"], given["gated"])
    if not has_aux:
        ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    gradients.save(ctx, a, b, output[has_aux] if keep_aux and given["activation"] else None, given)


def backward(calls: ModuleType, ctx: Any, *grads: Any) -> gradients.Gradients:
    needs = ctx.needs_input_grad
    if any(needs[6:]) or any(needs[i] and f"{x}.values" in ctx.kept for i, x in enumerate("ab")):
        gradients.refuse_packed()
    found = gradients.backward(ctx.kept, ctx.saved_tensors, needs, grads, calls)
    return found + (None,) * (len(needs) - len(found))


def operations(a: Sequence[int], b: Sequence[int], given: dict[str, Any]) -> int:
    """A multiplication and an addition for each term, as torch counts. Groups share their terms."""
    shape = products.product_shape(a, b, given)
    is_split = given.get("offsets") is not None and len(shape) == 3
    return 2 * math.prod(shape[is_split:]) * a[-1]


def _count(*inputs: Any, out_val: Any = None) -> int:
    a, b, given, _ = irregular_ops.call_of(inputs)
    return operations(a.shape, b.shape, given)


@torch.library.custom_op("blasplan::count", mutates_args=())
def count(like: Tensor, operations: int) -> None:
    """Tells a mode of a product that no operator can take."""


count.register_fake(lambda like, operations: None)

for _operator in PRODUCTS:
    _operator.register_autograd(
        functools.partial(backward, sys.modules[__name__]), setup_context=save
    )
_FORMULAS: dict[str, Any] = {
    **dict.fromkeys(("matmul", "quantized_matmul", "irregular_matmul"), _count),
    "count": lambda like, operations, out_val=None: operations,
}
for _name, _formula in _FORMULAS.items():
    register_flop_formula(getattr(torch.ops.blasplan, _name), get_raw=True)(_formula)
