"""torch's TF32 setting, as a compute mode."""

import torch
from torch import Tensor

from blasplan.frontend import constant


@constant
def _allows_tf32() -> bool:
    """The compiler guards on this setting itself. Reading the older switches may raise."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def compute_for(x: Tensor) -> str | None:
    """The mode in which torch would multiply `x` by another of its type, if not our default."""
    dtype = x.dtype
    if (dtype is not torch.float32 and dtype is not torch.complex64) or not x.is_cuda:
        return None
    is_cast = dtype is torch.float32 and torch.is_autocast_enabled("cuda")
    return "tf32" if not is_cast and _allows_tf32() else None
