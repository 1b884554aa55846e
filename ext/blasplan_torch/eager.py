"""Calls that autograd, autocast, a mode or a profiler must know about, outside the compiler."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

import blasplan as bp
from blasplan.frontend import TO_WATCH, Oriented, arguments, calls
from blasplan.frontend.lists import check_types, multiply, one_by_one

from . import _private, grouped, ops, profiling
from ._private import (
    DUAL_LEVEL,
    FORWARD_AD,
    IS_ENABLED,
    PROFILER,
    are_transforms_active,
    count_dispatch_modes,
    is_any_autocast_enabled,
    is_jit_tracing,
)
from .autograd import gradients, node, operators
from .epilogues import operators as epilogues
from .tensors import operands, reading
from .tensors.operands import needs_gradient
from .tensors.subclasses import BARE

_is_grad_enabled = torch.is_grad_enabled
_WITH_GRADIENT = frozenset((*arguments.DIFFERENTIABLE, *arguments.INDICES, *arguments.OPTIONS))


def wants(tracked: bool) -> int:
    """Whether a call has to leave the compiled path. Every call on tensors pays for this."""
    if (
        (tracked and _is_grad_enabled())
        or is_any_autocast_enabled()
        or (reading.has_met_transform and are_transforms_active())
        or FORWARD_AD[DUAL_LEVEL] >= 0
        or count_dispatch_modes()
        or is_jit_tracing()
    ) and not calls.is_nested():
        return True
    return (PROFILER[IS_ENABLED] or profiling.IS_UNDER_NSIGHT) and profiling.is_due() and TO_WATCH


def _refuse_tracing() -> None:
    """These tracers would record the result's allocation, and nothing that fills it."""
    if is_jit_tracing() or _private.is_make_fx_tracing():
        raise bp.UnsupportedError(
            bp.Refusal.NO_STORAGE,
            "torch.jit.trace and make_fx cannot record a blasplan call; use torch.compile, or "
            "torch.export with strict=True",
        )


def _tensors(*values: Any) -> list[Tensor]:
    """The tensors among these values, and inside those that are containers."""
    found = [bp.stored(x) for x in values if not isinstance(x, operands.PackedOperand)]
    parts = [part for x in found for part in (x.arrays.values() if isinstance(x, bp.Packed) else x)]
    return [part for part in (*operands.arrays_in(*values), *parts) if isinstance(part, Tensor)]


def _has_tangent(*values: Any) -> bool:
    return _private.is_forward_mode() and any(
        unpack_dual(x).tangent is not None for x in _tensors(*values)
    )


def check(x: Tensor, function: str) -> None:
    """Of an array that is to be quantized or dequantized."""
    _refuse_tracing()
    if _private.is_transform_wrapper(x):
        reading.check_storage(x)
    if needs_gradient(x) or _has_tangent(x):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT, f"{function} has no gradient; detach its argument"
        )


def _resolved(x: Any) -> Any:
    """An operand whose `apply_operand` has run, as a tensor or a `PackedOperand`."""
    flag, parent = operands.peel(x, bp.unwrap_op)
    if type(parent) not in BARE:
        storage = bp.stored(parent)
        if isinstance(storage, bp.Packed):
            return operands.packed(storage, flag)
        parent = storage.array
    return operands.oriented(flag, parent) if isinstance(parent, Tensor) else parent


def _transformed(a: Any, b: Any, kwargs: dict[str, Any], unsupported: list[str]) -> Any:
    if _private.is_functionalizing():
        raise bp.UnsupportedError(
            bp.Refusal.NO_STORAGE, "torch.func.functionalize cannot record a blasplan call"
        )
    if unsupported:
        raise bp.UnsupportedError(
            bp.Refusal.NO_STORAGE,
            f"inside torch.func a product cannot have {' and '.join(unsupported)}; leave that out",
        )
    if not ops.takes(a, b, kwargs):  # the planner names the mistake
        forms = [bp.Spec(x.shape, x.dtype) for x in (a, b)]
        bp.plan_matmul(*forms, **{name: x for name, x in kwargs.items() if not torch.is_tensor(x)})
    if "epilogue" in kwargs:
        return epilogues.call(a, b, kwargs, True)
    return operators.matmul(a, b, kwargs, _is_grad_enabled() or _private.is_forward_mode())


