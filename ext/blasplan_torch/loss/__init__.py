"""`linear_cross_entropy`: its checks, and the choice of a way. The compiler traces this file."""

import math
from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from ..tensors import operands
from ..tensors.dtypes import FLOATS
from ..tensors.lazy import plain
from ..tensors.quantized import QuantizedTensor, packed_of
from ..weights.copies import to_stored_order
from . import nodes
from .formula import Head, loss_of

_REDUCTIONS = "mean", "sum", "none"
_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor | bp.Quantized,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias), labels)`, which never holds the logits.

    The result is float32, or float64 for a float64 `x`.

    Args:
        x: `(..., K)` floats.
        weight: `(classes, K)`, of the same type, or quantized.
        labels: `(...)` integers. One that is neither a class nor `ignore_index` gives NaN.
        bias: `(classes,)`.
        reduction: "mean" over the labels that are not ignored, "sum", or "none".
        softcap: Makes each logit `softcap * tanh(logit / softcap)`.
    """
    _check(x, weight, labels, bias, reduction, softcap)
    x, packed = _operands(operands.cast(x, None).reshape(labels.numel(), x.shape[-1]), weight)
    if packed.dtype != x.dtype:
        raise TypeError(f"x is {x.dtype}, but weight is {packed.dtype}; cast one, or use autocast")
    given = labels.reshape(-1, 1).long()
    classes, is_kept = given.clamp(0, weight.shape[0] - 1), given != ignore_index
    factors = is_kept.to(torch.promote_types(x.dtype, torch.float32))
    count = factors.sum() if reduction == "mean" else None
    factors = factors if count is None else factors / count.clamp(min=1)
    factors = factors.masked_fill(is_kept & (classes != given), math.nan)

    cap = None if softcap is None else float(softcap)
    head = Head(x, packed, operands.cast(bias, None), classes, factors, cap, reduction != "none")
    loss = nodes.with_gradients(head) if nodes.gains(head, weight.shape[0]) else loss_of(head)
    if count is not None:
        return loss.masked_fill(count == 0, math.nan)
    return loss if head.is_summed else loss.reshape(labels.shape)


def _operands(x: Tensor, weight: Any) -> tuple[Tensor, operands.Operand]:
    if type(weight) is QuantizedTensor and not (weight.is_transposed or weight.requires_grad):
        x = to_stored_order(x, weight.form.padding, weight.columns)
        return x, packed_of(weight, x.dtype, False)
    if isinstance(weight, Tensor):
        return x, operands.cast(plain(weight), None)
    found = operands.packed(weight, "N")
    return x, operands.PackedOperand(found.arrays, found.scheme, x.dtype, False)


def _check(x: Any, weight: Any, labels: Any, bias: Any, reduction: Any, softcap: Any) -> None:
    is_packed = isinstance(weight, bp.Quantized) and not isinstance(weight, Tensor)
    tensors = {"x": x, "weight": weight.values if is_packed else weight, "labels": labels}
    if bias is not None:
        tensors["bias"] = bias
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}; move one")
    if x.dtype not in FLOATS or (bias is not None and bias.dtype not in FLOATS):
        raise TypeError("x and bias must be real floats of 16 bits or more")
    if labels.dtype not in _INTEGERS:
        raise TypeError(f"labels is {labels.dtype}, but must be integers")
    if (
        len(weight.shape) != 2
        or weight.shape[0] == 0
        or tuple(x.shape) != (*labels.shape, weight.shape[1])
        or (bias is not None and tuple(bias.shape) != (weight.shape[0],))
    ):
        raise ValueError(
            f"the shapes do not fit together: x has {tuple(x.shape)} for (..., K); weight has "
            f"{tuple(weight.shape)} for (classes, K); labels has {tuple(labels.shape)} for (...)"
            + ("" if bias is None else f"; bias has {tuple(bias.shape)} for (classes,)")
        )
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {_REDUCTIONS}")
    if softcap is not None and (isinstance(softcap, Tensor) or not 0 < softcap < math.inf):
        raise ValueError(f"softcap is {softcap!r}, but must be a positive number or None")
