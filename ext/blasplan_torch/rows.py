"""Gathering the rows that `a_index` names, and adding them back: each is the other's gradient.

They are operators so that the compiler cannot put atomics in their place. Neither reads an index
on the host, and both take one that names no row as a GPU's product does.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@torch.library.custom_op("blasplan::gather_rows", mutates_args=())
def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    if len(x) == 0:
        return x.new_zeros((len(index), x.shape[1]))
    inside = index.clamp(0, len(x) - 1)
    raw = x.view(torch.uint8) if x.itemsize == 1 else x  # torch cannot fill FP8
    return raw.index_select(0, inside).masked_fill_((inside != index)[:, None], 0).view(x.dtype)


@gather_rows.register_fake
def _(x: Tensor, index: Tensor) -> Tensor:
    return x.new_empty((index.shape[0], x.shape[1]))


@torch.library.custom_op("blasplan::add_rows", mutates_args=())
def add_rows(x: Tensor, index: Tensor, count: int) -> Tensor:
    """Row r of `count` is the sum of the rows of `x` whose index is r, in their own order."""
    if x.numel() == 0 or count == 0:
        return x.new_zeros((count, x.shape[1]))
    targets, order = index.masked_fill(index < 0, count).sort(stable=True)
    starts = torch.searchsorted(
        targets, torch.arange(count + 1, dtype=index.dtype, device=x.device)
    )
    real = x.detach().resolve_conj().contiguous()
    real = torch.view_as_real(real).flatten(1) if x.is_complex() else real
    real = real.float() if x.itemsize == 1 else real
    sums = functional.embedding_bag(order, real, starts, mode="sum")[:count]  # the last is of none
    return torch.view_as_complex(sums.unflatten(1, (-1, 2))) if x.is_complex() else sums.to(x.dtype)


@add_rows.register_fake
def _(x: Tensor, index: Tensor, count: int) -> Tensor:
    return x.new_empty((count, x.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.count = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


gather_rows.register_autograd(
    lambda ctx, grad: (add_rows(grad, *ctx.saved_tensors, ctx.count), None), setup_context=_save
)
add_rows.register_autograd(
    lambda ctx, grad: (gather_rows(grad, *ctx.saved_tensors), None, None), setup_context=_save
)
