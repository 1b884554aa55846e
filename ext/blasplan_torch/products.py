"""The blasplan calls of a forward and a backward pass, which eager mode and the operators share.

Whoever makes them has switched interception off.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.core.dtypes import F32
from blasplan.problem import result
from blasplan.problem.problem import Operand

from .dtypes import NAMES
from .memory import empty

product = bp.matmul


def result_shape(a: torch.Size, b: torch.Size) -> tuple[int, ...]:
    """The shape of `a @ b`, whose extents may be the compiler's symbols."""
    return result.result_shape(Operand(tuple(a), F32), Operand(tuple(b), F32))


_known_result_shape = functools.lru_cache(maxsize=256)(result_shape)


def needs_aux(activation: str | None) -> bool:
    """ReLU is differentiated from its result: torch's slope at 0 is 0, and the mask's is 1."""
    return activation not in (None, "relu")


def aux_dtype(result: torch.dtype) -> torch.dtype:
    return result if result.itemsize > 1 else torch.bfloat16


def new_aux(a: Any, b: Any, result: torch.dtype) -> Any:
    """As `bp.empty_aux`, but before the result exists."""
    return empty(a, _known_result_shape(a.shape, b.shape), NAMES[aux_dtype(result)])


@functools.lru_cache(maxsize=256)
def _no_terms(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Operands with K = 0 for a result of this shape. They hold no memory."""
    empty = functools.partial(torch.empty, dtype=dtype, device=device)
    return empty((*shape[:-1], 0)), empty((0, *shape[-1:]))


def activation_backward(grad: Tensor, aux: Tensor, activation: str) -> Tensor:
    """`grad` times the derivative at `aux`: a gradient epilogue on a product with no terms."""
    rows, columns = _no_terms(grad.shape, grad.dtype, grad.device)
    out: Tensor = bp.matmul(rows, columns, c=grad, activation_grad=activation, aux=aux)
    return out


def product_and_sum(
    a: Tensor, b: Tensor, summed: str, sum_shape: Sequence[int], **options: Any
) -> tuple[Tensor, Tensor]:
    """`a @ b`, and its "a_sum" or "b_sum": a weight's gradient and its bias's, in one call."""
    options[summed] = total = empty(a, tuple(sum_shape), NAMES[a.dtype])
    return bp.matmul(a, b, **options), total
