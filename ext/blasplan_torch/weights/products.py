"""Products with a quantized tensor, which read it packed. The compiler traces `linear`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import blasplan as bp
from blasplan.frontend import Oriented, calls

from .. import _private
from ..autograd import node, operators
from ..ops import launch
from ..tensors import operands
from ..tensors.dtypes import FLOATS, compute_for
from ..tensors.lazy import FUNCTIONS, OPERATORS, plain
from ..tensors.quantized import QuantizedTensor, is_rearranged, packed_of, stored_weight
from ..tensors.subclasses import BARE
from .copies import from_stored_order, to_stored_order

aten = torch.ops.aten
_is_traced = torch.compiler.is_dynamo_compiling


def operand(weight: QuantizedTensor, dtype: torch.dtype) -> Any:
    """The stored weight as the `b` of a layer."""
    if _is_traced():
        return Oriented("T", packed_of(weight, dtype, False))
    if (found := weight.operands.get(dtype)) is None:
        found = weight.operands[dtype] = Oriented("T", stored_weight(weight, dtype))
    return found


def _by_operator(x: Tensor, weight: QuantizedTensor, is_layer: bool, kwargs: dict[str, Any]) -> Any:
    """For a tensor that has no memory, or below autograd."""
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    a, b, kwargs = operands.autocast(x, packed_of(weight, x.dtype, is_layer), kwargs)
    return operators.matmul(a, b, kwargs, operands.needs_gradient(a, *kwargs.values()))


def _arranged(x: Tensor, weight: QuantizedTensor) -> Tensor:
    if x.shape[-1:] != (features := weight.shape[-1 - weight.form.is_transposed],):
        raise ValueError(f"the input has shape {tuple(x.shape)}, but needs {features} features")
    if weight.codes.ndim > 2 and weight.columns is not None:
        x = x.expand(*torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2]), -1, -1)
    return to_stored_order(x, weight.form.padding, weight.columns)


def _is_watched(x: Tensor, weight: QuantizedTensor, b: Any) -> bool:
    """Whether `bp.matmul` has more to do than autocast and autograd."""
    arrays = weight.codes, weight.scales, weight.global_scale, weight.zero_points
    return bool(
        _private.frame_evaluator()
        or _private.is_followed()
        or calls.is_hooked(x, b)
        or operands.needs_gradient(*arrays)
    )


def linear(x: Tensor, weight: QuantizedTensor, bias: Any, layer: Any = None, **kwargs: Any) -> Any:
    """`x` by the transpose of the upright weight, in the type of `x`."""
    if weight.columns is not None or weight.form.padding:
        x = _arranged(x, weight)
    if bias is not None:
        kwargs["bias"] = bias
    if compute := compute_for(x, layer):
        kwargs["compute"] = compute
    if type(x) not in BARE or x.is_meta:
        return _by_operator(x, weight, True, kwargs)
    b, is_cast = operand(weight, x.dtype), _private.is_any_autocast_enabled()
    needs_grad = operands.needs_gradient(x, bias)
    if not (is_cast or needs_grad) or _is_traced() or _is_watched(x, weight, b):
        return bp.matmul(x, b, **kwargs)
    # `bp.matmul` takes longer to come to this than the product takes to launch.
    call: Any = x, packed_of(weight, x.dtype, True), kwargs
    if is_cast:
        call = operands.autocast(*call)
    return node.matmul(*call) if needs_grad else launch(*call)


def _product(a: Any, b: Any, bias: Any = None, is_flipped: bool = False) -> Any:
    """`a @ b`, or `a @ b.mT`."""
    if type(b) is not QuantizedTensor:
        if type(a) is not QuantizedTensor or not isinstance(b, Tensor) or bias is not None:
            return NotImplemented
        y = _product(b if is_flipped or b.ndim < 2 else b.mT, a, None, True)
        return y if y is NotImplemented or b.ndim < 2 else y.mT.contiguous()
    if not isinstance(a, Tensor) or a.dtype not in FLOATS or a.ndim < 1 + (b.ndim > 2):
        return NotImplemented
    a, bias = plain(a), plain(bias)
    if is_flipped != b.is_transposed:
        return linear(a, b, bias)
    y = _by_operator(a, b, False, {"compute": compute_for(a)})
    y = from_stored_order(y, b.form.padding, b.columns).contiguous()
    return y if bias is None else y + bias.to(y.dtype)


def _is_frozen(*inputs: Any) -> bool:
    """A write of numbers that need a gradient gives even a quantized tensor one."""
    return not any(type(x) is QuantizedTensor and x.requires_grad for x in inputs)


def _linear(input: Any, weight: Any, bias: Any = None, **more: Any) -> Any:
    is_ours = not more and weight.ndim == 2 and _is_frozen(input, weight)
    return _product(input, weight, bias, True) if is_ours else NotImplemented


def _matmul(input: Any, other: Any, **more: Any) -> Any:
    return _product(input, other) if not more and _is_frozen(input, other) else NotImplemented


def _of_rank(rank: int) -> Any:
    def multiply(c: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
        if not (a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2]):
            return NotImplemented
        # Autograd has recorded this operator already.
        with torch.no_grad():
            if alpha == beta == 1 and type(b) is QuantizedTensor:
                return _product(a, b, c)
            y = _product(a, b)
        if y is NotImplemented or c is None:
            return y
        return y * alpha + plain(c).to(y.dtype) * beta if beta else y * alpha

    return multiply


def _grouped_mm(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """Rows in groups, each by its own matrix."""
    if type(b) is not QuantizedTensor or (a.ndim, b.ndim) != (2, 3) or is_rearranged(b):
        return NotImplemented
    if offs is None or bias is not None:
        return NotImplemented
    kwargs = {"offsets": offs, "out_dtype": out_dtype, "compute": compute_for(a)}
    return _by_operator(plain(a), b, b.is_transposed, kwargs)


_mm, _bmm = _of_rank(2), _of_rank(3)
FUNCTIONS[functional.linear] = _linear
FUNCTIONS.update(dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul))
OPERATORS[aten.addmm.default], OPERATORS[aten.mm.default] = _mm, lambda a, b: _mm(None, a, b)
OPERATORS[aten.baddbmm.default], OPERATORS[aten.bmm.default] = _bmm, lambda a, b: _bmm(None, a, b)
OPERATORS[_private.GROUPED_MM] = _grouped_mm
