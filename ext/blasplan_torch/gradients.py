"""The backward pass, for eager mode and for the operator `blasplan::matmul`."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from . import ops
from .arguments import OPTIONS

_INHERITED = ("compute", "max_workspace")  # by the products of the backward pass


def save(ctx: Any, a: Tensor, b: Tensor, aux: Tensor | None, given: dict[str, Any]) -> None:
    """Keep what `backward` needs of a call. `given` holds the arguments that are not None."""
    alpha, beta, c, bias = given.get("alpha"), given.get("beta"), given.get("c"), given.get("bias")
    arrays = [x if isinstance(x, Tensor) else None for x in (alpha, beta)]
    ctx.save_for_backward(a, b, aux, *arrays)
    ctx.kept = (
        alpha if arrays[0] is None else None,
        beta if arrays[1] is None else None,
        None if c is None else (c.shape, c.dtype),
        None if bias is None else (bias.shape, bias.dtype),
        given.get("activation"),
        {name: given[name] for name in _INHERITED if name in given},
    )


def _conjugate(number: Any, array: Tensor | None) -> Any:
    if array is not None:
        return array.conj().reshape(())
    return number.conjugate() if hasattr(number, "conjugate") else number


def _cast(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return (grad.real if grad.is_complex() and not dtype.is_complex else grad).to(dtype)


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


def _gradient(
    calls: ModuleType,
    x: Tensor,
    y: Tensor,
    like: Tensor,
    is_broadcast: bool,
    options: dict[str, Any],
    with_sum: bool = False,
) -> tuple[Tensor, Any]:
    """`x @ y` as the gradient of `like`, and if it is asked for, `y` summed over K."""
    if is_broadcast:
        x, y = _batch_into_k(x, y, like.shape[:-2])
    # Autograd copies a gradient that is not laid out as its tensor is.
    *_, row_stride, column_stride = like.stride()
    if flipped := row_stride == 1 and column_stride != 1:
        x, y = y.mT, x.mT
    dtype, total = like.dtype, None
    if with_sum:
        out, total = calls.product_and_sum(x, y, "a_sum" if flipped else "b_sum", options)
    elif x.dtype == y.dtype == dtype:
        out = calls.product(x, y, dtype, options)
    else:  # the forward product's compute mode may not suit these types
        options = {name: value for name, value in options.items() if name != "compute"}
        stored = (y if y.is_complex() else x).dtype if x.is_complex() or y.is_complex() else dtype
        out = _cast(calls.product(x, y, stored, options), dtype)
    out = out.mT if flipped else out
    return out.reshape(like.shape) if is_broadcast else out, total


def _is_one_row_each(bias: tuple[torch.Size, torch.dtype], a: Tensor, b: Tensor) -> bool:
    """Whether the bias has one row for each matrix of `b`, so that their gradients sum alike."""
    (shape, dtype), (*batch, _, columns) = bias, b.shape
    padded = (1,) * (len(batch) + 2 - len(shape)) + tuple(shape)
    same = len(padded) == len(batch) + 2 and padded == (*batch, 1, columns)
    return same and dtype == a.dtype == b.dtype and dtype.itemsize > 1


def _differs(x: torch.Size, y: torch.Size) -> bool:
    return len(x) != len(y) or tuple(x)[:-2] != tuple(y)[:-2]


def backward(ctx: Any, grad: Tensor, calls: ModuleType) -> tuple[Tensor | None, ...]:
    """The gradients of a, b, c and bias. `calls` is `products`, or `ops` if torch must see them."""
    a, b, aux, alpha_array, beta_array = ctx.saved_tensors
    alpha, beta, c, bias, activation, options = ctx.kept
    needs_a, needs_b, needs_c, needs_bias = ctx.needs_input_grad[:4]
    grad_a = grad_b = grad_c = grad_bias = None
    twice = torch.is_grad_enabled()
    if activation:
        if twice or aux is None:
            raise bp.UnsupportedError(
                bp.Refusal.GRADIENT,
                f"a fused {activation} can be differentiated only once; apply it with torch",
            )
        grad = calls.activation_backward(grad, aux, activation)
    if alpha is not None or alpha_array is not None:
        options = {**options, "alpha": _conjugate(alpha, alpha_array)}

    left, right, full = a, b, grad
    if has_vector := a.ndim == 1 or b.ndim == 1:
        right, full = (b[:, None], full[..., None]) if b.ndim == 1 else (b, full)
        left, full = (a[None], full[..., None, :]) if a.ndim == 1 else (a, full)
    shape = full.shape
    if needs_a:
        grad_a, _ = _gradient(calls, full, right.mH, left, _differs(left.shape, shape), options)
    if needs_b:
        with_sum = (
            needs_bias
            and not (twice or has_vector or "alpha" in options)
            and grad.dtype == b.dtype
            and _is_one_row_each(bias, a, b)
        )
        is_broadcast = _differs(right.shape, shape)
        grad_b, total = _gradient(calls, left.mH, full, right, is_broadcast, options, with_sum)
        if with_sum:
            grad_bias, needs_bias = total.view(bias[0]), False
    if has_vector:
        grad_a = None if grad_a is None else grad_a.reshape(a.shape)
        grad_b = None if grad_b is None else grad_b.reshape(b.shape)
    if needs_c:
        grad_c, factor = grad.sum_to_size(c[0]), _conjugate(beta, beta_array)
        grad_c = _cast(grad_c if factor is None else grad_c * factor, c[1])
    if needs_bias:
        grad_bias = _cast(grad.sum_to_size(bias[0]), bias[1])
    return grad_a, grad_b, grad_c, grad_bias


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, c, bias, alpha_array, beta_array, alpha, beta, keep_aux, *rest = inputs
    given = dict(zip(OPTIONS, rest, strict=True), c=c, bias=bias)
    given["alpha"] = alpha if alpha_array is None else alpha_array
    given["beta"] = beta if beta_array is None else beta_array
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    given = {name: value for name, value in given.items() if value is not None}
    save(ctx, a, b, output[1] if keep_aux else None, given)


def _operator_backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if any(ctx.needs_input_grad[4:]):
        raise bp.UnsupportedError(bp.Refusal.GRADIENT, "alpha and beta have no gradient")
    grads = () if grad is None else backward(ctx, grad, ops)
    return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))


ops.matmul.register_autograd(_operator_backward, setup_context=_save_operator)
