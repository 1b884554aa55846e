"""Gathering the rows that `a_index` names, and adding them back: each is the other's gradient.

They are operators so that the compiler cannot put atomics in their place. Neither reads an index
on the host, and both take one that names no row as a GPU's product does.
"""

from typing import Any, cast

import torch
from torch import Tensor

from blasplan.frontend import gradients as sweeps
from blasplan.frontend.gradients import MOST_INVERTED


def gathered(x: Tensor, index: Tensor) -> Tensor:
    rows: Tensor = sweeps.gather_rows(x, index) if len(x) else x.new_zeros(len(index), x.shape[1])
    return rows


def added(x: Tensor, index: Tensor, count: int) -> Tensor:
    """Row r of `count` is the sum of the rows of `x` whose index is r, in their own order."""
    if x.numel() == 0 or count == 0:
        return x.new_zeros((count, x.shape[1]))
    if len(x) <= MOST_INVERTED[0] and count <= MOST_INVERTED[1]:
        return cast(Tensor, sweeps.add_indexed_rows(x, index, count))
    targets, order = index.clamp(-1, count).int().sort(stable=True)
    rows = torch.arange(count + 1, dtype=torch.int32, device=x.device)
    return cast(Tensor, sweeps.add_rows(x, order, torch.searchsorted(targets, rows)))


gather_rows = torch.library.custom_op("blasplan::gather_rows", gathered, mutates_args=())
add_rows = torch.library.custom_op("blasplan::add_rows", added, mutates_args=())


@gather_rows.register_fake
def _(x: Tensor, index: Tensor) -> Tensor:
    return x.new_empty((index.shape[0], x.shape[1]))


@add_rows.register_fake
def _(x: Tensor, index: Tensor, count: int) -> Tensor:
    return x.new_empty((count, x.shape[1]))


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.count = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


gather_rows.register_autograd(
    lambda ctx, grad: (add_rows(grad, *ctx.saved_tensors, ctx.count), None), setup_context=save
)
add_rows.register_autograd(
    lambda ctx, grad: (gather_rows(grad, *ctx.saved_tensors), None, None), setup_context=save
)
