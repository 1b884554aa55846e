"""What `torch.compile` traces in place of a blasplan call. Importing this imports the compiler."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend.arguments import INDICES, PARTS, planned_storage

from . import inductor, irregular_ops, native, operators, packed, transforms
from .arguments import (
    ADDENDS,
    FLAGS,
    OPTIONS,
    SCALARS,
    autocast,
    autocasts,
    completed,
    narrows_to_half,
    needs_gradient,
    obstacles,
    oriented,
    peel,
)
from .dtypes import NAMES
from .ops import takes
from .subclasses import is_ordinary

_NUMBERS = (*SCALARS, *OPTIONS, "out_scale")

torch.compiler.allow_in_graph(transforms.through)
inductor.register()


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


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_reading(cls: type) -> bool:
    """Whether the operator might miss a subclass's meaning. A wrapper cannot help but apply it."""
    if any(hook.dispatch(cls) is not hook.default for hook in (bp.stored, bp.apply_operand)):
        return True
    return not (is_ordinary(cls) or hasattr(cls, "__tensor_flatten__"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_quantized(cls: type) -> bool:
    """Or a subclass that is stored in the same way."""
    is_alike = bp.stored.dispatch(cls) is bp.stored.dispatch(bp.Quantized)
    return is_alike and not _has_own_hook(cls)


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="only a product of tensors or Quantized with c, bias, alpha, beta, offsets, a_index and "
    "a plain out is an operator, and a plan's must be as planned"
)
def outside_the_graph(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    # A NumPy scalar that has been through a graph comes out of it as an array.
    numbers = {
        name: x[()] for name, x in kwargs.items() if name in _NUMBERS and _is_numpy_scalar(x)
    }
    return function(*args, **kwargs | numbers)


def _is_numpy_scalar(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim == 0


def _is_as_planned(plan: bp.Plan, arguments: dict[str, Any]) -> bool:
    """Strides are left out, because in a graph the compiler chooses them."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    for name, (scheme, dtype) in planned_storage(plan).items():
        x = arguments[name]
        if not (isinstance(x, packed.PackedOperand) and x.is_stored_as(scheme, dtype)):
            return False
        parts = zip(PARTS, x.arrays, strict=True)
        tensors |= {name + part: array for part, array in parts if array is not None}
    for name, (shape, dtype) in plan.arrays.items():
        x = tensors.pop(name, None)
        if x is None or tuple(x.shape) != shape or NAMES[x.dtype] != dtype:
            return False
    options = [name for name in (*OPTIONS, *FLAGS) if arguments.get(name) is not None]
    return not options and list(tensors) in ([], ["out"])


def _call_operator(a: Any, b: Any, arguments: dict[str, Any], plan: bp.Plan | None) -> Any:
    """The result, or None for a call that the operator cannot take, or that is a mistake."""
    given = completed(arguments, plan)
    (flag_a, left), (flag_b, right) = peel(a, _unwrap), peel(b, _unwrap)
    out = given.get("out")
    left = packed.from_traced(left, flag_a) if _is_quantized(type(left)) else left
    right = packed.from_traced(right, flag_b) if _is_quantized(type(right)) else right
    frozen = packed.arrays_in(left, right)
    arrays = [x for x in (left, right) if not isinstance(x, packed.PackedOperand)]
    arrays += [*frozen, *[given[name] for name in (*ADDENDS, *INDICES, "out") if name in given]]
    needs_grad, hindrances = needs_gradient(*arrays, *_scalar_tensors(given)), obstacles(given)
    if (
        not all(isinstance(x, Tensor) for x in arrays)
        or needs_gradient(*frozen)
        or any(_needs_reading(type(x)) for x in (*arrays, *_scalar_tensors(given)))
        or (plan is not None and (flag_a, flag_b) != (plan.trans_a, plan.trans_b))
        or (plan is not None and not _is_as_planned(plan, {**arguments, "a": left, "b": right}))
        or hindrances != ([] if out is None or needs_grad else ["out"])
    ):
        return None
    for name in SCALARS:
        if _is_numpy_scalar(given.get(name)):
            given = {**given, name: torch.as_tensor(given[name], device="cpu"), "by_value": True}
    left = oriented(flag_a, left) if isinstance(left, Tensor) else left
    right = oriented(flag_b, right) if isinstance(right, Tensor) else right
    if autocasts(left, given, plan):
        left, right, given = autocast(left, right, given)
    if out is not None:
        given = {"out_dtype": out.dtype, **given}
    if not takes(left, right, given):
        return None
    may_train = needs_grad or transforms.is_active()
    if may_train and out is None and narrows_to_half(left, right, given):
        return _product(left, right, {**given, "out_dtype": torch.float32}, plan, needs_grad).half()
    return _product(left, right, given, plan, needs_grad)


def _product(left: Any, right: Any, given: dict[str, Any], plan: Any, needs_grad: bool) -> Any:
    out = given.get("out")
    if transforms.is_active():
        inputs = irregular_ops.inputs_of(left, right, given, transforms.may_differentiate())
        return transforms.through(*inputs) if out is None else None
    if plan is None and out is None and native.suits_compiler(left, right, given):
        return native.product(left, right, given)
    result = operators.call_matmul(left, right, given, needs_grad)
    if out is None:
        return result
    return out.copy_(result) if (result.shape, result.dtype) == (out.shape, out.dtype) else None


def _scalar_tensors(given: dict[str, Any]) -> list[Tensor]:
    return [given[name] for name in SCALARS if isinstance(given.get(name), Tensor)]


def intercept(a: Any, b: Any, arguments: dict[str, Any], plan: bp.Plan | None) -> Any:
    if torch.compiler.is_dynamo_compiling():  # else it gave this frame up, but not those below
        result = _call_operator(a, b, arguments, plan)
        if result is not None:
            return result
    return outside_the_graph(bp.matmul if plan is None else plan, (a, b), arguments)
