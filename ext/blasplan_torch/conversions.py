"""`bp.quantize` and `bp.dequantize` as operators. A scheme comes as its `text_of`."""

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend.routines import arrays_for

from .tensors.dtypes import BY_NAME
from .tensors.operands import PackedOperand, scheme_of


@torch.library.custom_op("blasplan::quantize", mutates_args=())
def quantize(x: Tensor, scheme: str) -> list[Tensor]:
    """The values, the scales, and the global scale if there is one."""
    q = bp.quantize(x, scheme_of(scheme))
    return [array for array in (q.values, q.scales, q.global_scale) if array is not None]


@quantize.register_fake
def _(x: Tensor, scheme: str) -> list[Tensor]:
    arrays = arrays_for.__wrapped__(scheme_of(scheme), tuple(x.shape))  # symbols have no hash
    return [x.new_empty(shape, dtype=BY_NAME[dtype]) for shape, dtype in arrays]


@torch.library.custom_op("blasplan::dequantize", mutates_args=())
def dequantize(arrays: list[Tensor | None], scheme: str, dtype: torch.dtype) -> Tensor:
    plain: Tensor = bp.dequantize(PackedOperand(arrays, scheme, dtype, False))
    return plain


@dequantize.register_fake
def _(arrays: list[Tensor], scheme: str, dtype: torch.dtype) -> Tensor:
    return arrays[0].new_empty(PackedOperand(arrays, scheme, dtype, False).shape, dtype=dtype)
