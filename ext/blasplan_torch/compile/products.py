"""`matmul`, its plans and `experts`, as the compiler traces them."""

from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import arguments
from blasplan.frontend.arguments import INDICES, OPTIONS, PARTS, SCALARS, TERMS
from blasplan.frontend.experts import layer
from blasplan.frontend.functions import EXTRAS, RESULTS

from .. import _private, formulas, mixture, ops, policy
from ..autograd import operators, transforms
from ..tensors import operands
from ..tensors.dtypes import NAMES
from ..tensors.operands import PackedOperand, needs_gradient
from ..tensors.subclasses import BARE
from .epilogues import traced_call
from .tracing import is_numpy_scalar, needs_reading, outside_the_graph, resolved


def _other_arrays(kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """`out`, and what is no number among `epilogue_args`, by slot. None if they are malformed."""
    out, extras = kwargs.get("out"), kwargs.get("epilogue_args") or ()
    if "epilogue" not in kwargs:
        return None if extras else {} if out is None else {"out": out}
    outs = out if isinstance(out, (tuple, list)) else [] if out is None else [out]
    if (
        not isinstance(extras, (tuple, list))
        or len(extras) > len(EXTRAS)
        or len(outs) > len(RESULTS)
    ):
        return None
    named = [*zip(RESULTS, outs, strict=False)]
    named += [x for x in zip(EXTRAS, extras, strict=False) if not _is_number(x[1])]
    return dict(named)


def _is_number(x: Any) -> bool:
    return x is None or isinstance(x, (int, float, complex)) or is_numpy_scalar(x)


def _is_as_planned(plan: bp.Plan, a: Any, b: Any, passed: dict[str, Any]) -> bool:
    """Strides are left out, because in a graph the compiler chooses them."""
    named = {**passed, "a": a, "b": b}
    if "epilogue" in plan.options:
        named.pop("out", None)
        named |= _other_arrays({**passed, "epilogue": plan}) or {}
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
    options = [name for name in (*OPTIONS, "epilogue") if passed.get(name) is not None]
    return not options and all(name in ("out", *RESULTS) for name in tensors)


def traced_product(a: Any, b: Any, passed: dict[str, Any], plan: bp.Plan | None) -> Any:
    """The result, or None for a call that the operator cannot take, or that is a mistake."""
    (flag_a, left), (flag_b, right) = resolved(a), resolved(b)
    if left is None or right is None:
        return None
    kwargs, frozen = arguments.completed(passed, plan), operands.arrays_in(left, right)
    arrays = [*frozen, *[kwargs[name] for name in (*TERMS, *INDICES) if name in kwargs]]
    if (others := _other_arrays(kwargs)) is None:
        return None
    arrays += others.values()
    arrays += [kwargs[name] for name in SCALARS if isinstance(kwargs.get(name), Tensor)]
    out, is_transformed = kwargs.pop("out", None), transforms.is_active()
    needs_grad = needs_gradient(left, right, *arrays)
    if (
        not all(isinstance(x, Tensor) and not needs_reading(type(x)) for x in arrays)
        or needs_gradient(*frozen)
        or arguments.without_gradient(kwargs)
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
    if out is not None and "epilogue" not in kwargs:
        kwargs = {"out_dtype": out.dtype, **kwargs}
    elif out is None and plan is None and _private.is_any_autocast_enabled():
        left, right, kwargs = operands.autocast(left, right, kwargs)
    if not ops.takes(left, right, kwargs):
        return None
    if "epilogue" in kwargs:
        return traced_call(left, right, kwargs, out)
    if is_transformed:
        is_differentiated = torch.is_grad_enabled() or _private.is_forward_mode()
        return operators.matmul(left, right, kwargs, is_differentiated)
    if plan is None and out is None and policy.leaves_to_compiler(left, right, kwargs):
        return formulas.product(left, right, kwargs)
    policy.request_fusion(right.device, False)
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
