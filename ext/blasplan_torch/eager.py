"""Calls that autograd, autocast or a tracer must know about, outside the compiler.

They go around the operators, which would cost several times as much host time as the launch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import blasplan as bp

from . import (
    gradients,
    irregular_gradients,
    irregular_ops,
    ops,
    packed,
    packed_gradients,
    packed_ops,
    products,
)
from .activations import name_of
from .arguments import (
    ADDENDS,
    OPTIONS,
    autocast,
    autocasts,
    completed,
    irregular_obstacles,
    is_irregular,
    needs_gradient,
    obstacles,
    oriented,
    peel,
)
from .bypass import bypass, is_bypassed
from .dtypes import result_dtype
from .subclasses import BARE

_is_grad_enabled, _is_jit_tracing = torch.is_grad_enabled, torch._C._is_tracing
_is_autocast_enabled = torch._C._is_any_autocast_enabled
_count_modes = torch._C._len_torch_dispatch_stack
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
_APPLY_HOOKS = bp.apply_operand.registry  # the default, and any that are registered
_USUAL = frozenset({*ADDENDS, *OPTIONS})


class BlasplanMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, c: Any, bias: Any, call: Any) -> Any:
        """`c` and `bias` are here for autograd to see; the call's arguments hold them too.

        Where there is an aux, it is a second output, so that a second derivative can reach it.
        """
        function, operands, arguments, given = call
        if activation := given.get("activation"):
            given["activation"] = activation = name_of(activation)
        if products.needs_aux(activation):  # and so another plan than the caller's
            aux = products.new_aux(a, b, result_dtype(a.dtype, b.dtype, given.get("out_dtype")))
            out = bypass(bp.matmul, *operands, aux=aux, **given)
            ctx.set_materialize_grads(False)
            gradients.save(ctx, a, b, aux, given)
            return out, aux
        out = bypass(function, *operands, **arguments)
        gradients.save(ctx, a, b, out if activation else None, given)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_aux: Any = None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # outside the bypass, as a checkpoint runs the model again here
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return (*gradients.backward(ctx, saved, grad, grad_aux, ops), None)
        return (*bypass(gradients.backward, ctx, saved, grad, grad_aux, products), None)


# The Python around this only serves torch.func, and takes as long as a launch.
_apply_directly: Any = super(torch.autograd.Function, BlasplanMatmul).apply


def _apply(*inputs: Any) -> Any:
    is_transformed = torch._C._are_functorch_transforms_active()
    outputs = (BlasplanMatmul.apply if is_transformed else _apply_directly)(*inputs)
    return outputs[0] if type(outputs) is tuple else outputs


def _resolved(x: Any, name: str) -> Any:
    """An operand as a tensor, or as a `PackedOperand` if it is quantized."""
    flag, parent = peel(x, bp.unwrap_op)
    if len(_APPLY_HOOKS) > 1:
        parent = bp.apply_operand(x, flag, name)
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


def wants(tracked: bool) -> bool:
    """Whether a call has to leave the compiled path. Every call on tensors pays for this."""
    return (
        (tracked and _is_grad_enabled())
        or _is_autocast_enabled()
        or forward_ad._current_level >= 0
        or _count_modes() > 0
        or _is_jit_tracing()
    ) and not is_bypassed()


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
    if needs_gradient(x) or _has_tangent(x):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT, f"{function} has no gradient; detach its argument"
        )


def intercept(a: Any, b: Any, arguments: dict[str, Any], plan: bp.Plan | None) -> Any:
    _refuse_tracing()
    is_bare = plan is None and type(a) in BARE and type(b) in BARE and _USUAL.issuperset(arguments)
    is_usual = not (_is_autocast_enabled() or _count_modes()) and forward_ad._current_level < 0
    if is_bare and is_usual and len(_APPLY_HOOKS) == 1:
        # Only a gradient can be the reason for this call, and nothing below would change it.
        call = bp.matmul, (a, b), arguments, arguments
        return _apply(a, b, arguments.get("c"), arguments.get("bias"), call)
    function: Callable[..., Any] = bp.matmul if plan is None else plan
    given = completed(arguments, plan)
    left, right = _resolved(a, "a"), _resolved(b, "b")
    is_plain = isinstance(left, Tensor) and isinstance(right, Tensor)
    if not is_plain:
        if not (_holds_tensors(left) and _holds_tensors(right)):
            return bypass(function, a, b, **arguments)  # which refuses a Spec
        if needs_gradient(*packed.arrays_in(left, right)):
            packed_gradients.refuse()
    if _is_autocast_enabled() and autocasts(left, given, plan):
        a, b, arguments = left, right, given = autocast(left, right, given)
    hindrances = obstacles(given)
    if irregular := hindrances and is_irregular(given):
        hindrances = irregular_obstacles(given)
    if hindrances and needs_gradient(*_tensors(left, right, *given.values())):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT,
            f"a tensor requires a gradient, but a product with {' and '.join(hindrances)} has "
            "none; leave that out, detach the tensor, or use torch.no_grad()",
        )
    if forward_ad._current_level >= 0 and _has_tangent(*_tensors(left, right, *given.values())):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT, "blasplan has no forward-mode gradients; use torch.matmul here"
        )
    c, bias = given.get("c"), given.get("bias")
    needs_grad = needs_gradient(left, right, c, bias)
    if irregular:
        needs_grad = needs_grad or needs_gradient(given.get("alpha"))
    if _count_modes() and plan is None and not hindrances and _suits_operator(left, right, given):
        # A mode sees only operators. Selective checkpointing can then keep the result.
        operator = irregular_ops if irregular else ops if is_plain else packed_ops
        return operator.call_matmul(left, right, given, needs_grad)
    if needs_grad:
        apply = (
            irregular_gradients.apply
            if irregular
            else _apply
            if is_plain
            else packed_gradients.apply
        )
        return apply(left, right, c, bias, (function, (a, b), arguments, given))
    return bypass(function, a, b, **arguments)
