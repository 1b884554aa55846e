"""What all calls that `torch.compile` traces share. Importing this imports the compiler."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import arguments, constant
from blasplan.frontend.arguments import OPTIONS

from .. import _private, mixture
from ..autograd import operators
from ..tensors import operands
from ..tensors.operands import PackedOperand
from ..tensors.quantized import QuantizedTensor, is_rearranged, packed_of
from ..tensors.subclasses import is_ordinary
from . import inductor

torch.compiler.allow_in_graph(operators.transformed)
torch.compiler.allow_in_graph(mixture.transformed_sum)
_private.decompose_in_inductor(torch.ops.blasplan.matmul.default, inductor.as_launch)


class _Unwrappers:
    """The compiler cannot trace `singledispatch`, but can trace a function that it finds here."""


@constant
def _find_unwrapper(cls: type) -> str:
    name = f"for_{id(cls)}"
    setattr(_Unwrappers, name, staticmethod(bp.unwrap_op.dispatch(cls)))
    return name


@constant
def _has_own_hook(cls: type) -> bool:
    return bp.apply_operand.dispatch(cls) is not bp.apply_operand.default


def unwrap(x: Any) -> Any:
    if _has_own_hook(type(x)):  # which must run on every call, so this is no tensor to trace
        return "N", x
    return getattr(_Unwrappers, _find_unwrapper(type(x)))(x)


@constant
def needs_reading(cls: type) -> bool:
    """Whether the operator might miss a subclass's meaning. A wrapper cannot help but apply it."""
    if any(hook.dispatch(cls) is not hook.default for hook in (bp.stored, bp.apply_operand)):
        return True
    return not (is_ordinary(cls) or hasattr(cls, "__tensor_flatten__"))


@constant
def is_quantized(cls: type) -> bool:
    """Or a subclass that is stored in the same way."""
    is_alike = bp.stored.dispatch(cls) is bp.stored.dispatch(bp.Quantized)
    return is_alike and not _has_own_hook(cls)


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="only a product of tensors or Quantized with c, bias, alpha, beta, offsets, a_index, "
    "a plain out and a valid epilogue function is an operator, and a plan's must be as planned"
)
def outside_the_graph(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    # A NumPy scalar that has been through a graph comes out of it as an array.
    names = *arguments.NUMBERS, *OPTIONS
    numbers = {name: x[()] for name, x in kwargs.items() if name in names and is_numpy_scalar(x)}
    return function(*args, **kwargs | numbers)


def is_numpy_scalar(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim == 0


def resolved(x: Any) -> tuple[str, Any]:
    """An operand's flag, and its parent as a tensor or a `PackedOperand`, or else None."""
    flag, parent = operands.peel(x, unwrap)
    if isinstance(parent, QuantizedTensor):
        if is_rearranged(parent):
            return flag, parent.dequantize()
        return flag, packed_of(parent, parent.dtype, flag in "TC")
    if type(parent) is PackedOperand:
        return flag, parent.mH if flag in "TC" else parent
    if is_quantized(type(parent)):  # without what a subclass overrides, which `stored` ignores too
        return flag, operands.packed(bp.Quantized.to(parent), flag)
    is_plain = isinstance(parent, Tensor) and not needs_reading(type(parent))
    return flag, parent if is_plain else None
