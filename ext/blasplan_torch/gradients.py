"""The backward pass, for eager mode and for the operator `blasplan::matmul`.

A small layer's step is bound by the host, so the usual product takes as few steps here as it can.
"""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from . import ops, products
from .arguments import ADDENDS, OPTIONS


def save(ctx: Any, a: Any, b: Any, aux: Tensor | None, given: dict[str, Any]) -> None:
    """Keep what `backward` needs of a call with the arguments `given`."""
    kept: dict[str, Any] = {}
    scalars = []
    for name, value in given.items():
        if value is None:
            continue
        if name in ADDENDS:
            kept[name] = value.shape, value.dtype
        elif isinstance(value, Tensor):
            kept[name] = ...  # among the saved tensors, so that torch notices a change
            scalars.append(value)
        else:
            kept[name] = value
    ctx.kept = kept
    ctx.save_for_backward(a, b, aux, *scalars)


def conjugate(scalar: Any) -> Any:
    return scalar.conj().reshape(()) if isinstance(scalar, Tensor) else scalar.conjugate()


def cast(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return (grad.real if grad.is_complex() and not dtype.is_complex else grad).to(dtype)


def of_term(grad: Tensor, form: tuple[torch.Size, torch.dtype], factor: Any = None) -> Tensor:
    """The gradient of `c` or `bias`, which has this shape and dtype."""
    total, dtype = grad.sum_to_size(form[0]), form[1]
    if factor is not None:
        total = total * conjugate(factor)
    return (total.real if total.is_complex() and not dtype.is_complex else total).to(dtype)


def _batch_into_k(x: Tensor, y: Tensor, batch: torch.Size) -> tuple[Tensor, Tensor]:
    """Operands whose product is `x @ y` summed down to `batch`, which spares a large temporary."""
    rank = max(x.ndim, y.ndim) - 2
    target = (1,) * (rank - len(batch)) + tuple(batch)
    x, y = x[(None,) * (rank + 2 - x.ndim)], y[(None,) * (rank + 2 - y.ndim)]
    summed = [axis for axis in range(rank) if target[axis] == 1]
    kept = [axis for axis in range(rank) if axis not in summed]
    k = math.prod([x.shape[axis] for axis in summed]) * x.shape[-1]
    x = x.permute(*kept, rank, *summed, rank + 1).reshape(
        *[x.shape[i] for i in kept], x.shape[-2], k
    )
    y = y.permute(*kept, *summed, rank, rank + 1).reshape(
        *[y.shape[i] for i in kept], k, y.shape[-1]
    )
    return x, y


def of_operand(
    calls: ModuleType,
    x: Tensor,
    y: Tensor,
    like: Tensor,
    is_broadcast: bool,
    options: dict[str, Any],
    sum_shape: tuple[int, ...] | None = None,
) -> tuple[Tensor, Any]:
    """`x @ y` as the gradient of `like`; and given a shape for it, `y` summed over K."""
    if is_broadcast:
        x, y = _batch_into_k(x, y, like.shape[:-2])
    # Autograd copies a gradient that is not laid out as its tensor is.
    strides = like.stride()
    if flipped := strides[-1] != 1 and strides[-2] == 1:
        x, y = y.mT, x.mT
    dtype, total = like.dtype, None
    if sum_shape is not None:
        out, total = calls.product_and_sum(
            x, y, "a_sum" if flipped else "b_sum", sum_shape, **options
        )
    elif x.dtype is y.dtype is dtype and dtype.itemsize > 1:
        out = calls.product(x, y, **options)
    else:  # the forward product's compute mode may not suit these types
        stored = (y if y.is_complex() else x).dtype if x.is_complex() or y.is_complex() else dtype
        out = cast(calls.product(x, y, **options | {"compute": None}, out_dtype=stored), dtype)
    if flipped:
        out = out.mT
    return out.reshape(like.shape) if is_broadcast else out, total


def in_memory(grad: Tensor) -> Tensor:
    """A derivative that is known to be zero, as the second of `abs` is, comes without memory."""
    return grad.clone() if grad._is_zerotensor() else grad


def before_activation(grad: Tensor, aux: Tensor | None, name: str, calls: ModuleType) -> Any:
    if aux is None:
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT, f"the gradient of a fused {name} needs keep_aux=True"
        )
    if not products.needs_aux(name):
        return torch.ops.aten.threshold_backward(grad, aux, 0)
    if not torch.is_grad_enabled():
        return calls.activation_backward(grad, aux, name)
    # This will be differentiated again, so it is written in torch's own operations.
    if name == "silu":
        gate = aux.sigmoid()
        return grad * gate * (1 + aux * (1 - gate))
    return torch.ops.aten.gelu_backward(grad, aux, approximate="tanh" if name == "gelu" else "none")


