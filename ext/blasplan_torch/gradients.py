"""The backward pass of `blasplan::matmul`."""

import math
from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from . import ops


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, c, bias, alpha_array, beta_array, ctx.alpha, ctx.beta, ctx.kept, *rest = inputs
    ctx.options = dict(zip(ops.OPTIONS, rest, strict=True))
    ctx.addends = [x if x is None else (x.shape, x.dtype) for x in (c, bias)]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(a, b, alpha_array, beta_array, output[1])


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


def _product(ctx: Any, x: Tensor, y: Tensor, like: Tensor, alpha_array: Tensor | None) -> Tensor:
    x, y = _batch_into_k(x, y, like.shape[:-2])
    inputs = torch.promote_types(x.dtype, y.dtype)
    dtype = inputs if inputs.is_complex else like.dtype
    compute = ctx.options["compute"] if inputs == like.dtype else None
    scale = None if alpha_array is None else alpha_array.conj()
    rest = False, None, dtype, compute, False, None, ctx.options["max_workspace"]
    out, _ = ops.matmul(x, y, None, None, scale, None, ctx.alpha.conjugate(), 1, *rest)
    return _cast(out, like.dtype).reshape(like.shape)


def _sums_like_bias(ctx: Any, a: Tensor, b: Tensor, grad: Tensor) -> bool:
    """Whether the bias's gradient is what the product for `b`'s gradient can sum on the side."""
    shape, dtype = ctx.addends[1]
    one_row_each = (*b.shape[:-2], 1, b.shape[-1])
    padded = (1,) * (len(one_row_each) - len(shape)) + tuple(shape)
    return bool(padded == one_row_each and dtype == a.dtype == b.dtype == grad.dtype)


def _backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad is None:
        return tuple(grads)
    a, b, alpha_array, beta_array, aux = ctx.saved_tensors
    needs_a, needs_b, needs_c, needs_bias, *scalars = ctx.needs_input_grad
    if any(scalars):
        raise bp.UnsupportedError(bp.Refusal.GRADIENT, "alpha and beta have no gradient")
    twice = torch.is_grad_enabled()
    if activation := ctx.options["activation"]:
        if twice or not ctx.kept:
            raise bp.UnsupportedError(
                bp.Refusal.GRADIENT,
                f"a fused {activation} can be differentiated only once; apply it with torch",
            )
        grad = ops.activation_backward(grad, aux, activation)

    # From here on vectors are matrices.
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    full = grad if b.ndim > 1 else grad[..., None]
    full = full if a.ndim > 1 else full[..., None, :]
    if needs_a:
        grads[0] = _product(ctx, full, right.mH, left, alpha_array).reshape(a.shape)
    unscaled = ctx.alpha == 1 and alpha_array is None and min(a.ndim, b.ndim) > 1
    if needs_b and needs_bias and unscaled and not twice and _sums_like_bias(ctx, a, b, grad):
        both = ops.matmul_and_sum(*_batch_into_k(a.mH, grad, b.shape[:-2]), ctx.options["compute"])
        grads[1], grads[3] = both[0].reshape(b.shape), both[1].reshape(ctx.addends[1][0])
        needs_b = needs_bias = False
    if needs_b:
        grads[1] = _product(ctx, left.mH, full, right, alpha_array).reshape(b.shape)
    if needs_c:
        shape, dtype = ctx.addends[0]
        beta = ctx.beta.conjugate() if beta_array is None else beta_array.conj().reshape(())
        grads[2] = _cast(grad.sum_to_size(shape) * beta, dtype)
    if needs_bias:
        shape, dtype = ctx.addends[1]
        grads[3] = _cast(grad.sum_to_size(shape), dtype)
    return tuple(grads)


ops.matmul.register_autograd(_backward, setup_context=_save)
