"""From a blasplan call to torch's operators. The compiler traces this file, so it stays simple."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import blasplan as bp

from . import gradients, ops  # noqa: F401 (gradients registers itself with ops)
from .activations import ACTIVATIONS
from .bypass import bypass

_TRACEABLE = ("c", "bias", "alpha", "beta", *ops.OPTIONS)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _unwrapper(cls: type) -> Callable[[Any], tuple[str, Any]]:
    return bp.unwrap_op.dispatch(cls)


def _native(x: Any) -> tuple[Any, bool, bool]:
    """The array inside any wrappers, and whether they transpose it and conjugate it."""
    transposed = conjugated = False
    while True:
        flag, parent = _unwrapper(type(x))(x)
        transposed, conjugated = transposed != (flag in "TC"), conjugated != (flag in "RC")
        if parent is x:
            return x, transposed, conjugated
        x = parent


def _as_view(x: Any, planned: str | None, name: str) -> Any:
    """A wrapped tensor as torch's own view, which autograd follows. Others stay as they are."""
    parent, transposed, conjugated = _native(x)
    if planned is not None and planned != "NTRC"[transposed + 2 * conjugated]:
        bp.checked_unwrap(x, planned, name)
    if not isinstance(parent, Tensor):
        return x
    parent = parent.mT if transposed else parent
    return parent.conj() if conjugated else parent


def _autocast(x: Any) -> Any:
    if not isinstance(x, Tensor) or not torch.is_autocast_enabled(x.device.type):
        return x
    eligible = x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return x.to(torch.get_autocast_dtype(x.device.type)) if eligible else x


def _tensors(values: list[Any]) -> list[Tensor]:
    """The tensors among these values, and inside those that are wrappers or containers."""
    found = []
    for value in values:
        parts = [value] if isinstance(value, Tensor) else bp.stored(_native(value)[0])
        found += [part for part in parts if isinstance(part, Tensor)]
    return found


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _untracked(
    call: Callable[..., Any], a: Any, b: Any, arguments: dict[str, Any], why: str
) -> Any:
    """Make a call that torch cannot see into, unless that would lose a gradient."""
    tensors = _tensors([a, b, *arguments.values()])
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT,
            f"a tensor requires a gradient, but a product with {why} has none; "
            "leave that out, detach the tensor, or use torch.no_grad()",
        )
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise bp.UnsupportedError(bp.Refusal.GRADIENT, "blasplan has no forward-mode gradients")
    return bypass(call, a, b, **arguments)


def _out_dtype(a: Tensor, b: Tensor, given: Any) -> torch.dtype:
    if given is None:
        both = a.dtype == b.dtype == torch.int8
        return torch.int32 if both else torch.promote_types(a.dtype, b.dtype)
    dtype: torch.dtype = given if isinstance(given, torch.dtype) else getattr(torch, _name(given))
    return dtype


def _name(dtype: Any) -> str:
    return dtype if isinstance(dtype, str) else bp.Spec((), dtype).dtype


def _through_operator(a: Tensor, b: Tensor, given: dict[str, Any], needs_grad: bool) -> Tensor:
    alpha, beta = given.get("alpha", 1), given.get("beta", 1)
    arrays = [x if isinstance(x, Tensor) else None for x in (alpha, beta)]
    numbers = [1 if isinstance(x, Tensor) else x for x in (alpha, beta)]
    activation = given.get("activation")
    if callable(activation):
        activation = _activation_name(activation)
    out: Tensor = ops.matmul(
        *(a, b, given.get("c"), given.get("bias"), *arrays, *numbers, needs_grad, activation),
        *(_out_dtype(a, b, given.get("out_dtype")), given.get("compute")),
        *(bool(given.get("fast_accum")), given.get("strategy"), given.get("max_workspace")),
    )[0]
    return out


def _activation_name(function: Callable[..., Any]) -> str:
    for known, name in ACTIVATIONS:
        if function is known:
            return name
    nothing = bp.Spec((0, 0), "float32", device="cpu")
    return str(bp.plan_matmul(nothing, nothing, activation=function).options["activation"])


def dispatch(a: Any, b: Any, arguments: dict[str, Any], plan: bp.Plan | None) -> Any:
    given = {name: value for name, value in arguments.items() if value is not None}
    left = _as_view(a, None if plan is None else plan.trans_a, "a")
    right = _as_view(b, None if plan is None else plan.trans_b, "b")
    plain = isinstance(left, Tensor) and isinstance(right, Tensor)
    if plan is None and plain and "out" not in given:  # a plan's types are fixed, and so are out's
        a, b = left, right = _autocast(left), _autocast(right)
        given = {n: _autocast(x) if n in ("c", "bias") else x for n, x in given.items()}

    compiling = torch.compiler.is_compiling()
    operands = [left, right, given.get("c"), given.get("bias")]
    needs_grad = torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in operands
    )
    obstacles = [name for name in given if name not in _TRACEABLE]
    obstacles += [
        n for n in ("alpha", "beta") if isinstance(given.get(n), Tensor) and given[n].requires_grad
    ]
    if compiling and not needs_grad and obstacles == ["out"]:
        out = given.pop("out")
        return out.copy_(dispatch(a, b, {**given, "out_dtype": out.dtype}, plan))
    if obstacles or not plain or not (needs_grad or compiling) or forward_ad._current_level >= 0:
        why = " and ".join(obstacles) or ("forward-mode AD" if plain else "a quantized operand")
        return _untracked(bp.matmul if plan is None else plan, a, b, given, why)
    if plan is None and not compiling:
        bp.plan_matmul(left, right, **given)  # so that mistakes get blasplan's own errors
    return _through_operator(
        left, right, given if plan is None else {**plan.options, **given}, needs_grad
    )
