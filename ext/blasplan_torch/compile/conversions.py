"""`quantize` and `dequantize`, as the compiler traces them."""

from typing import Any

import torch

import blasplan as bp
from blasplan.frontend import constant, unchecked

from .. import _private, conversions
from ..autograd import transforms
from ..tensors import operands
from ..tensors.dtypes import FLOATS, NAMES
from ..tensors.operands import needs_gradient
from ..tensors.quantized import QuantizedTensor
from ..tensors.subclasses import BARE
from .tracing import is_quantized, outside_the_graph


@constant
def _is_writable(scheme: str) -> bool:
    try:
        operands.scheme_of(scheme).require_writable()
    except bp.UnsupportedError:
        return False
    return True


def _may_convert(*arrays: Any) -> bool:
    """Or else the eager call refuses to lose a derivative, or reads a subclass."""
    is_transformed = transforms.is_active() or _private.is_forward_mode()
    return not (is_transformed or any(type(x) not in BARE or needs_gradient(x) for x in arrays))


def _quantized(x: Any, scheme: Any) -> Any:
    """The result, or None for a call that the operator cannot take, or that is a mistake."""
    if not (_may_convert(x) and x.dtype in FLOATS and isinstance(scheme, bp.QuantScheme)):
        return None
    if not _is_writable(text := operands.text_of(scheme)):
        return None
    scheme.values_shape(tuple(x.shape))  # which raises if its blocks do not fit
    values, scales, *overall = conversions.quantize(x.detach(), text)
    arrays = values, scales, overall[0] if overall else None, None
    return unchecked(arrays, scheme, NAMES[x.dtype], tuple(x.shape))


def _dequantized(q: Any) -> Any:
    if isinstance(q, QuantizedTensor):
        return q.dequantize()
    if not is_quantized(type(q)):
        return None
    x = operands.packed(bp.Quantized.to(q), "N")
    if not _may_convert(*operands.arrays_in(x)):
        return None
    arrays = [None if array is None else array.detach() for array in x.arrays]
    return conversions.dequantize(arrays, x.scheme, x.dtype)


def conversion(x: Any, *scheme: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        result = _quantized(x, *scheme) if scheme else _dequantized(x)
        if result is not None:
            return result
    return outside_the_graph(bp.quantize if scheme else bp.dequantize, (x, *scheme), {})
