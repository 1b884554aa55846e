"""A call with an epilogue function, as the compiler traces it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from blasplan.frontend.functions import CONTAINERS, Traced

from .. import _private, ops
from ..epilogues import operators
from ..tensors.dtypes import BY_NAME
from ..tensors.operands import Operand
from . import capturing
from .tracing import is_numpy_scalar

torch.compiler.allow_in_graph(operators.transformed)


def _one(like: Operand, dtype: str) -> Tensor:
    """A number times this reaches the device as the argument of a kernel, and not by a copy."""
    return torch.ones((), dtype=BY_NAME[dtype], device=like.device)


def _marked(a: Operand, b: Operand, kwargs: dict[str, Any], function: Any, extras: Any) -> Any:
    """The name of the results' container and the mark's `extras`, or None."""
    inputs = ops.in_order(ops.named_inputs(a, b, kwargs, False))
    if isinstance(function, Traced):
        nodes, results, container, arity = function.function
        planned = nodes, results, container, arity, function.numbers, function.fixed
        capturing.mark(inputs, extras, (), None, planned)
        return container, extras
    tensors = [x for x in extras if isinstance(x, Tensor)]
    stand_ins = capturing.stand_ins(inputs, tensors, a.device)
    z, others = stand_ins[0], list(stand_ins[1:])
    with _private.without_functions():  # `enabled` must not take the function's own products
        results = function(z, *[others.pop(0) if isinstance(x, Tensor) else x for x in extras])
    is_one = not isinstance(results, (tuple, list))
    each = [results] if is_one else list(results)
    if not all(isinstance(x, (Tensor, np.ndarray)) for x in each):
        return None
    capturing.mark(inputs, tensors, stand_ins, each, None)
    return "array" if is_one else "extremes" if hasattr(results, "indices") else "tuple", tensors


def _call(a: Operand, b: Operand, kwargs: dict[str, Any], out: Any) -> Any:
    kwargs = dict(kwargs)
    function, extras = kwargs.pop("epilogue"), kwargs.pop("epilogue_args", ())
    extras = [_one(a, "bool") * torch.as_tensor(x) if is_numpy_scalar(x) else x for x in extras]
    if not (marked := _marked(a, b, kwargs, function, extras)):
        return None
    (container, given), (text, sources, count, whole) = marked, capturing.captured()
    arrays = [_one(a, x) * 1 if isinstance(x, str) else given[x] for x in sources]
    capturing.finish()
    outs = None if out is None else list(out) if isinstance(out, (tuple, list)) else [out]
    if not text or (outs is not None and len(outs) != count):
        return None
    if outs is not None and whole >= 0:
        kwargs = {"out_dtype": outs[whole].dtype, **kwargs}
    results = operators.multiply(a, b, kwargs, text, arrays, True)[:count]
    if outs is None:
        return CONTAINERS[container](list(results))
    if any((x.shape, x.dtype) != (y.shape, y.dtype) for x, y in zip(outs, results, strict=True)):
        return None
    for x, y in zip(outs, results, strict=True):
        x.copy_(y)
    return out


def traced_call(a: Operand, b: Operand, kwargs: dict[str, Any], out: Any) -> Any:
    """The result, or None for a call that the operator cannot take, or that is a mistake.

    The compiler cannot resume inside a `try`. So if the graph breaks in the user's function, it
    gives this frame up, and no function is ever captured in part.
    """
    try:
        return _call(a, b, kwargs, out) if torch.compiler.is_dynamo_compiling() else None
    except (TypeError, ValueError):
        return None
