"""The blasplan calls of a forward and a backward pass, which eager mode and the operators share.

Whoever makes them has switched interception off.
"""

from typing import Any

import torch
from torch import Tensor

from blasplan.frontend import arguments
from blasplan.frontend import gradients as sweeps

from . import bypass, formulas, rows
from .dtypes import NAMES, result_dtype
from .memory import empty

product, gather_rows, add_rows = bypass.matmul, rows.gathered, rows.added


product_shape, needs_aux = arguments.product_shape, sweeps.needs_aux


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
