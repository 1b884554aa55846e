"""The blasplan calls of a forward and a backward pass, which eager mode and the operators share.

Whoever makes them has switched interception off.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blasplan.arrays import backward as sweeps
from blasplan.core.dtypes import F32
from blasplan.problem import irregular
from blasplan.problem.problem import Operand
from blasplan.problem.roles import INDICES

from . import bypass, formulas, rows
from .dtypes import NAMES, result_dtype
from .memory import empty

product, gather_rows, add_rows = bypass.matmul, rows.gathered, rows.added


def product_shape(a: Sequence[int], b: Sequence[int], given: dict[str, Any]) -> tuple[int, ...]:
    """Of `a @ b` ahead of any gate. Its extents may be the compiler's symbols."""
    lengths = [None if (x := given.get(name)) is None else x.numel() for name in INDICES]
    return irregular.product_shape(Operand(tuple(a), F32), Operand(tuple(b), F32), *lengths)


def needs_aux(activation: str | None, gated: bool | None = False) -> bool:
    """ReLU is differentiated from its result: torch's slope at 0 is 0, and the mask's is 1."""
    return activation is not None and (activation != "relu" or bool(gated))


def aux_dtype(result: torch.dtype) -> torch.dtype:
    return result if result.itemsize > 1 else torch.bfloat16


def new_aux(a: Any, b: Any, given: dict[str, Any]) -> Any:
    """As `bp.empty_aux`, but before the result exists."""
    dtype = aux_dtype(result_dtype(a.dtype, b.dtype, given.get("out_dtype")))
    return empty(a, product_shape(a.shape, b.shape, given), NAMES[dtype])


def before_activation(grad: Tensor, z: Tensor, activation: str, gated: bool) -> Any:
    """As `formulas.before_activation`, in one sweep."""
    if gated:
        return sweeps.before_gate(grad, z, activation)
    return formulas.before_activation(grad, z, activation, False)
