"""Indexing and moving the tensors of a `Quantized`. The compiler traces this file."""

from typing import Any

import torch
from torch import Tensor

from blasplan.frontend import Methods

# torch cannot gather these types on every device.
_STAND_INS = {
    torch.uint32: torch.int32,
    torch.float4_e2m1fn_x2: torch.uint8,
}


def _select(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    if x.dtype not in _STAND_INS:
        return x[index]
    part = x.view(_STAND_INS[x.dtype])[index]
    # Inductor cannot write these types either, and a `Quantized` takes their stand-ins.
    return part if torch.compiler.is_dynamo_compiling() else part.view(x.dtype)


def _move(x: Tensor, device: Any, non_blocking: bool) -> Tensor:
    if not isinstance(device, str | int | torch.device):
        raise TypeError(f"device is a {type(device).__name__}; give one such as 'cuda' or x.device")
    return x.to(device=device, non_blocking=non_blocking)


METHODS = Methods(_select, _move)
