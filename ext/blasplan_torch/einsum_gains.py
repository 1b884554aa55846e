"""Whether blasplan is likely to beat `torch.einsum`, in the terms of `gains`.

torch is taken to follow the same order. For each pair it copies the operands that are no batch of
matrices, and calls `bmm`. Its result has whatever strides that leaves.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from blasplan.frontend import estimates

from . import gains
from .dtypes import NAMES

_times = functools.lru_cache(maxsize=1024)(estimates.of_contraction)


@torch.library.custom_op("blasplan::einsum_verdict", mutates_args=())
def _verdict(
    subscripts: str, operands: Sequence[Tensor], dtype: torch.dtype, compute: str | None
) -> Tensor:
    """An answer for the compiler, which reads it from the length and then drops the call."""
    return operands[0].new_empty(0)


@_verdict.register_fake
def _(subscripts: str, operands: list[Tensor], dtype: torch.dtype, compute: str | None) -> Tensor:
    first = operands[0]
    layouts = tuple([(gains._numbers(x.shape), gains._numbers(x.stride())) for x in operands])
    times = _times(
        first.device.index if first.is_cuda else -1, NAMES[dtype], subscripts, layouts, compute
    )
    return first.new_empty(int(times is not None and gains.favour_us(times, True, False)))


def einsum_gains(subscripts: str, *operands: Tensor, compute: str | None = None) -> bool:
    """Whether `bp.einsum` should beat `torch.einsum`. `torch.compile` can trace this.

    The answer is no on the host, for mixed types, for one operand, of which torch may give a view,
    and for subscripts that `bp.einsum` would refuse.
    """
    if len(operands) < 2 or any(x.device != operands[0].device for x in operands):
        return False
    dtype, *others = [x.dtype for x in operands]
    if torch.is_autocast_enabled("cuda") and {dtype, *others} <= {*gains._FLOATS[:3]}:
        dtype = torch.get_autocast_dtype("cuda")
    elif any(other is not dtype for other in others):
        return False
    if torch.compiler.is_compiling():
        return bool(_verdict(subscripts, [x.detach() for x in operands], dtype, compute).shape[0])
    is_training = any(x.requires_grad for x in operands) and torch.is_grad_enabled()
    layouts = tuple([(x.shape, x.stride()) for x in operands])
    times = _times(operands[0].get_device(), NAMES[dtype], subscripts, layouts, compute)
    return times is not None and gains.favour_us(times, False, is_training)