def backward(
    ctx: Any, saved: tuple[Any, ...], grad: Any, grad_aux: Tensor | None, calls: ModuleType
) -> tuple[Tensor | None, ...]:
    """The gradients of a, b, c and bias. `calls` is `products`, or `ops` if torch must see them.

    Only a second derivative gives `grad_aux`, the gradient of the pre-activation.
    """
    a, b, aux, *scalars = saved
    kept, twice = ctx.kept, torch.is_grad_enabled()
    if scalars:
        kept = {name: scalars.pop(0) if x is ... else x for name, x in kept.items()}
    needs_a, needs_b, needs_c, needs_bias, *_ = ctx.needs_input_grad
    grad_a = grad_b = grad_c = grad_bias = None
    if grad is not None and "activation" in kept:
        grad = before_activation(in_memory(grad), aux, kept["activation"], calls)
    if grad_aux is not None:
        grad = grad_aux if grad is None else grad + grad_aux
    if grad is None:
        return None, None, None, None
    grad = in_memory(grad)
    options = {}
    for name in ("alpha", "by_value", "compute", "max_workspace"):
        if name in kept:
            options[name] = conjugate(kept[name]) if name == "alpha" else kept[name]

    left, right, full = a, b, grad
    if has_vector := a.ndim == 1 or b.ndim == 1:
        right, full = (b[:, None], full[..., None]) if b.ndim == 1 else (b, full)
        left, full = (a[None], full[..., None, :]) if a.ndim == 1 else (a, full)
    *batch, _, columns = full.shape
    if needs_a:
        *own, _, _ = left.shape
        grad_a, _ = of_operand(calls, full, right.mH, left, own != batch, options)
    if needs_b:
        *own, _, _ = right.shape
        sum_shape = None
        if needs_bias and not (twice or has_vector or "alpha" in options):
            # A bias with one row for each matrix of b is summed by the product for b's gradient.
            shape, dtype = kept["bias"]
            is_rows = [1] * (len(own) + 2 - len(shape)) + [*shape] == [*own, 1, columns]
            if is_rows and a.dtype is b.dtype is grad.dtype is dtype and dtype.itemsize > 1:
                summed = own if own == batch else [extent for extent in own if extent != 1]
                sum_shape = (*summed, columns)
        grad_b, total = of_operand(calls, left.mH, full, right, own != batch, options, sum_shape)
        if total is not None:
            grad_bias, needs_bias = total.view(*shape) if shape else total.view(()), False
    if has_vector:
        grad_a = None if grad_a is None else grad_a.reshape(a.shape)
        grad_b = None if grad_b is None else grad_b.reshape(b.shape)
    if needs_c:
        grad_c = of_term(grad, kept["c"], kept.get("beta"))
    if needs_bias:
        grad_bias = of_term(grad, kept["bias"])
    return grad_a, grad_b, grad_c, grad_bias


def operator_call(
    ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]
) -> tuple[Tensor | None, dict[str, Any]]:
    """The `aux` and the arguments to save of an operator's call. It also marks the outputs."""
    _, _, c, bias, alpha_array, beta_array, alpha, beta, keep_aux, *rest = inputs
    given = dict(zip((*OPTIONS, "by_value"), rest, strict=True), c=c, bias=bias)
    given["by_value"] = None if alpha_array is None else given["by_value"]
    given["alpha"] = alpha if alpha_array is None else alpha_array
    given["beta"] = beta if beta_array is None else beta_array
    if not (keep_aux and products.needs_aux(given["activation"])):
        ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    aux = output[0] if given["activation"] == "relu" else output[1]
    return aux if keep_aux else None, given


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    save(ctx, inputs[0], inputs[1], *operator_call(ctx, inputs, output))


def refuse_scalars(needs: tuple[bool, ...]) -> None:
    if any(needs):
        raise bp.UnsupportedError(bp.Refusal.GRADIENT, "alpha and beta have no gradient")


def _operator_backward(ctx: Any, grad: Any, grad_aux: Any) -> tuple[Tensor | None, ...]:
    refuse_scalars(ctx.needs_input_grad[4:])
    grads = backward(ctx, ctx.saved_tensors, grad, grad_aux, ops)
    return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))


ops.matmul.register_autograd(_operator_backward, setup_context=_save_operator)
