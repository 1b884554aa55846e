"""Calls that autograd, autocast, a mode or a profiler must know about, outside the compiler."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

import blasplan as bp
from blasplan.frontend import TO_WATCH, calls

from . import gradients, layers, nodes, operators, ops, packed, profiling, reading, transforms
from .arguments import (
    autocast,
    autocasts,
    completed,
    narrows_to_half,
    needs_gradient,
    obstacles,
    oriented,
    peel,
)
from .bypass import is_bypassed
from .profiling import IS_UNDER_NSIGHT
from .subclasses import BARE

_is_grad_enabled, _is_jit_tracing = torch.is_grad_enabled, torch._C._is_tracing
_is_autocast_enabled = torch._C._is_any_autocast_enabled
_is_transformed = torch._C._are_functorch_transforms_active
_count_modes = torch._C._len_torch_dispatch_stack
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


def _resolved(x: Any) -> Any:
    """An operand whose `apply_operand` has run, as a tensor or a `PackedOperand`."""
    flag, parent = peel(x, bp.unwrap_op)
    if type(parent) not in BARE:
        storage = bp.stored(parent)
        if isinstance(storage, bp.Packed):
            return packed.from_storage(storage, flag)
        parent = storage.array
    return parent if flag == "N" else oriented(flag, parent)


def _tensors(*values: Any) -> list[Tensor]:
    """The tensors among these values, and inside those that are containers."""
    found = [bp.stored(x) for x in values]
    parts = [part for x in found for part in (x.arrays.values() if isinstance(x, bp.Packed) else x)]
    return [part for part in parts if isinstance(part, Tensor)]


def wants(tracked: bool) -> int:
    """Whether a call has to leave the compiled path. Every call on tensors pays for this."""
    if (
        (tracked and _is_grad_enabled())
        or _is_transformed()
        or _is_autocast_enabled()
        or forward_ad._current_level >= 0
        or _count_modes() > 0
        or _is_jit_tracing()
    ) and not is_bypassed():
        return True
    return (profiler._is_profiler_enabled or IS_UNDER_NSIGHT) and profiling.is_due() and TO_WATCH


def _refuse_tracing() -> None:
    """These tracers would record the result's allocation, and nothing that fills it."""
    if _is_jit_tracing() or torch._C._get_dispatch_mode(_PROXY_MODE):
        raise bp.UnsupportedError(
            bp.Refusal.NO_STORAGE,
            "torch.jit.trace and make_fx cannot record a blasplan call; use torch.compile, or "
            "torch.export with strict=True",
        )


def _has_tangent(*tensors: Tensor) -> bool:
    return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def _suits_operator(a: packed.Operand, b: packed.Operand, given: dict[str, Any]) -> bool:
    return all(type(x) in BARE for x in _tensors(a, b, *given.values())) and ops.takes(a, b, given)


def _holds_tensors(x: Any) -> bool:
    return all(isinstance(array, Tensor) for array in packed.arrays_in(x) or [x])


def check(x: Tensor, function: str) -> None:
    _refuse_tracing()
    reading.check_storage(x)
    if needs_gradient(x) or _has_tangent(x):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT, f"{function} has no gradient; detach its argument"
        )


def intercept(a: Any, b: Any, arguments: dict[str, Any], plan: bp.Plan | None) -> Any:
    if (profiler._is_profiler_enabled or IS_UNDER_NSIGHT) and profiling.is_due():
        again = functools.partial(bp.matmul if plan is None else plan, a, b, **arguments)
        return profiling.labelled("matmul", " @ ", (a, b), again)
    is_watched = (
        _is_autocast_enabled()
        or _count_modes()
        or _is_jit_tracing()
        or _is_transformed()
        or forward_ad._current_level >= 0
    )
    # Otherwise only a gradient can be the reason for this call.
    is_plain = not is_watched and plan is None
    if is_plain and (result := layers.call(a, b, arguments)) is not None:
        return result
    return take_over(a, b, arguments, plan)


def take_over(a: Any, b: Any, arguments: dict[str, Any], plan: bp.Plan | None) -> Any:
    _refuse_tracing()
    given = completed(arguments, plan)
    left, right = _resolved(a), _resolved(b)
    if not (isinstance(left, Tensor) and isinstance(right, Tensor)):
        if not (_holds_tensors(left) and _holds_tensors(right)):
            return calls.run(a, b, arguments, plan)  # which refuses a Spec
        if needs_gradient(*packed.arrays_in(left, right)):
            gradients.refuse_packed()
    if _is_autocast_enabled() and autocasts(left, given, plan):
        a, b, arguments = left, right, given = autocast(left, right, given)
    needs_grad = needs_gradient(left, right, *given.values())
    is_narrowed = (needs_grad or transforms.is_active()) and narrows_to_half(left, right, given)
    if is_narrowed and "out" not in given:
        given = given | {"out_dtype": torch.float32}
        return _recorded(left, right, given, (None, left, right, given), needs_grad).half()
    return _recorded(left, right, given, (plan, a, b, arguments), needs_grad)


def _recorded(left: Any, right: Any, given: dict[str, Any], call: Any, needs_grad: bool) -> Any:
    plan, a, b, arguments = call
    hindrances = obstacles(given)
    if _is_transformed():
        return transforms.call_matmul(left, right, given, hindrances)
    is_dual = forward_ad._current_level >= 0 and _has_tangent(
        *_tensors(left, right, *given.values())
    )
    if hindrances and (is_dual or needs_gradient(*_tensors(left, right, *given.values()))):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT,
            f"a tensor requires a gradient, but a product with {' and '.join(hindrances)} has "
            "none; leave that out, detach the tensor, or use torch.no_grad()",
        )
    if is_dual:
        return transforms.call_matmul(left, right, given, hindrances)
    if _count_modes():  # a mode sees only operators; selective checkpointing can then keep results
        if plan is None and not hindrances and _suits_operator(left, right, given):
            return operators.call_matmul(left, right, given, needs_grad)
        if calls.is_supported(a, b, arguments if plan is None else given):
            like = _tensors(left)[0].detach()
            operators.count(like, operators.operations(left.shape, right.shape, given))
    elif a is left and needs_grad and plan is None and _is_autocast_enabled():
        result = layers.call(a, b, arguments)
        if result is not None:
            return result
    if needs_grad:
        return nodes.apply(left, right, (plan, (a, b), arguments, given))
    return calls.run(a, b, arguments, plan)
