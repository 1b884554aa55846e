"""`matmul`, its plans and `experts`, as the compiler traces them."""

from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import arguments
from blasplan.frontend.arguments import INDICES, OPTIONS, PARTS, SCALARS, TERMS
from blasplan.frontend.experts import layer

from .. import _private, formulas, mixture, ops, policy
from ..autograd import operators, transforms
from ..tensors import operands
from ..tensors.dtypes import NAMES
from ..tensors.operands import PackedOperand, needs_gradient
from ..tensors.subclasses import BARE
from .tracing import is_numpy_scalar, needs_reading, outside_the_graph, resolved


def _is_as_planned(plan: bp.Plan, a: Any, b: Any, passed: dict[str, Any]) -> bool:
    """Strides are left out, because in a graph the compiler chooses them."""
    named = {**passed, "a": a, "b": b}
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    for name, (scheme, dtype) in arguments.planned_storage(plan).items():
        x = named[name]
        if not isinstance(x, PackedOperand) or NAMES[x.dtype] != dtype:
            return False
        if x.scheme != operands.text_of(scheme):
            return False
        parts = zip(PARTS, x.arrays, strict=True)
        tensors |= {name + part: array for part, array in parts if array is not None}
    for name, (shape, dtype) in plan.arrays.items():
        x = tensors.pop(name, None)
        if x is None or tuple(x.shape) != shape or NAMES[x.dtype] != dtype:
            return False
    options = [name for name in OPTIONS if passed.get(name) is not None]
    return not options and list(tensors) in ([], ["out"])


def traced_product(a: Any, b: Any, passed: dict[str, Any], plan: bp.Plan | None) -> Any:
    """The result, or None for a call that the operator cannot take, or that is a mistake."""
    (flag_a, left), (flag_b, right) = resolved(a), resolved(b)
    if left is None or right is None:
        return None
    kwargs, frozen = arguments.completed(passed, plan), operands.arrays_in(left, right)
    arrays = [*frozen, *[kwargs[name] for name in (*TERMS, *INDICES, "out") if name in kwargs]]
    arrays += [kwargs[name] for name in SCALARS if isinstance(kwargs.get(name), Tensor)]
    out, is_transformed = kwargs.pop("out", None), transforms.is_active()
    needs_grad = needs_gradient(left, right, *arrays)
    if (
        not all(isinstance(x, Tensor) and not needs_reading(type(x)) for x in arrays)
        or needs_gradient(*frozen)
        or arguments.without_gradient(kwargs)
        or "epilogue" in kwargs
        or (out is not None and (needs_grad or is_transformed))
        or (plan is not None and (flag_a, flag_b) != (plan.trans_a, plan.trans_b))
        or (plan is not None and not _is_as_planned(plan, left, right, passed))
    ):
        return None
    left = operands.oriented(flag_a, left) if isinstance(left, Tensor) else left
    right = operands.oriented(flag_b, right) if isinstance(right, Tensor) else right
    for name in SCALARS:
        if is_numpy_scalar(kwargs.get(name)):
            kwargs.update({name: torch.as_tensor(kwargs[name], device="cpu"), "by_value": True})
    if out is not None:
        kwargs = {"out_dtype": out.dtype, **kwargs}
    elif plan is None and _private.is_any_autocast_enabled():
        left, right, kwargs = operands.autocast(left, right, kwargs)
    if not ops.takes(left, right, kwargs):
        return None
    if is_transformed:
        is_differentiated = torch.is_grad_enabled() or _private.is_forward_mode()
        return operators.matmul(left, right, kwargs, is_differentiated)
    if plan is None and out is None and policy.leaves_to_compiler(left, right, kwargs):
        return formulas.product(left, right, kwargs)
    result = operators.matmul(left, right, kwargs, needs_grad)
    if out is None:
        return result
    return out.copy_(result) if (result.shape, result.dtype) == (out.shape, out.dtype) else None


def product(a: Any, b: Any, passed: dict[str, Any], plan: bp.Plan | None) -> Any:
    if torch.compiler.is_dynamo_compiling():  # else it gave this frame up, but not those below
        result = traced_product(a, b, passed, plan)
        if result is not None:
            return result
    return outside_the_graph(bp.matmul if plan is None else plan, (a, b), passed)


def experts(arrays: Any, options: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() and all(type(x) in BARE for x in arrays[3:]):
        return layer(mixture.MIXER, arrays, **options)
    return outside_the_graph(bp.experts, arrays, options)
