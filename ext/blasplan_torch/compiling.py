"""What `torch.compile` traces in place of a blasplan call. Importing this imports the compiler."""

from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from .activations import registered_name
from .arguments import (
    OPTIONS,
    autocast,
    autocasts,
    completed,
    needs_gradient,
    obstacles,
    oriented,
    peel,
)
from .ops import call_matmul

torch.compiler.assume_constant_result(registered_name)  # it plans, which cannot be traced


class _Unwrappers:
    """The compiler cannot trace `singledispatch`, but can trace a function that it finds here."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_unwrapper(cls: type) -> str:
    name = f"for_{id(cls)}"
    setattr(_Unwrappers, name, staticmethod(bp.unwrap_op.dispatch(cls)))
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_own_hook(cls: type) -> bool:
    return bp.apply_operand.dispatch(cls) is not bp.apply_operand.default


def _unwrap(x: Any) -> Any:
    if _has_own_hook(type(x)):  # which must run on every call, so this is no tensor to trace
        return "N", x
    return getattr(_Unwrappers, _find_unwrapper(type(x)))(x)


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="blasplan's operator takes plain tensors with c, bias, alpha, beta and out, "
    "and a plan's must be as planned"
)
def _outside_the_graph(a: Any, b: Any, arguments: dict[str, Any], plan: bp.Plan | None) -> Any:
    return bp.matmul(a, b, **arguments) if plan is None else plan(a, b, **arguments)


def _is_as_planned(plan: bp.Plan, arguments: dict[str, Any]) -> bool:
    """Strides are left out, because in a graph the compiler chooses them."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    for name, (shape, dtype) in plan.arrays.items():
        x = tensors.pop(name, None)
        if x is None or tuple(x.shape) != shape or x.dtype != getattr(torch, dtype):
            return False
    options = [name for name in OPTIONS if arguments.get(name) is not None]
    return not options and list(tensors) in ([], ["out"])


def intercept(a: Any, b: Any, arguments: dict[str, Any], plan: bp.Plan | None) -> Any:
    given = completed(arguments, plan)
    (flag_a, left), (flag_b, right) = peel(a, _unwrap), peel(b, _unwrap)
    out = given.get("out")
    needs_grad = needs_gradient(left, right, given.get("c"), given.get("bias"), out)
    if (
        not (isinstance(left, Tensor) and isinstance(right, Tensor))
        or (plan is not None and (flag_a, flag_b) != (plan.trans_a, plan.trans_b))
        or (plan is not None and not _is_as_planned(plan, {**arguments, "a": left, "b": right}))
        or obstacles(given) != ([] if out is None or needs_grad else ["out"])
    ):
        return _outside_the_graph(a, b, arguments, plan)
    left, right = oriented(flag_a, left), oriented(flag_b, right)
    if autocasts(left, given, plan):
        left, right, given = autocast(left, right, given)
    if out is None:
        return call_matmul(left, right, given, needs_grad)
    result = call_matmul(left, right, {"out_dtype": out.dtype, **given}, False)
    if (result.shape, result.dtype) != (out.shape, out.dtype):
        return _outside_the_graph(a, b, arguments, plan)  # which says what is wrong
    return out.copy_(result)
