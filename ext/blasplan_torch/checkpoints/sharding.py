"""Cutting a weight for a model that transformers has spread over ranks before it loads."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from ..tensors.quantized import QuantizedTensor, as_tensor, repacked_of
from .joining import joined, matrices_of


def shard_of(x: Tensor, blank: DTensor) -> Tensor:
    """This rank's. DTensor would dequantize to join its parts of a gate and an up projection."""

    def cut(whole: Tensor) -> Tensor:
        spread = distribute_tensor(whole, blank.device_mesh, blank.placements, src_data_rank=None)
        return spread.to_local()

    def turned(y: Tensor) -> Tensor:
        return y.mT if getattr(x, "is_transposed", False) else y

    is_strided = any(hasattr(p, "split_factor") for p in blank.placements)
    if isinstance(x, QuantizedTensor) and is_strided:
        *sides, k = turned(x).shape
        if turned(blank.to_local()).shape[-1] == k:
            numbers = torch.arange(math.prod(sides), device=x.device).view(*sides, 1)
            rows = turned(cut(turned(numbers)))[..., 0]
            if part := joined(matrices_of(repacked_of(x)), rows, x.dtype):
                return turned(as_tensor(*part))
    return cut(x).clone()