def intercept(a: Any, b: Any, passed: dict[str, Any], plan: bp.Plan | None) -> Any:
    if (PROFILER[IS_ENABLED] or profiling.IS_UNDER_NSIGHT) and profiling.is_due():
        again = functools.partial(plan or bp.matmul, a, b, **passed)
        return profiling.labelled("matmul", " @ ", (a, b), again)
    is_cast, is_followed = is_any_autocast_enabled(), _private.is_followed()
    if not (is_cast or is_followed or plan):  # then only a gradient can be the reason for this call
        weight = b.parent if type(b) is Oriented and b.flag == "T" else b
        if type(a) in BARE and type(weight) in BARE and _WITH_GRADIENT.issuperset(passed):
            return node.matmul(a, b, passed)
    if is_followed:
        _refuse_tracing()

    left, right, kwargs = _resolved(a), _resolved(b), arguments.completed(passed, plan)
    if not (isinstance(left, Tensor) and isinstance(right, Tensor)):
        arrays = [y for x in (left, right) for y in operands.arrays_in(x) or [x]]
        if not all(isinstance(x, Tensor) for x in arrays):
            return calls.run(a, b, passed, plan)  # which refuses a Spec
        if needs_gradient(*operands.arrays_in(left, right)):
            gradients.refuse_packed()
    if is_cast and plan is None and "out" not in kwargs:  # the types of those two are fixed
        left, right, kwargs = operands.autocast(left, right, kwargs)
        a, b, passed = operands.for_blasplan(left), operands.for_blasplan(right), kwargs

    given = [y for x in kwargs.values() for y in (x if type(x) in (tuple, list) else [x])]
    values, unsupported = (left, right, *given), arguments.without_gradient(kwargs)
    if are_transforms_active():
        return _transformed(left, right, kwargs, unsupported)
    is_dual = is_followed and _has_tangent(*values)
    if unsupported and (is_dual or needs_gradient(*_tensors(*values))):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT,
            f"a tensor requires a gradient, but a product with {' and '.join(unsupported)} has "
            "none; leave that out, detach the tensor, or use torch.no_grad()",
        )
    if is_dual:
        return _transformed(left, right, kwargs, [])
    needs_grad = needs_gradient(*values)
    if count_dispatch_modes():  # a mode sees only operators, as selective checkpointing does
        tensors = _tensors(*values)
        is_plain = all(type(x) in BARE for x in tensors) and ops.takes(left, right, kwargs)
        if is_plain and plan is None and not unsupported:
            if "epilogue" in kwargs:
                return epilogues.call(left, right, kwargs, True)
            return operators.matmul(left, right, kwargs, needs_grad)
        if calls.is_supported(a, b, kwargs):
            ops.count(tensors[0].detach(), arguments.flops(left.shape, right.shape, kwargs))
    if needs_grad and "epilogue" in kwargs:
        return epilogues.call(left, right, kwargs, False)
    if needs_grad:
        planned = None if plan is None else functools.partial(calls.run, a, b, passed, plan)
        return node.matmul(left, right, kwargs, planned)
    return calls.run(a, b, passed, plan)


def _entry(x: Any) -> Any:
    """`_resolved`, but an array of another library keeps its wrappers."""
    found = x if type(x) in BARE else _resolved(x)
    return found if isinstance(found, Tensor | operands.PackedOperand) else x


def intercept_lists(a: list[Any], b: list[Any], kwargs: dict[str, Any], is_planned: bool) -> Any:
    """What one node cannot serve runs as ordinary products, each of which is intercepted."""
    if profiling.is_due():
        again = functools.partial(multiply, a, b, kwargs, (lambda _: None) if is_planned else None)
        return profiling.labelled("grouped_matmul", "", (), again)
    _refuse_tracing()
    left, right = ([_entry(x) for x in each] for each in (a, b))
    stream, c = kwargs.get("stream"), kwargs.get("c", [])
    if is_any_autocast_enabled() and not (is_planned or "out" in kwargs):
        left, right, c = ([operands.cast(x, stream) for x in each] for each in (left, right, c))
        kwargs = kwargs | ({"c": c} if c else {})
    a, b = ([operands.for_blasplan(x) for x in each] for each in (left, right))
    settings = grouped.settings_of(kwargs)
    if unsupported := arguments.without_gradient(kwargs):
        tensors = _tensors(*left, *right, *c, *kwargs.get("out", ()), *settings)
        if are_transforms_active() or needs_gradient(*tensors) or _has_tangent(*tensors):
            raise bp.UnsupportedError(
                bp.Refusal.GRADIENT,
                f"a tensor requires a gradient, but a list with {' and '.join(unsupported)} has "
                "none; leave that out, detach the tensor, or use torch.no_grad()",
            )
        return calls.nested(multiply, a, b, kwargs)
    is_plain = {*map(type, (*left, *right, *c))} <= {*BARE} and grouped.takes(kwargs)
    if is_plain and not (are_transforms_active() or _private.is_forward_mode()):
        return grouped.apply(left, right, c, *settings)
    check_types(a, b, kwargs)
    with _private.without_autocast() if is_planned else contextlib.nullcontext():
        return one_by_one(a, b, kwargs)
